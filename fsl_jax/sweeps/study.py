"""A sweep of the user's own: configs, values and seeds, chosen among on the validation classes."""

import hashlib
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from fsl_jax.config import loading
from fsl_jax.config.defaults import defaults, switch_head
from fsl_jax.config.settings import stages
from fsl_jax.errors import UserError
from fsl_jax.evaluation import compare, formats
from fsl_jax.runtime import parallel
from fsl_jax.runtime.console import say
from fsl_jax.sweeps import jobs, running
from fsl_jax.sweeps.jobs import Job
from fsl_jax.workdir import Workdir
from fsl_jax.workdir.directory import FREE_OPTIONS

MOST_RUNS = 10_000
OF_THE_TEST = ("eval.", "data.name", "data.path", "data.label", "data.split_seed", "data.resplit")


class Candidate(NamedTuple):
    """One config with one value of each varied option."""

    label: str
    validations: list[Job]  # one for each seed; empty where there is nothing to choose among
    tests: list[Job]


Study = list[list[Candidate]]  # for each config


def plan(
    specs: Sequence[str],
    varied: Sequence[str],
    seeds: int,
    root: Workdir,
    overrides: Mapping[str, Any],
) -> Study:
    """Every job, before any runs. An option goes to those of the configs that have it."""
    jobs.check_root(root)
    values = dict(map(_parsed, varied))
    if len(values) < len(varied) or values.keys() & overrides.keys():
        raise UserError("An option is given twice. Put all its values in one --vary.")
    if not 1 <= seeds * len(specs) * np.prod([len(own) for own in values.values()]) <= MOST_RUNS:
        raise UserError(f"A sweep takes at least one seed, and up to {MOST_RUNS:,} runs.")
    names = {k: v for k, v in overrides.items() if k.endswith(".name") or k == "train.steps"}
    known = [loading.flatten(loading.load(spec, names)) for spec in specs]
    if values or any(each["train.steps"] for each in known):  # all need the same split
        overrides = {**overrides, "data.test_all": False}
    study = []
    for spec, name, own in zip(specs, _names(known), known, strict=True):
        # One that no config has stays, so that loading says what is wrong with it.
        others = {option for each in known for option in each} - own.keys()
        fixed, free = (
            {k: v for k, v in given.items() if k not in others} for given in (overrides, values)
        )
        choices = [dict(zip(free, each, strict=True)) for each in itertools.product(*free.values())]
        study.append(
            [
                _candidate(spec, name, fixed, each, seeds, root, bool(choices[1:]))
                for each in choices
            ]
        )
        _check_same_test([each.tests[0].config for each in study[-1]])
    return study


def listing(study: Study) -> str:
    first = jobs.listing(*_wanted([each for own in study for each in own]))
    return first + "\n\nThe best values of each config are then tested." * any(
        own[1:] for own in study
    )


def run(study: Study, root: Workdir, form: str, costs: bool) -> None:
    jobs.check_all((each.label, each.tests[0]) for each in itertools.chain(*study))
    jobs.do_all(*_wanted([each for own in study for each in own if each.validations]))
    chosen = [max(own, key=_validation_accuracy) if own[1:] else own[0] for own in study]
    jobs.do_all(*_wanted(chosen, tests=True))
    if tried := [
        e for own in study for each in own for e in _entries(each.label, each.validations)
    ]:
        text = parallel.on_leader(lambda: formats.markdown(compare.tables(tried)))
        root.write("validation.md", f"{text}\n".encode())
        say(f"\nThe search. {text}\n\nChosen: {'; '.join(each.label for each in chosen)}.")
    say()
    entries = [entry for each in chosen for entry in _entries(each.label, each.tests)]
    running.publish(entries, root, "table", form, costs)


def _parsed(text: str) -> tuple[str, list[str]]:
    """`NAME=A,B`. A value of several numbers stands in brackets."""
    name, _, listed = text.removeprefix("config.").partition("=")
    values = [value.strip() for value in re.findall(r"\([^)]*\)|\[[^]]*\]|[^,\s][^,]*", listed)]
    if not values:
        raise UserError(
            f"Write --vary=NAME=A,B, as in train.learning_rate=1e-3,3e-3, not {text!r}."
        )
    if name == "seed":
        raise UserError("A seed is no thing to choose. --seeds=3 gives the mean of three.")
    if name.startswith(OF_THE_TEST):
        raise UserError(
            f"{name} changes the test, so its values cannot be chosen among. Test the chosen runs "
            "in other ways with `fsl-jax eval`."
        )
    return name, list(dict.fromkeys(values))


def _check_same_test(configs: Sequence[ConfigDict]) -> None:
    """Or else the values with the easiest test would be chosen."""
    first, *others = map(loading.flatten, configs)
    for name in filter(lambda name: name.startswith(OF_THE_TEST), first):
        if any(other[name] != first[name] for other in others):
            raise UserError(f"{name} follows what is varied. Fix it, with --config.{name}=VALUE.")


def _names(configs: Sequence[Mapping[str, Any]]) -> list[str]:
    """Each config's method, and whatever else sets it apart."""
    parts = [key for key in ("data.name", "recipe") if len({each[key] for each in configs}) > 1]
    names = [" ".join(each[key] for key in ("method", *parts)) for each in configs]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise UserError(f"Two configs are called {twice}. Give each a `config.method` of its own.")
    return names


def _candidate(
    spec: str,
    name: str,
    fixed: Mapping[str, Any],
    values: Mapping[str, str],
    seeds: int,
    root: Workdir,
    validated: bool,
) -> Candidate:
    base = loading.load(spec, {**fixed, **values})
    if validated and base.eval.split != "test":
        raise UserError(
            "A sweep chooses on the validation classes, and then tests. Leave eval.split."
        )
    # As they were read, so that 1e-3 and 0.001 are one run.
    label = ", ".join([name, *(f"{key}={loading.flatten(base)[key]}" for key in values)])
    trainings = []
    for seed in range(base.seed, base.seed + seeds):
        config = loading.load(spec, {**fixed, **values, "seed": seed})
        pretraining = None
        if config.pretrain.steps and "pretrain" in stages(config):
            jobs.start_from(config, pretraining := _pretraining(config, root))
        config.eval.split = "val" if validated else config.eval.split
        trainings.append(jobs.training(_place(root, _folder(label), seed), config, pretraining))
    if not validated:
        return Candidate(label, [], trainings)
    test = {k: v for k, v in loading.flatten(base).items() if k.startswith("eval.")}
    return Candidate(label, trainings, [jobs.retesting(job, test) for job in trainings])


def _pretraining(own: ConfigDict, root: Workdir) -> Job:
    """The run of just this config's pre-training. Its name follows from all that bears on it."""
    config, usual = loading.from_stored(own.to_dict()), defaults("protonet")
    switch_head(config, "protonet")
    config.head.update(metric="cosine", scale=10.0)
    config.train, config.eval, config.own = usual.train, usual.eval, usual.own
    config.features.update(
        kind="vector", grids=usual.features.grids, patch_ratio=usual.features.patch_ratio
    )
    config.pretrain.generations, config.method = 0, "pretraining"
    config.eval.update(split="val", shots=(1,), queries=own.eval.queries)
    config.eval.ways = int(np.min(own.eval.ways))
    config.eval.episodes = own.validation.episodes
    config.eval.images_per_class = own.validation.images_per_class
    plain, options = loading.flatten(usual), loading.flatten(config)
    # Leaving out defaults keeps the name when a later version adds an option.
    telling = {
        k: v for k, v in options.items() if v != plain.get(k) and k not in ("seed", *FREE_OPTIONS)
    }
    digest = hashlib.sha256(json.dumps(telling, sort_keys=True).encode()).hexdigest()
    return jobs.training(_place(root, f"pretrain-{digest[:8]}", config.seed), config)


def _place(root: Workdir, name: str, seed: int) -> Workdir:
    return Workdir(str(root.path / name / f"seed-{seed}"))


def _folder(label: str) -> str:
    """A name that any disk takes. If that loses something of the label, a digest restores it."""
    name = re.sub(r"[^\w.=+-]+", "_", label.replace(", ", "_"))
    if name == label.replace(", ", "_") and len(name) <= 120:
        return name
    return f"{name[:120]}-{hashlib.sha256(label.encode()).hexdigest()[:6]}"


def _wanted(
    candidates: Sequence[Candidate], tests: bool = False
) -> tuple[dict[str, str], list[Job]]:
    pairs = [
        (each.label, job)
        for each in candidates
        for job in (not tests and each.validations) or each.tests
    ]
    return {job.key: f"{label}, seed {job.config.seed}" for label, job in pairs}, [
        job for _, job in pairs
    ]


def _entries(label: str, own: Sequence[Job]) -> list[compare.Entry]:
    return [
        compare.Entry(label, job.workdir, row) for job in own for row in jobs.finished_rows(job)
    ]


def _validation_accuracy(candidate: Candidate) -> float:
    """The mean over the seeds and the tasks."""
    return float(np.mean([entry.row["accuracy"] for entry in _entries("", candidate.validations)]))
