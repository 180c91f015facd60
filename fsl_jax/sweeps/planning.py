"""A sweep and the user's options -> checked jobs, each of which trains a run or tests it again."""

import fnmatch
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from fsl_jax.config import loading
from fsl_jax.errors import UserError, check_choice, some, suggest
from fsl_jax.model.building import published_architecture
from fsl_jax.runtime import parallel
from fsl_jax.sweeps import jobs
from fsl_jax.sweeps.jobs import TEST_OPTIONS, Job
from fsl_jax.sweeps.tables import PRETRAINING, SWEEPS, Options, Row, Run, Sweep
from fsl_jax.workdir import Workdir

BOTH_SHOTS = (1, 5)


class Step(NamedTuple):
    row: Row
    job: Job


def select(name: str, wanted: str = "", unwanted: str = "") -> Sweep:
    """The sweep with the rows that match one of the comma-separated patterns, less the others."""
    check_choice("sweep", name, SWEEPS)
    sweep = SWEEPS[name]
    names = [row.name for row in sweep.rows]
    chosen = _matching(wanted or "*", names) - _matching(unwanted, names)
    if not chosen:
        raise UserError("--rows and --skip leave no row to run.")
    return sweep._replace(rows=tuple(row for row in sweep.rows if row.name in chosen))


def plan(sweep: Sweep, root: str, dataset: str, recipe: str, overrides: Options) -> list[Step]:
    planner = _Planner(sweep, Workdir(root), dataset or sweep.dataset, recipe, overrides)
    steps: dict[str, Step] = {}
    for row in sweep.rows:
        try:
            for job in planner.jobs_of(row):
                steps.setdefault(job.key, Step(row, job))  # one --recipe can make two rows one
        except UserError as error:
            raise UserError(f"Row {row.name}: {error}") from error
    return list(steps.values())


def _matching(patterns: str, names: list[str]) -> set[str]:
    found = set()
    for pattern in filter(None, map(str.strip, patterns.split(","))):
        if not (matches := fnmatch.filter(names, pattern)):
            hint = suggest(pattern, names) or " --dry-run lists the rows."
            raise UserError(f"No row matches {pattern!r}.{hint}")
        found.update(matches)
    return found


def _refuse_orphans(pretraining: Workdir) -> None:
    """Runs from a deleted pre-training would count as done, beside runs from the new one."""
    if (pretraining.path / "config.json").exists():
        return
    runs = (Workdir(str(file.parent)) for file in pretraining.path.parent.glob("*/config.json"))
    sources = {
        run.path.name: run.read_description()["config"]["backbone"]["from_run"] for run in runs
    }
    if orphans := sorted(name for name in sources if sources[name] == str(pretraining)):
        raise UserError(
            f"{pretraining} is gone, and these runs beside it started from it: {some(orphans)}. "
            "Delete them too, or choose another --workdir."
        )


class _Planner:
    def __init__(
        self, sweep: Sweep, root: Workdir, dataset: str, recipe: str, overrides: Options
    ) -> None:
        jobs.check_root(root)
        for name, flag in {"data.name": "dataset", "recipe": "recipe", "head.name": "rows"}.items():
            if name in overrides:
                raise UserError(f"A sweep takes --{flag} in place of --config.{name}.")
        self.sweep, self.root, self.dataset, self.recipe = sweep, root, dataset, recipe
        self.scoped = {name: value for name, value in overrides.items() if ":" in name}
        known = [row.name for other in SWEEPS.values() for row in other.rows]
        for name in self.scoped:
            _matching(name.partition(":")[0], known)
        self.common = {**sweep.options, **{k: v for k, v in overrides.items() if ":" not in k}}
        if source := self.common.get("backbone.from_run"):
            self.common |= {"backbone.from_run": str(Workdir(source)), "pretrain.steps": 0}
        # The papers test on different numbers of episodes, and a table needs the same ones.
        self.common.setdefault("eval.episodes", self._load(sweep.rows[0].run, {}).eval.episodes)

    def jobs_of(self, row: Row) -> list[Job]:
        """The papers' recipes train one model for each number of shots."""
        if row.run == PRETRAINING:
            trainings = [self._pretraining(row.run)]
        elif not self._load(row.run, {}).train.steps:  # one model serves any number of shots
            shots = {} if self._shots_are_given() else {"eval.shots": BOTH_SHOTS}
            trainings = [self._training(row.run, "", shots)]
        elif self._recipe(row.run).startswith("paper") and not self._shots_are_given():
            trainings = [
                self._training(row.run, f"-{n}shot", {"train.shots": n}) for n in BOTH_SHOTS
            ]
        else:
            trainings = [self._training(row.run, "", {})]
        return [self._retest(row, job) if row.test or row.head else job for job in trainings]

    def _training(self, run: Run, suffix: str, shots: Options) -> Job:
        options = {**self.common, **shots, **run.options, **self._scoped_to(run.name)}
        config, pretraining = self._load(run, options), None
        if config.pretrain.generations and not config.pretrain.steps:  # from the given backbone
            config.pretrain.steps = self._load(run, {}).pretrain.steps
        elif config.pretrain.steps and self._shares_pretraining(run):
            jobs.start_from(config, pretraining := self._pretraining(run))
        return self._job(run, run.name + suffix, config, pretraining)

    def _shares_pretraining(self, run: Run) -> bool:
        """Whether its config file pre-trains as ProtoNet's does, but for any distillation."""
        own, usual = (
            self._load(each, {}) for each in (run, run._replace(method=PRETRAINING.method))
        )
        own.pretrain.generations = 0
        return bool(own.pretrain == usual.pretrain and own.backbone.name == usual.backbone.name)

    def _pretraining(self, for_run: Run) -> Job:
        run = PRETRAINING._replace(recipe=for_run.recipe)
        options = {k: v for k, v in self.common.items() if not k.startswith(("train.", "head."))}
        if not self._shots_are_given():
            options["eval.shots"] = BOTH_SHOTS
        config = self._load(run, options | {**run.options, **self._scoped_to(run.name)})
        given = config.backbone.from_run or published_architecture(config.backbone.name)
        if not (config.pretrain.steps or given):
            raise UserError(
                f"It needs a pre-trained backbone, and {config.recipe} has no pre-training here. "
                "Set --config.pretrain.steps or --config.backbone.from_run=RUN."
            )
        # Pre-training that saw every label must not serve a semi-supervised run.
        share = config.data.labeled_fraction
        name = run.name + (f"-labelled-{share:g}" if share < 1 else "")
        job = self._job(run, name, config, None)
        parallel.on_leader(lambda: _refuse_orphans(job.workdir))
        return job

    def _retest(self, row: Row, training: Job) -> Job:
        trained = loading.flatten(training.config)
        options = {k: v for k, v in trained.items() if k.startswith(("eval.", "data."))}
        if row.head:
            other = self._load(row.run._replace(method=row.head), self.common)
            options |= loading.flatten({"head": other.head.to_dict()})
            options |= loading.flatten({"features": other.features.to_dict()})
        options |= row.test
        options |= {
            k: v for k, v in self._scoped_to(row.name).items() if k.startswith(TEST_OPTIONS)
        }
        return jobs.retesting(training, options)

    def _job(self, run: Run, name: str, config: ConfigDict, after: Job | None) -> Job:
        workdir = Workdir(str(self.root.path / f"{self.dataset}-{self._recipe(run)}" / name))
        return jobs.training(workdir, config, after)

    def _load(self, run: Run, options: Options) -> ConfigDict:
        file = loading.shipped()[f"configs/{run.method}.py"]
        return loading.load(f"{file}:{self.dataset},{self._recipe(run)}", options)

    def _recipe(self, run: Run) -> str:
        return self.recipe or run.recipe or self.sweep.recipe

    def _shots_are_given(self) -> bool:
        return bool({"train.shots", "eval.shots"} & self.common.keys())

    def _scoped_to(self, name: str) -> dict[str, Any]:
        scopes = ((*scoped.split(":", 1), value) for scoped, value in self.scoped.items())
        return {
            option: value
            for patterns, option, value in scopes
            if any(fnmatch.fnmatch(name, pattern) for pattern in patterns.split(","))
        }
