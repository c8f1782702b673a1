"""Read boxes from a CSV file, with a row for each: under a header, or in keras-retinanet's order without one."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from runner import InputError
from runner.data.formats.documents import as_number, beginning, numbers
from runner.data.formats.files import Folder, read_text
from runner.data.formats.listed import ImageEntry, ListedSubset, listed_layout
from runner.data.formats.splits import Layout
from runner.data.images import SUFFIXES
from runner.data.labels import Box

CSV = (".csv", ".tsv")
CORNERS = ("xmin", "ymin", "xmax", "ymax")
HEADERLESS = ("filename", *CORNERS, "class")
COLUMNS = {
    "filename": ("filename", "imagepath", "imagename", "imagefile", "image", "filepath", "path", "file", "frame"),
    "class": ("class", "classname", "label", "labelname", "category", "name", "classid"),
    **{name: (name, f"{name[0]}{1 + name.endswith('max')}") for name in CORNERS},
    "width": ("imagewidth", "width"),
    "height": ("imageheight", "height"),
    "split": ("split", "subset"),
    "score": ("score", "confidence"),
}
"""The names that each column goes by, in order of preference. Case, spaces and underscores do not count."""
MOST_TITLE_ROWS = 5
HINT = "Give it the header filename,class,xmin,ymin,xmax,ymax, with the corners in pixels."


@dataclass(frozen=True)
class CsvSubset(ListedSubset):
    """The rows of one CSV file, or those of them whose `split` column says `part`."""

    def parse(self) -> tuple[list[ImageEntry], list[str]]:
        """Gather the rows by image. A row with nothing but a file name is a background image."""
        entries: dict[str, ImageEntry] = {}
        has_scores = False
        for line, row in _records(self.file):
            if self.part is not None and row["split"] != self.part:
                continue
            try:
                if not (name := row["filename"].replace("\\", "/")):
                    raise ValueError("no file name")
                entry = entries.setdefault(name, ImageEntry(len(entries), name, _stated_size(row), []))
                if any(row[key] for key in (*CORNERS, "class")):
                    entry.boxes.append(_box(row))
            except ValueError as error:
                raise InputError(f"{self.file}, line {line}: the row has {error}. Correct it.") from None
            has_scores |= as_number(row.get("score")) not in (None, 1)
        problems = ["has a column of scores, as predictions do; every row is read as a label"] if has_scores else []
        return list(entries.values()), problems


def csv_layout(top: Path, files: list[Path], folders: list[Folder]) -> Layout:
    """Make a subset of each of `files` below `top`, or of each value of its `split` column. `folders` hold images."""
    return listed_layout("csv", CsvSubset, top, files, folders, _parts)


def holds_boxes(path: Path) -> bool:
    """Whether the first row of the file at `path` is a header of boxes, or a box, unlike a list of classes."""
    return _columns(_first_row(beginning(path))[1]) is not None


def _parts(path: Path) -> list[str]:
    if "split" not in (_columns(_first_row(beginning(path))[1]) or ()):
        return []
    return list(dict.fromkeys(row["split"] for _, row in _records(path)))


def _first_row(text: str) -> tuple[str, list[str]]:
    """The delimiter of `text`, and its header or else its first row.

    A title may stand above a header, and Excel may name the delimiter in a line of its own.
    """
    lines = [line for line in text.splitlines() if line.strip(',;\t "') and not line.lower().startswith("sep=")]
    rows = [
        (
            number,
            delimiter,
            [cell.strip() for cell in next(csv.reader([line[:10_000]], skipinitialspace=True, delimiter=delimiter))],
        )
        for number, line in enumerate(lines[: MOST_TITLE_ROWS + 1] or [""])
        for delimiter in ",;\t"
    ]
    # Under a header that is not understood, the order of the columns is not known.
    fitting = (row for row in rows if _columns(row[2]) and not (row[0] and _is_headerless(row[2])))
    return next(fitting, rows[0])[1:]


def _columns(first: Sequence[str]) -> dict[str, int] | None:
    """Where each column is, in a file whose first row is `first`. None if it is no file of boxes."""
    if _is_headerless(first):
        return {name: position for position, name in enumerate(HEADERLESS)}
    names = [re.sub(r"[\s_-]", "", cell).lower() for cell in first]
    found = {key: next((names.index(n) for n in known if n in names), None) for key, known in COLUMNS.items()}
    columns = {key: position for key, position in found.items() if position is not None}
    return columns if columns.keys() >= set(HEADERLESS) else None


def _is_headerless(first: Sequence[str]) -> bool:
    cells = [cell.strip() for cell in first]
    if len(cells) < len(HEADERLESS) or any(cells[len(HEADERLESS) :]) or not cells[0].lower().endswith(SUFFIXES):
        return False
    return not any(cells[1:]) or all(as_number(cell.replace(",", ".")) is not None for cell in cells[1:5])


def _records(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row's line number, and its cells by the names of `COLUMNS`."""
    text = read_text(path)
    delimiter, first = _first_row(text[:100_000])
    if (columns := _columns(first)) is None:
        raise InputError(f"{path} begins with {delimiter.join(first)[:80]!r}, which is no row of boxes. {HINT}")
    header = None if _is_headerless(first) else first
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    is_title = header is not None
    try:
        for written in reader:
            cells = [cell.strip().removeprefix("\ufeff") for cell in written]
            is_title &= cells != header
            # Files that were joined have several headers.
            if is_title or not any(cells) or cells == header or cells[0].lower().startswith("sep="):
                continue
            if any(cells[len(header or HEADERLESS) :]):
                raise csv.Error("it has more cells than there are columns")
            row = {key: cells[position] if position < len(cells) else "" for key, position in columns.items()}
            if delimiter != ",":  # where a comma is the decimal mark, spreadsheets separate cells otherwise
                row |= {key: row[key].replace(",", ".") for key in row.keys() - {"filename", "class", "split"}}
            yield reader.line_num, row
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}. Check its quotes and delimiters.") from None


def _box(row: dict[str, str]) -> Box:
    left, top, right, bottom = numbers(row, *CORNERS)
    if not row["class"] or "\n" in row["class"]:
        raise ValueError("a quote that is not closed" if row["class"] else "no class")
    return Box(row["class"], (left, top, right, bottom))


def _stated_size(row: dict[str, str]) -> tuple[float, float] | None:
    """The image's size. In some files, `width` and `height` are the box's instead."""
    width, height, left, right = (as_number(row.get(key)) for key in ("width", "height", "xmin", "xmax"))
    if not (width and height) or (left is not None and right is not None and abs(right - left - width) <= 1):
        return None
    return width, height
