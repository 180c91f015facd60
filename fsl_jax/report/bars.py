"""A sweep's table as a bar chart, as in Figure 3 of the SSFormers paper."""

import numpy as np
from matplotlib.figure import Figure

from fsl_jax.evaluation.compare import Table
from fsl_jax.report.lettering import figure_style, lettered, save
from fsl_jax.workdir import Workdir


def write(table: Table, folder: Workdir, name: str) -> str:
    """A line labelled `METHOD, CONDITION` is a bar in its method's group. Returns the path."""
    parts = [line.label.partition(", ") for line in table.lines]
    methods, conditions = (list(dict.fromkeys(part[i] for part in parts)) for i in (0, 2))
    width = 0.8 / len(conditions)
    with figure_style([]):
        figure = Figure((9, 0.8 + 2.6 * len(table.shots)))
        for shots, axes in zip(
            table.shots, figure.subplots(len(table.shots), squeeze=False)[:, 0], strict=True
        ):
            marks = {}
            for (method, _, condition), line in zip(parts, table.lines, strict=True):
                if cell := line.cells.get(shots):
                    place = conditions.index(condition)
                    x = methods.index(method) + (place + 0.5) * width - 0.4
                    reach = cell.accuracy.ci95
                    marks[condition] = axes.bar(
                        x, cell.accuracy.mean, width, yerr=reach, color=f"C{place}"
                    )
                    axes.bar_label(marks[condition], fmt="%.1f", padding=2, fontsize=8)
            axes.set_xticks(np.arange(len(methods)), map(lettered, methods))
            axes.set(
                title=f"{table.row['ways']}-way {shots}-shot",
                ylabel="accuracy (%)",
                ylim=(0, 108),
                yticks=range(0, 101, 20),
            )
            axes.grid(axis="y")
        figure.legend(marks.values(), marks.keys(), loc="outside lower center", ncols=len(marks))
        save(folder, name, figure, ("pdf", "svg"))
    return f"{folder.path / 'figures' / name}.png, .pdf and .svg"
