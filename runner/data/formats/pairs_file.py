"""Read a table of image pairs. A row names two images, whether they show the same thing, and optionally a split."""

import csv
import io
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from itertools import compress
from pathlib import Path
from typing import NamedTuple

from runner import InputError
from runner.data.formats.files import Disk, locate_images, read_text, relative_name
from runner.data.formats.holding_out import HoldOut
from runner.data.formats.splits import split_by_name, split_called, unused_shares
from runner.data.images import SUFFIXES
from runner.data.labels import size_or_problem
from runner.data.section import SPLITS
from runner.errors import abridge

FLAGS = dict.fromkeys(("1", "1.0", "true", "yes", "same"), True) | dict.fromkeys(
    ("0", "0.0", "-1", "false", "no", "different"), False
)
SAME_COLUMN = re.compile(r"(is[ _]?)?(same|match|similar)|label|target")  # not `different`, whose 1 means the opposite
ROW_HINT = "Write each pair as FIRST,SECOND,SAME or FIRST,SECOND,SAME,SPLIT, as in a.jpg,b.jpg,1,train."


class Pair(NamedTuple):
    """One row of the table: two image paths, whether they match, and the split if the table gives one."""

    first: str
    second: str
    same: bool
    split: str | None = None


class PairTable(NamedTuple):
    """The usable pairs of each split, their images' sizes, and notes on what was held out or left out."""

    splits: dict[str, list[Pair]]  # with each image named by its path from the file's folder
    sizes: dict[str, tuple[int, int]]  # each image's width and height, by that path
    notes: list[str]


def read_pairs(path: Path) -> list[Pair]:
    """Parse the table at `path`, without opening any image.

    Commas, semicolons, tabs or spaces may separate the columns, and a header row is optional.
    """
    rows = list(_rows(path))
    columns = [0, 1, 2, 3]
    if rows and not _image_columns(rows[0][1]):
        line, header = rows.pop(0)
        columns = _columns(path, line, header, rows[0][1]) if rows else columns
    if not rows:
        raise InputError(f"{path} lists no pairs. {ROW_HINT}")
    pairs: list[Pair] = []
    for line, cells in rows:
        first, second, flag, split = (cells[i] if i < len(cells) else "" for i in columns)
        if not (first and second and flag):
            raise InputError(f"{path}, line {line}: {' '.join(cells)[:100]!r} is no pair. {ROW_HINT}")
        if flag.lower() not in FLAGS:
            raise InputError(f"{path}, line {line}: {flag!r} does not say if the two are the same. Write 1 or 0.")
        role = split_called(split)
        if split and not role:
            raise InputError(f"{path}, line {line}: {split!r} is no split. Write train, val or test.")
        if pairs and (role is None) != (pairs[0].split is None):
            raise InputError(f"{path}, line {line}: only some pairs have a split. Give one to all of them, or to none.")
        pairs.append(Pair(first, second, FLAGS[flag.lower()], role))
    return pairs


def split_pairs(path: Path, test_share: float, val_share: float, hold_out: HoldOut | None = None) -> PairTable:
    """Read the table at `path`, find its images and group its pairs by split.

    If it has no `val` pairs, `val_share` of the training images are held out, after `test_share` of them if it has no
    `test` pairs either. A `val` or `test` pair that shares an image with a `train` pair is left out, with a note.
    `hold_out` has the groups and the fold, if any.
    """
    written, notes = read_pairs(path), list[str]()
    names, sizes = _locate(path, sorted({name for pair in written for name in pair[:2]}), notes)
    splits: dict[str, list[Pair]] = {}
    for pair in written:
        splits.setdefault(pair.split or "train", []).append(pair)
    notes += unused_shares(splits, test_share, val_share)
    hold_out, has_val = hold_out or HoldOut(), "val" in splits
    notes += hold_out.without_effect() if has_val else []
    if "train" in splits and (not has_val or hold_out.fold):
        shares = 0 if "test" in splits or has_val else test_share, 0 if hold_out.fold else val_share
        splits |= _hold_out(splits.pop("train") + splits.pop("val", []), path.parent, names, shares, hold_out, notes)
    splits = {
        split: [Pair(names[a], names[b], same) for a, b, same, _ in pairs if a in names and b in names]
        for split, pairs in splits.items()
    }
    trained = {name for pair in splits.get("train", ()) for name in pair[:2]}
    for split in ("val", "test"):
        pairs = splits.get(split, [])
        splits[split] = [pair for pair in pairs if trained.isdisjoint(pair[:2])]
        if leaked := len(pairs) - len(splits[split]):
            notes.append(f"left out {leaked} {split} pair(s) with an image that is also in a train pair")
    return PairTable({split: pairs for split, pairs in splits.items() if pairs}, sizes, notes)


def _rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells of each row that is neither blank nor a comment."""
    lines = ["" if line.lstrip().startswith(("#", "sep=")) else line for line in read_text(path).split("\n")]
    first = next((line for line in lines if line.strip()), "")
    delimiter = max(",;\t", key=re.sub(r'"[^"]*"', "", first).count)
    try:
        if delimiter in first:
            reader = csv.reader(io.StringIO("\n".join(lines)), delimiter=delimiter, skipinitialspace=True, strict=True)
            rows = [(reader.line_num, cells) for cells in reader]
        else:
            rows = [(number, shlex.split(line.replace("\\", "/"))) for number, line in enumerate(lines, 1)]
    except (csv.Error, ValueError) as error:
        raise InputError(f"Cannot read {path} as a table: {error}. Check its quotes. {ROW_HINT}") from None
    for number, cells in rows:
        if any(stripped := [cell.strip() for cell in cells]):
            yield number, stripped


def _columns(path: Path, line: int, header: Sequence[str], example: Sequence[str]) -> list[int]:
    """The column indices of the first image, the second image, the flag and the split."""
    names = [name.lower() for name in header]
    flags = [i for i, name in enumerate(names) if SAME_COLUMN.fullmatch(name)]
    if len(flags) != 1:
        raise InputError(
            f"{path}, line {line}: {' '.join(header)[:100]!r} is neither a pair of images nor a header such as "
            f"first,second,same,split. {ROW_HINT}"
        )
    if len(images := _image_columns(example)) != 2:
        raise InputError(f"The first row under the header of {path} names {len(images)} image files, not 2. {ROW_HINT}")
    return [*images, flags[0], names.index("split") if "split" in names else len(names)]


def _image_columns(cells: Sequence[str]) -> list[int]:
    return [i for i, cell in enumerate(cells) if cell.lower().endswith(SUFFIXES)]


def _locate(path: Path, written: Sequence[str], notes: list[str]) -> tuple[dict[str, str], dict[str, tuple[int, int]]]:
    """Find the readable images. Returns their paths from the table's folder by written name, and sizes by path."""
    top, names, sizes, problems = path.parent, {}, {}, []
    for name, file in zip(written, locate_images(Disk(), written, [top, top / "images"], path), strict=True):
        if file is None:
            problems.append(f"{name}: left out, as it was not found")
        elif isinstance(outcome := size_or_problem(file.path), str):
            problems.append(f"{name}: {outcome}")
        else:
            names[name] = relative_name(top, file.path)
            sizes[names[name]] = outcome
    if not names:
        raise InputError(f"No image of {path} can be used: {abridge(problems, 2)}. Write their paths from {top}.")
    notes += problems
    return names, sizes


def _hold_out(
    pairs: Sequence[Pair],
    top: Path,
    paths: Mapping[str, str],
    shares: tuple[float, float],
    hold_out: HoldOut,
    notes: list[str],
) -> dict[str, list[Pair]]:
    """Divide the images between the splits, and keep each pair whose two images are in the same one.

    Holding out pairs instead would leak, as the model has seen an image whatever it was paired with. `paths` has
    the path from `top` of each image that was found.
    """
    names = sorted({name for pair in pairs for name in pair[:2]})
    # By the whole path, since every identity's folder may have a 1.jpg.
    keys = [re.sub(r"[\\/]", "/" if hold_out.group else " ", name) for name in names]
    assigned = (hold_out.split if hold_out.group else split_by_name)(keys, *shares)
    assigned = hold_out.with_copies_together(top, [paths.get(name, name) for name in names], assigned)
    split_of = dict(zip(names, assigned, strict=True))
    notes += hold_out.notes(keys)
    if hold_out.fold:
        pool = {name: key for name, key in zip(names, keys, strict=True) if split_of[name] == "train"}
        held = hold_out.in_fold(list(pool.values()), [0] * len(pool))
        held = hold_out.with_copies_together(top, [paths.get(name, name) for name in pool], held)
        split_of |= dict.fromkeys(compress(pool, held), "val")
    splits: dict[str, list[Pair]] = {}
    for pair in pairs:
        if split_of[pair.first] == split_of[pair.second]:
            splits.setdefault(split_of[pair.first], []).append(pair)
    if set(split_of.values()) != {"train"}:
        counts = [f"{len(splits[split])} {split}" for split in SPLITS if split in splits]
        notes.append(
            f"there is no validation split, so images are held out by name, which leaves {', '.join(counts) or 'no'} "
            f"pairs; {len(pairs) - sum(map(len, splits.values()))} more lie across two splits and are left out. "
            "A split column keeps them all"
        )
    return splits
