"""A job trains a run, or tests one again. It is done once, however many sweeps want it."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ml_collections import ConfigDict
from tabulate import tabulate

from fsl_jax import experiment
from fsl_jax.config import checks, loading
from fsl_jax.config.defaults import defaults
from fsl_jax.config.settings import stages
from fsl_jax.data.table import Dataset
from fsl_jax.errors import UserError
from fsl_jax.evaluation import results
from fsl_jax.evaluation.episodes import Protocol
from fsl_jax.experiment import origins
from fsl_jax.experiment.running import open_data
from fsl_jax.experiment.sizes import check_sizes
from fsl_jax.model import building
from fsl_jax.runtime import parallel
from fsl_jax.runtime.console import say
from fsl_jax.workdir import Workdir

RECORD = "sweep.json"  # in each run: the rows of results.json that each job gave
TEST_OPTIONS = ("eval.", "data.", "head.", "features.")


class Job(NamedTuple):
    workdir: Workdir
    config: ConfigDict  # as tested
    retest: Mapping[str, Any]  # empty for the job that trains
    after: Job | None  # what gives it its weights

    @property
    def key(self) -> str:
        """Names its results. Training's options are not in it: a run refuses any but its own."""
        usual = loading.flatten(defaults(self.config.head.name))
        tested = {
            name: value
            for name, value in loading.flatten(self.config).items()
            # Leaving out defaults keeps the key when a later version adds an option.
            if name.startswith("head.") or (name.startswith(TEST_OPTIONS) and value != usual[name])
        }
        content = json.dumps([str(self.workdir), tested], sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()[:16]

    def chain(self) -> Iterator[Job]:
        """The jobs that it needs, and then itself."""
        if self.after:
            yield from self.after.chain()
        yield self


def training(workdir: Workdir, config: ConfigDict, after: Job | None = None) -> Job:
    """The job that trains this config, unless `workdir` holds another run."""
    checks.settings(config)
    if not after and config.backbone.from_run:
        origins.find(config, workdir, bool(workdir.owner()))
    config.backbone.architecture = building.published_architecture(config.backbone.name)
    workdir.resume(config)
    return Job(workdir, config, {}, after)


def retesting(job: Job, options: Mapping[str, Any]) -> Job:
    config = loading.from_stored(job.config.to_dict())
    loading.override(config, options)
    checks.settings(config)
    return Job(job.workdir, config, options, job)


def start_from(config: ConfigDict, pretraining: Job) -> None:
    """Leave the pre-training to that job. Any generations of distillation stay."""
    config.backbone.from_run = str(pretraining.workdir)
    if not config.pretrain.generations:
        config.pretrain.steps = 0


def check_root(root: Workdir) -> None:
    if root.path.exists() and not root.path.is_dir():
        raise UserError(f"{root} is a file. Choose a directory for --workdir.")
    if (root.path / "config.json").exists():
        raise UserError(f"{root} is one run's directory. Give the sweep a --workdir of its own.")


def check_all(named: Iterable[tuple[str, Job]], advice: str = "") -> None:
    """Refuse now what would fail later, or has been done on other data."""
    datasets: dict[str, Dataset] = {}
    for name, job in named:
        try:
            _check(job, datasets)
        except UserError as error:
            raise UserError(f"{name}: {error} {advice}".strip()) from error


def _check(job: Job, datasets: dict[str, Dataset]) -> None:
    """A job that is done can do without its data. `datasets` keeps those that have been read."""
    done = bool(finished_rows(job))
    for workdir, config, retest, _ in job.chain():
        config = config.copy_and_resolve_references()
        key = json.dumps([config.data.to_dict(), config.data.test_all and bool(config.train.steps)])
        try:
            dataset = datasets[key] = datasets.get(key) or open_data(config)
        except UserError:
            if done:
                return
            raise
        if not retest:
            workdir.check(config, dataset.fingerprint)
        if done:
            continue
        building.build(settings := checks.settings(config), len(dataset.training_classes))
        if retest:
            Protocol.for_test(settings).check(dataset.splits[config.eval.split])
        else:
            check_sizes(config, dataset)


def do_all(named: Mapping[str, str], wanted: list[Job]) -> None:
    """Those jobs and what they need, as far as not done. `named` has names for some keys."""
    jobs = {job.key: job for last in wanted for job in last.chain()}
    waiting = [job for job in jobs.values() if not finished_rows(job)]
    for number, job in enumerate(waiting, 1):
        name = named.get(job.key, job.workdir.path.name)
        say(f"\n== {number} of {len(waiting)}: {name} ({work(job)})\n")
        _do(job)


def listing(named: Mapping[str, str], wanted: list[Job]) -> str:
    """Each job once, in the order in which they would run."""
    lines = {
        job.key: (
            named.get(job.key, "(needed below)"),
            "/".join(job.workdir.path.parts[-2:]),
            "done" if finished_rows(job) else work(job),
        )
        for last in wanted
        for job in last.chain()
    }
    return tabulate(lines.values(), ("row", "run", "work"))


def finished_rows(job: Job) -> list[results.Row]:
    """The job's rows of results. Empty until the job is done."""
    wanted, rows = parallel.on_leader(  # whose key counts, since it may hold that host's paths
        lambda: (_record(job.workdir).get(job.key, []), results.read(job.workdir))
    )
    rows = [row for row in rows if row["accuracies"] in wanted]
    return rows if len(rows) == len(wanted) else []


def _record(workdir: Workdir) -> dict[str, list[str]]:
    return workdir.read_json(RECORD, "jobs")["jobs"] if (workdir.path / RECORD).exists() else {}


def _do(job: Job) -> None:
    key, path = job.key, str(job.workdir)
    if job.retest:
        rows = experiment.retest(path, job.retest)
    else:  # on a copy, because a run fills in its config, and the key must stay
        rows = experiment.run(job.config.copy_and_resolve_references(), path)
    earlier = parallel.on_leader(lambda: _record(job.workdir))
    job.workdir.write_json(RECORD, {"jobs": earlier | {key: [row["accuracies"] for row in rows]}})


def work(job: Job) -> str:
    config = job.config
    steps = {
        "pre-train": config.pretrain.steps * ("pretrain" in stages(config)),
        "distil": config.pretrain.steps * config.pretrain.generations,
        "train": config.train.steps,
    }
    work = [f"{name} {count:,} steps" for name, count in steps.items() if count and not job.retest]
    shots = " and ".join(map(str, config.eval.shots))
    test = "validate on" if config.eval.split == "val" else "test"
    return ", ".join([*work, f"{test} {config.eval.episodes:,} episodes at {shots}-shot"])
