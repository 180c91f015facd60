"""Run a named sweep's jobs that are not done, and give its table."""

from collections.abc import Sequence

from fsl_jax.evaluation import compare, formats, published
from fsl_jax.runtime import parallel
from fsl_jax.runtime.console import say
from fsl_jax.sweeps import jobs
from fsl_jax.sweeps.planning import Step
from fsl_jax.sweeps.tables import Sweep
from fsl_jax.workdir import Workdir


def run(name: str, sweep: Sweep, steps: Sequence[Step], form: str, costs: bool) -> None:
    jobs.check_all(((f"Row {row.name}", job) for row, job in steps), "Or leave it out with --skip.")
    jobs.do_all(*_wanted(steps))
    say(f"\n{sweep.title}.\n")
    root = Workdir(str(steps[-1].job.workdir.path.parent))
    tables = publish(_entries(steps), root, name, form, costs or sweep.costs, sweep.quoted)
    if sweep.chart:
        from fsl_jax.report import bars  # Matplotlib is slow to import

        say(f"The chart is in {bars.write(tables[0], root, name)}")


def listing(steps: Sequence[Step]) -> str:
    return jobs.listing(*_wanted(steps))


def publish(
    entries: Sequence[compare.Entry],
    root: Workdir,
    name: str,
    form: str,
    costs: bool,
    quoted: Sequence[str] = (),
) -> list[compare.Table]:
    """Print the tables in one format, and keep them in all."""
    entries = compare.timed(entries) if costs else entries
    tables = parallel.on_leader(lambda: compare.tables(entries, quoted))
    for each, write in formats.FORMATS.items():
        root.write(f"{name}.{formats.EXTENSIONS[each]}", f"{write(tables, costs)}\n".encode())
    say(f"{formats.FORMATS[form](tables, costs)}\n\nIt is in {root.path / name}.md, .csv and .tex")
    return tables


def _wanted(steps: Sequence[Step]) -> tuple[dict[str, str], list[jobs.Job]]:
    return {job.key: row.name for row, job in steps}, [job for _, job in steps]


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
        for result in jobs.finished_rows(job)
    ]
