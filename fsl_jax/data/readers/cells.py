"""A CSV, text or JSON file -> rows of cells."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fsl_jax.data.readers.files import EXTENSIONS
from fsl_jax.errors import UserError

PATH_THEN_LABEL = re.compile(rf"\s*(.+?(?:{'|'.join(EXTENSIONS)}))\s+(\S.*?)\s*", re.IGNORECASE)
SAMPLED_LINES = 200

Lines = list[tuple[int, list[str]]]  # the number and cells of each line that has any


def read(path: Path, names_an_image: Callable[[str], bool]) -> Lines:
    """A JSON file's entries count as its lines, under a header."""
    try:
        text = path.read_text("utf-8-sig")
        if path.suffix.lower() in (".json", ".jsonl"):
            return list(enumerate([str(cell) for cell in row] for row in _json_rows(path, text)))
        start = "\n".join(text.split("\n", SAMPLED_LINES)[:SAMPLED_LINES])

        def fit(separator: str) -> int:
            """The right separator leaves file names in cells of their own."""
            rows = (cells for _, cells in _cells(start, separator))
            return sum(len(cells) > 1 and any(map(names_an_image, cells)) for cells in rows)

        return list(
            _cells(text, max(",;\t " if path.suffix.lower() == ".txt" else ",;\t", key=fit))
        )
    except (UnicodeError, csv.Error) as error:
        raise UserError(f'{path} cannot be read ({error}). Save it as "CSV UTF-8".') from None
    except (ValueError, LookupError, TypeError) as error:
        raise UserError(f"{path} is damaged, or is not a list of images ({error}).") from None


def _cells(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    if separator == " ":  # a path may have spaces of its own
        for number, line in enumerate(text.splitlines(), 1):
            found = PATH_THEN_LABEL.fullmatch(line)
            # A class may have spaces too. Numbers after it are further columns.
            first, rest = found.groups() if found else [*line.split(maxsplit=1), "", ""][:2]
            if first:
                yield (
                    number,
                    [first, *filter(None, re.split(r"\s+(?=-?\d[\d.]*(?:\s|$))", rest.strip()))],
                )
        return
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    for cells in reader:
        if any(cells := [cell.strip() for cell in cells]):
            yield reader.line_num, cells


def _json_rows(path: Path, text: str) -> list[Any]:
    if path.suffix.lower() == ".jsonl":
        content = [json.loads(line) for line in text.split("\n") if line.strip()]
    else:
        content = json.loads(text)
    if isinstance(content, list):  # Hugging Face's
        records = [record for record in content if isinstance(record, dict)]
        header = list(dict.fromkeys(key for record in records for key in record))
        return [header, *([_cell(record.get(key)) for key in header] for record in records)]
    if not isinstance(content, dict):
        return []
    if {"images", "annotations", "categories"} <= content.keys():  # COCO's
        files = {image["id"]: image["file_name"] for image in content["images"]}
        names = {category["id"]: category["name"] for category in content["categories"]}
        found = ((files[a["image_id"]], names[a["category_id"]]) for a in content["annotations"])
        return [("file", "label"), *dict.fromkeys(found)]
    if "class_roots" in content:  # EasyFSL's
        return [
            ("folder", "class"),
            *zip(content["class_roots"], content["class_names"], strict=True),
        ]
    if "image_labels" in content:  # CloserLook's
        names, numbers = content.get("label_names", []), content["image_labels"]
        labels = [names[n] for n in numbers] if max(numbers) < len(names) else numbers
        return [("file", "label"), *zip(content["image_names"], labels, strict=True)]
    pairs = [(key, value) for key, value in content.items() if isinstance(value, str | int)]
    return pairs if len(pairs) == len(content) else []


def _cell(value: Any) -> Any:
    """Boxes and the like are no class. A list of one class is."""
    if isinstance(value, list) and len(value) == 1:
        return _cell(value[0])
    return value if isinstance(value, str | int | float) else ""


def as_cell(value: Any) -> Any:
    """A value to write. A spreadsheet would run some text as a formula, but not after a `'`."""
    if isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r\n")):
        return f"'{value}"
    return round(value, 4) if isinstance(value, float) else value


def from_cell(text: str) -> str:
    """The inverse of `as_cell`."""
    return text[1:] if as_cell(text[1:]) == text and text else text
