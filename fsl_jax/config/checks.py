"""A config -> its settings. Options that cannot give a run are refused before any work starts."""

from typing import Any

from ml_collections import ConfigDict

from fsl_jax import backbones, heads, options
from fsl_jax.config.defaults import COMMON_BACKBONE_OPTIONS, PART_LISTS
from fsl_jax.config.settings import SECTIONS, STAGES, Part, RunSettings, Settings
from fsl_jax.data.augment import Augment
from fsl_jax.data.settings import FEATURES
from fsl_jax.errors import UserError, some


def settings(config: ConfigDict) -> Settings:
    values = config.to_dict()
    values.pop("own")  # only the user's config file reads these
    head = _part(values.pop("head"), "head")
    options.check(heads.find(head.name), head.options, "head")
    for stage in STAGES:
        _read_stage(values[stage], stage)
    _read_backbone(values["backbone"])
    sections = {name: _built(kind, values.pop(name), name) for name, kind in SECTIONS.items()}
    options.check(RunSettings, values, "")
    found = Settings(**values, **sections, head=head)
    _check_together(found)
    _check_head(found)
    return found


def _built(kind: Any, values: dict[str, Any], section: str) -> Any:
    options.check(kind, values, section)
    return kind(**values)


def _part(values: Any, section: str) -> Part:
    if not isinstance(values, dict) or "name" not in values:
        raise UserError(f'Write config.{section} = part("module:Name"), not {values!r}.')
    return Part(values.pop("name"), values)


def _read_stage(values: dict[str, Any], stage: str) -> None:
    """Terms and augmentations are imported by training alone: a finished run opens without them."""
    values["augment"] = _built(Augment, values["augment"], f"{stage}.augment")
    for kind in PART_LISTS:
        values[kind] = {k: _part(v, f"{stage}.{kind}.{k}") for k, v in values[kind].items()}


def _read_backbone(values: dict[str, Any]) -> None:
    """A user's module's options are checked against its own fields."""
    if module := backbones.find_own(values["name"]):
        fields = options.defaults(module)
        names = [name for name in values if name in fields or name not in COMMON_BACKBONE_OPTIONS]
        own = {name: values.pop(name) for name in names}
        if own.get("widths") == ():
            del own["widths"]  # empty means the module's own
        options.check(module, own, "backbone")
        values["own"] = own


def _check_together(settings: Settings) -> None:
    if not settings.features.grids:
        raise UserError("features.grids is empty. Give at least one grid, as in 3,2.")
    ways = settings.eval.ways
    if not all(isinstance(n, int) for n in (ways if isinstance(ways, tuple) and ways else [ways])):
        raise UserError(f"eval.ways takes whole numbers, like 5 or 5,10,20, not {ways}.")
    if {len(settings.backbone.mean), len(settings.backbone.std)} - {0, 3}:
        raise UserError("backbone.mean and backbone.std take 3 numbers: for red, green and blue.")
    if settings.eval.varying and (settings.eval.unlabeled or settings.eval.dirichlet):
        raise UserError("With eval.varying, leave eval.unlabeled and eval.dirichlet at 0.")
    if settings.data.name == FEATURES and (
        settings.pretrain.steps or settings.backbone.from_run or settings.eval.corruption
    ):
        raise UserError(
            "Features have no backbone or pixels, so leave pretrain.steps, backbone.from_run and "
            "eval.corruption unset."
        )
    size = settings.data.image_size
    if settings.features.kind == "pyramid" and max(settings.features.grids) > size:
        raise UserError(f"features.grids is finer than images of {size} pixels.")
    for name, stage in {"pretrain": settings.pretrain, "train": settings.train}.items():
        if len(stage.milestones) != len(stage.factors):
            raise UserError(f"{name}.milestones and {name}.factors must be equally long.")
    for name, task in {"train": settings.train.task, "eval": settings.eval.tasks[0]}.items():
        if task.unlabeled and settings.data.labeled_fraction == 1:
            raise UserError(
                f"{name}.unlabeled needs images without labels: "
                "set --config.data.labeled_fraction=0.4, as the paper does."
            )
        if task.distractors and not task.unlabeled:
            raise UserError(f"{name}.distractors are unlabelled images: set {name}.unlabeled too.")


def _check_head(settings: Settings) -> None:
    name, kind = settings.head.name, settings.features.kind
    head = heads.build(name, **settings.head.options)
    if kind not in head.feature_kinds:
        raise UserError(
            f"{name} cannot use features.kind={kind}. Choose from: {', '.join(head.feature_kinds)}."
        )
    if head.transductive and settings.eval.self_training:
        raise UserError(f"{name} is transductive already: leave eval.self_training off.")
    if (settings.train.unlabeled or settings.eval.unlabeled) and not head.semi_supervised():
        able = some(other for other in heads.names() if heads.find(other).semi_supervised())
        raise UserError(f"{name} has no semi-supervised form. These have one: {able}.")
