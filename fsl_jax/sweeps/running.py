"""Run a sweep's jobs that are not done, and print its table."""

import functools
from collections.abc import Sequence

from tabulate import tabulate

from fsl_jax import experiment
from fsl_jax.config import checks
from fsl_jax.data import datasets
from fsl_jax.errors import UserError
from fsl_jax.evaluation import compare, published, results
from fsl_jax.evaluation.episodes import Protocol
from fsl_jax.experiment.sizes import check_sizes
from fsl_jax.model import building
from fsl_jax.runtime import parallel
from fsl_jax.runtime.console import say
from fsl_jax.sweeps.planning import Job, Step
from fsl_jax.sweeps.tables import Sweep
from fsl_jax.workdir import Workdir

RECORD = "sweep.json"  # in each run: the rows of results.json that each job gave


def run(sweep: Sweep, steps: Sequence[Step]) -> None:
    _check([step for step in steps if not finished_rows(step.job)])
    jobs = {job.key: job for step in steps for job in step.job.chain()}
    waiting = [job for job in jobs.values() if not finished_rows(job)]
    names = {job.key: row.name for row, job in steps}
    for number, job in enumerate(waiting, 1):
        name = names.get(job.key, job.workdir.path.name)
        say(f"\n== {number} of {len(waiting)}: {name} ({_work(job)})\n")
        _do(job)
    tables = functools.partial(compare.tables, _entries(steps), sweep.costs)
    say(f"\n{sweep.title}. {parallel.on_leader(tables)}")


def listing(steps: Sequence[Step]) -> str:
    """Each job once, in the order in which they would run."""
    names = {job.key: row.name for row, job in steps}
    lines = {
        job.key: (
            names.get(job.key, "(needed below)"),
            "/".join(job.workdir.path.parts[-2:]),
            "done" if finished_rows(job) else _work(job),
        )
        for step in steps
        for job in step.job.chain()
    }
    return tabulate(lines.values(), ("row", "run", "work"))


def finished_rows(job: Job) -> list[results.Row]:
    """The job's rows of results. Empty until the job is done."""
    record, rows = parallel.on_leader(lambda: (_record(job.workdir), results.read(job.workdir)))
    wanted = record.get(job.key, [])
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
    record = _record(job.workdir) | {key: [row["accuracies"] for row in rows]}
    job.workdir.write_json(RECORD, {"jobs": record})


def _check(steps: Sequence[Step]) -> None:
    """A row that cannot run stops the sweep now, and not after the training before it."""
    if not steps:
        return
    dataset = datasets.load(checks.settings(steps[0].job.config).data)
    for row, job in steps:
        try:
            building.build(checks.settings(job.config), len(dataset.splits["train"].classes))
            for _, config, retest, _ in job.chain():
                if retest:
                    plan = Protocol.for_test(checks.settings(config))
                    plan.check(dataset.splits[config.eval.split])
                else:
                    check_sizes(config, dataset)
        except UserError as error:
            raise UserError(f"Row {row.name}: {error} Or leave it out with --skip.") from error


def _work(job: Job) -> str:
    config = job.config
    stages = {"pre-train": config.pretrain.steps, "train": config.train.steps}
    work = [f"{name} {steps:,} steps" for name, steps in stages.items() if steps and not job.retest]
    shots = " and ".join(map(str, config.eval.shots))
    return ", ".join([*work, f"test {config.eval.episodes:,} episodes at {shots}-shot"])


def _entries(steps: Sequence[Step]) -> list[compare.Entry]:
    backbones = {row.name: job.config.backbone.name for row, job in steps}
    several = len(set(backbones.values())) > 1
    labels = {row.name: row.label + f" ({backbones[row.name]})" * several for row, _ in steps}
    return [
        compare.Entry(
            labels[row.name],
            job.workdir,
            result,
            labels.get(row.against, ""),
            published.find(result["dataset"], row.label, result["backbone"]),
        )
        for row, job in steps
        for result in finished_rows(job)
    ]
