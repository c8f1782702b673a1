"""The `runner data` command, which checks a data set without training on it."""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from runner.cli import options
from runner.cli.output import note, print_json, print_table
from runner.errors import InputError, abridge
from runner.system import atomic

if TYPE_CHECKING:
    from PIL.Image import Image

    from runner.data.detection.report import DatasetReport
    from runner.data.section import DetectionData, FolderData

Data = TypeVar("Data", "DetectionData", "FolderData")

MAX_PROBLEMS_SHOWN = 30  # --json lists them all


@options.command()
@click.argument("path", metavar="PATH")
@options.modify
@click.option("--export-coco", metavar="DIR", type=Path, help="Write what was read to DIR, as <split>.json.")
@click.option(
    "--sheet",
    metavar="FILE",
    type=Path,
    help="Where to save the contact sheet, a grid of example images with their boxes.  [default: in the user's cache]",
)
@click.option(
    "--anchors", type=click.IntRange(1, 100), default=5, metavar="N", help="How many anchors to fit.  [default: 5]"
)
@click.option(
    "--decode/--no-decode",
    default=None,
    help="Decode every image, to find damaged ones and near-duplicates. What was found is cached.  [default: decode]",
)
@options.as_json
def data(
    root: Path,
    path: str,
    modify: tuple[str, ...],
    export_coco: Path | None,
    sheet: Path | None,
    anchors: int,
    decode: bool | None,
    as_json: bool,
) -> None:
    """Show what a set of boxes or of class folders holds, and what is wrong with it.

    PATH is anything that data/root takes. Use -m to set the other keys of [data].
    """
    if _holds_class_folders(path):
        if export_coco:
            raise InputError(f"{path} holds class folders, which have no boxes to export. Leave --export-coco out.")
        report = _class_folders(path, modify, sheet, decode is not False)
    else:
        report = _boxes(path, modify, sheet, export_coco, anchors, decode)
    if as_json:
        print_json(report)
    else:
        _print(report)


def _holds_class_folders(path: str) -> bool:
    from runner.config.paths import expand
    from runner.data.inspection.kind import label_kind

    with suppress(InputError):  # reading it for boxes will say what is wrong
        return label_kind(expand(path, "PATH", strict=False)) == "classes"
    return False


def _boxes(
    path: str, modify: tuple[str, ...], sheet: Path | None, export_coco: Path | None, anchors: int, decode: bool | None
) -> dict[str, Any]:
    from runner.data.detection.report import DatasetReport
    from runner.data.detection.source import FileSource
    from runner.data.section import DetectionData
    from runner.vision.draw.dataset import draw_dataset_grid

    dataset = DatasetReport.of(data_section(DetectionData, path, modify))
    source = dataset.source
    top = source.layout.top if isinstance(source, FileSource) else None
    export_coco, sheet = _outside(top, export_coco, "--export-coco"), _outside(top, sheet, "--sheet")
    report = dataset.as_json(anchors, decode)
    report |= _write_sheets(dataset.data.root, sheet, report, source.pixels, draw_dataset_grid(source, dataset.splits))
    return report | {"exported": _export(dataset, export_coco) if export_coco else []}


def _class_folders(path: str, modify: tuple[str, ...], sheet: Path | None, decode: bool) -> dict[str, Any]:
    from runner.data.images import read_image
    from runner.data.inspection.folder_report import folder_report
    from runner.data.section import FolderData

    section = data_section(FolderData, path, modify)
    top, sheet, report = section.root, _outside(section.root, sheet, "--sheet"), folder_report(section, decode)
    return report | _write_sheets(top, sheet, report, lambda name: read_image(top / name), None) | {"exported": []}


def data_section(kind: type[Data], path: str, modify: tuple[str, ...]) -> Data:
    """Build the `data` section of this `kind` from a data set's `path` and the -m settings in `modify`."""
    from runner.config.layers import read_layers
    from runner.config.paths import expand
    from runner.config.settings import Setting
    from runner.config.validation import effective, typed_section
    from runner.errors import suggest

    settings = read_layers((), modify)
    valid = [f"data/{key}" for key in kind.model_fields if key != "root"]
    for key in settings:
        if key not in valid:
            raise InputError(
                f"`runner {click.get_current_context().info_name}` takes no -m {key}. {suggest(key, valid)}"
            )
    section = typed_section("data", kind, effective(settings) | {"data/root": Setting(path, "PATH")})
    if isinstance(section.root, Path):
        return section.model_copy(update={"root": expand(section.root, "PATH", strict=False)})
    return section


def _outside(top: Path | None, path: Path | None, flag: str) -> Path | None:
    """Resolve the output `path` of `flag`, and refuse one inside the data set at `top`."""
    target = path and path.expanduser().resolve()
    if top and target and target.is_relative_to(top := top.resolve()):
        raise InputError(f"{flag} {path} is inside the data set, which is only ever read. Name a place outside {top}.")
    return target


def _write_sheets(
    root: Path | str, path: Path | None, report: dict[str, Any], pixels: Callable[[str], Any], grid: "Image | None"
) -> dict[str, Path | None]:
    """Save the contact sheet `grid` at `path`, or else in the user's cache, and beside it the near-duplicates.

    Returns where they went. A cache that cannot be written is no error: it adds to the notes of the `report`.
    """
    from runner.resources import cache_folder
    from runner.vision.draw.pairs import draw_pairs

    key = hashlib.sha256(os.fsencode(root.resolve() if isinstance(root, Path) else root)).hexdigest()[:12]
    target = path or cache_folder() / "sheets" / f"{key}.png"
    if target.suffix.lower() not in atomic.IMAGE_SUFFIXES:
        raise InputError(f"--sheet {path} is no image's name. End it with .jpg or .png.")
    written: dict[str, Path | None] = {"sheet": None, "near_duplicates_sheet": None}
    try:
        if grid:
            atomic.write_image(target, grid)
            written["sheet"] = target
        if pairs := report["near_duplicates"]:
            beside = target.with_stem(f"{target.stem}-near-duplicates")
            atomic.write_image(beside, draw_pairs(pixels, pairs))
            written["near_duplicates_sheet"] = beside
    except OSError as error:
        problem = f"Cannot write the contact sheet {target}: {error.strerror}. Name another place with --sheet."
        if path:
            raise InputError(problem) from None
        report["notes"].append(problem)
    return written


def _export(dataset: "DatasetReport", folder: Path) -> list[Path]:
    """Write each split into `folder` as COCO JSON, and return the files."""
    from runner.data.formats.coco import as_coco

    if any(labels.tables for labels in dataset.splits.values()):
        note("The export has the boxes alone: no attributes, pairs, 3D boxes or ignored regions.")
    paths = {split: folder / f"{split}.json" for split in dataset.splits}
    try:
        for split, path in paths.items():
            atomic.write_text(path, json.dumps(as_coco(dataset.splits[split]), separators=(",", ":")))
    except OSError as error:
        raise InputError(f"Cannot write into {folder}: {error.strerror}. Give --export-coco another folder.") from None
    return list(paths.values())


def _print(report: dict[str, Any]) -> None:
    splits, problems, anchors = report["splits"].values(), report["problems"], report["anchors"]
    counted = "images", "background", "difficult", "crowd", "ignored", "boxes_3d", "boxes"
    totals = [key for key in counted if any(split.get(key) for split in splits)]
    verbs = sorted({verb for split in splits for verb in split.get("verbs", ())})
    print_table(
        [report["format"], *report["splits"]],
        [
            *([["parts", *(abridge(split["parts"], 2) for split in splits)]] if report["parts"] else []),
            *([key, *(split.get(key, 0) for split in splits)] for key in totals),
            *([f"  {name}", *(split["classes"][name] for split in splits)] for name in report["classes"]),
            *([["interactions", *(split.get("interactions", 0) for split in splits)]] if verbs else []),
            *([f"  {verb}", *(split.get("verbs", {}).get(verb, 0) for split in splits)] for verb in verbs),
        ],
    )
    rows = [("all parts", abridge(report["parts"], 20))] if report["parts"] else []
    if anchors:
        sides = " ".join(f"{width:.0f}x{height:.0f}" for width, height in anchors["sides"])
        size = "x".join(map(str, anchors["size"]))
        rows.append(("anchors", f"{sides} (pixels at {size}; mean IoU {anchors['mean_iou']:.2f})"))
    rows += [("contact sheet", report["sheet"])] if report["sheet"] else []
    rows += [("exported", path) for path in report["exported"]]
    rows += [("near-duplicates", report["near_duplicates_sheet"])] if report["near_duplicates_sheet"] else []
    pairs = [" and ".join(f"{c['split']} {c['image']}" for c in pair) for pair in report["near_duplicates"]]
    rows += [("near-duplicate", pair) for pair in pairs[:MAX_PROBLEMS_SHOWN]]
    rows += [("note", text) for text in report["notes"]]
    click.echo()
    print_table(None, rows)
    more = (
        [f"and {len(problems) - MAX_PROBLEMS_SHOWN} more, which --json lists"]
        if len(problems) > MAX_PROBLEMS_SHOWN
        else []
    )
    click.echo()
    print_table(
        [f"{len(problems) or 'no'} problem{'s' * (len(problems) != 1)}"],
        ([p] for p in problems[:MAX_PROBLEMS_SHOWN] + more),
    )
