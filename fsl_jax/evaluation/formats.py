"""Tables of results as Markdown, CSV and LaTeX."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from typing import Any

from tabulate import tabulate

from fsl_jax.data.readers.cells import as_cell
from fsl_jax.evaluation import compare, results
from fsl_jax.evaluation.compare import Cell, Line, Table

SEEDS = "A line of several seeds gives their mean, and sd is the standard deviation between them."
LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}


def markdown(tables: Sequence[Table], costs: bool = False) -> str:
    note = (
        f"Accuracy in percent. {results.INTERVALS} "
        "Differences are paired, and from a table's first line unless another is named."
    )
    if any(map(_has_seeds, tables)):
        note += f" {SEEDS} No interval covers that."
    if len(tables) > 1:
        note += " Each table has its own episodes, so their lines do not pair up."

    def scores(shots: int, cell: Cell | None) -> dict[str, str]:
        name = _column(shots)
        return {
            name: results.worded(*cell.accuracy) if cell else "",
            f"{name} sd": f"{cell.spread:.2f}" if cell and cell.spread is not None else "",
            f"{name} difference": results.worded(*cell.difference, "+")
            if cell and cell.difference
            else "",
        }

    parts = [note]
    for table in tables:
        columns, body = _grid(table, scores, costs, _markdown_text, against=True)
        listed = "\n".join(f"- {_markdown_text(note)}" for note in table.notes)
        grid = tabulate(body, columns, "github", disable_numparse=True)
        parts.append(f"{_markdown_text(table.title)}.\n\n{grid}\n\n{listed}".rstrip())
    return "\n\n".join(parts)


def latex(tables: Sequence[Table], costs: bool = False) -> str:
    """A `table` for each, which needs the package booktabs."""
    parts = []
    for table in tables:
        over_seeds = _has_seeds(table)

        def scores(shots: int, cell: Cell | None, over_seeds: bool = over_seeds) -> dict[str, str]:
            reach = cell and (cell.spread if over_seeds else cell.accuracy.ci95)
            shown = "" if reach is None else rf" \pm {reach:.2f}"
            return {_column(shots): f"${cell.accuracy.mean:.2f}{shown}$" if cell else ""}

        columns, body = _grid(table, scores, costs, _latex_text)
        header, *lines = (" & ".join(line) + r" \\" for line in (columns, *body))
        reach = "standard deviation over seeds" if over_seeds else "95% interval over episodes"
        caption = " ".join([f"Accuracy in percent and its {reach}: {table.title}.", *table.notes])
        parts += [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{_latex_text(caption)}}}",
            rf"\begin{{tabular}}{{l{'c' * (len(columns) - 1)}}}",
            *(r"\toprule", header, r"\midrule", *lines, r"\bottomrule"),
            r"\end{tabular}",
            "\\end{table}\n",
        ]
    return "\n".join(parts).rstrip()


def as_csv(tables: Sequence[Table], costs: bool = False) -> str:
    """A row for each line and number of shots, with every number in a column of its own."""
    rows = [
        _csv_row(table, line, shots, costs)
        for table in tables
        for line in table.lines
        for shots in table.shots
        if shots in line.cells or (line.figure and not line.cells)
    ]
    writer = csv.DictWriter(
        text := io.StringIO(), dict.fromkeys(k for row in rows for k in row), lineterminator="\n"
    )
    writer.writeheader()
    writer.writerows({name: as_cell(value) for name, value in row.items()} for row in rows)
    return text.getvalue().rstrip("\n")


FORMATS = {"markdown": markdown, "csv": as_csv, "latex": latex}
EXTENSIONS = {"markdown": "md", "csv": "csv", "latex": "tex"}


def _csv_row(table: Table, line: Line, shots: int, costs: bool) -> dict[str, Any]:
    row = {"label": line.label, "dataset": table.row["dataset"], "shots": shots}
    if cell := line.cells.get(shots):
        row |= dict(zip(results.ACCURACY, cell.accuracy, strict=True))
        row |= {"seeds": cell.seeds, "sd": cell.spread}
        row |= dict(zip(results.DIFFERENCE, cell.difference or [None] * 3, strict=True))
        row["against"] = (line.against or table.lines[0].label) * bool(cell.difference)
    if cell and costs:
        milliseconds = cell.seconds and 1000 * cell.seconds
        row |= {"parameters": line.parameters, "flops": cell.flops, "ms_per_query": milliseconds}
    if line.figure:
        row |= {
            "published": line.figure.accuracy.get(shots),
            "published_backbone": line.figure.backbone,
        }
    return (
        row
        | {name: table.row[name] for name in compare.TABLE_FIELDS}
        | {"notes": " ".join(table.notes)}
    )


def _grid(
    table: Table,
    scores: Callable[[int, Cell | None], dict[str, str]],
    costs: bool,
    text: Callable[[str], str],
    against: bool = False,
) -> tuple[list[str], list[list[str]]]:
    """The columns that any line fills, and the lines."""
    lines = []
    for line in table.lines:
        cells, shown = [line.cells.get(shots) for shots in table.shots], {"": text(line.label)}
        if _has_seeds(table):
            shown["seeds"] = " / ".join(dict.fromkeys(str(cell.seeds) for cell in cells if cell))
        for shots, cell in zip(table.shots, cells, strict=True):
            shown |= scores(shots, cell)
        shown["against"] = text(line.against) * against
        if costs and line.cells:
            shown["parameters"] = f"{line.parameters:,}"
            shown["GFLOPs"] = _each([cell and cell.flops for cell in cells], 1e-9, 3)
            shown["ms per query"] = _each([cell and cell.seconds for cell in cells], 1e3, 3)
        if figure := line.figure:
            values = [figure.accuracy.get(shots) for shots in table.shots]
            shown["published"] = text(f"{_each(values, 1, 2)} ({figure.backbone})")
        lines.append(shown)
    names = dict.fromkeys(name for line in lines for name in line)
    columns = [name for name in names if any(line.get(name) for line in lines)]
    return columns, [[line.get(name, "") for name in columns] for line in lines]


def _each(values: Sequence[Any], factor: float, digits: int) -> str:
    """One number for each column of shots."""
    return " / ".join(f"{factor * n:.{digits}f}" if n else "-" for n in values) * any(values)


def _column(shots: int) -> str:
    return f"{shots}-shot" if shots else "accuracy"


def _has_seeds(table: Table) -> bool:
    return any(cell.seeds > 1 for line in table.lines for cell in line.cells.values())


def _markdown_text(text: str) -> str:
    """Markdown that reads as the text itself."""
    return re.sub(r"([\\|*`<\[~$&]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.split()))


def _latex_text(text: str) -> str:
    return "".join(f"\\{c}" if c in "&%$#_{}" else LATEX.get(c, c) for c in " ".join(text.split()))
