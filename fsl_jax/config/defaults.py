"""The config with every option at its default, and the options that follow from others."""

from typing import Any

from ml_collections import ConfigDict, FieldReference

from fsl_jax import backbones, heads, options
from fsl_jax.config.settings import SECTIONS, STAGES, BackboneSettings, RunSettings
from fsl_jax.data.augment import Augment
from fsl_jax.errors import UserError

PART_LISTS = ("terms", "augmentations")  # under each stage, the user's own by name
COMMON_BACKBONE_OPTIONS = tuple(options.defaults(BackboneSettings))


def defaults(head: str) -> ConfigDict:
    values = options.defaults(RunSettings)
    values.update(method=head, head=_head(head), own={})
    values |= {name: options.defaults(section) for name, section in SECTIONS.items()}
    values["features"]["kind"] = heads.find(head).feature_kinds[0]
    for stage in STAGES:
        values[stage] |= {"augment": options.defaults(Augment)} | {name: {} for name in PART_LISTS}
    values["eval"]["ways"] = FieldReference(values["eval"]["ways"], object)  # one, or several
    return ConfigDict(values)


def part(name: str, **values: Any) -> ConfigDict:
    """A loss term or an augmentation of your own, with all its fields as options.

    Args:
        name: `module:Name`, of a class or, for an augmentation, a function.
        values: Options to take in place of its defaults.

    Example:
        config.pretrain.terms.mixup = part("mixup:Mixup", alpha=0.2)
    """
    options.check(kind := options.imported(name), values, name)
    entry = ConfigDict({"name": name} | options.defaults(kind))
    entry.update(values)
    return entry


def switch_head(config: ConfigDict, name: str) -> None:
    """Put in another head with its defaults. The kind of features stays, if that suits it."""
    config.head, config.method = ConfigDict(_head(name)), name
    kinds = heads.find(name).feature_kinds
    if config.features.kind == "vector" or config.features.kind not in kinds:
        config.features.kind = kinds[0]


def switch_backbone(config: ConfigDict, name: str) -> None:
    """Put in another backbone. A user's module brings its fields, and any size that it states."""
    values = {key: config.backbone[key] for key in COMMON_BACKBONE_OPTIONS} | {"name": name}
    if module := backbones.find_own(name):
        own = options.defaults(module)
        if taken := own.keys() & {"frozen", "from_run", "saved_by", "architecture", "given_shape"}:
            raise UserError(
                f"fsl_jax has its own backbone.{min(taken)}. Rename that field of {name}."
            )
        values |= own
        config.features.size = backbones.preprocessing_of(module).size or config.features.size
    config.backbone = ConfigDict(values)


def complete_backbone(config: ConfigDict) -> None:
    """As `switch_backbone`, where a config file has set `backbone.name` and maybe more."""
    if backbones.find_own(config.backbone.name):
        given = dict(config.backbone.items(preserve_field_references=True))
        switch_backbone(config, config.backbone.name)
        config.backbone = ConfigDict(config.backbone.to_dict() | given)


def resolve(config: ConfigDict) -> None:
    """Fill in the values that follow others, once the user's overrides are in."""
    if not config.eval.shots:
        config.eval.shots = (config.train.shots,)
    if not config.train.queries:
        config.train.queries = 6 if config.train.shots == 1 else 4


def _head(name: str) -> dict[str, Any]:
    return {"name": name} | options.defaults(heads.find(name))
