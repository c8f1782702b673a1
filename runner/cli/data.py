"""The `runner data` command, which checks a detection data set without training on it."""

import hashlib
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from runner.cli import options
from runner.cli.output import print_json, print_table
from runner.errors import InputError, abridge

if TYPE_CHECKING:
    from runner.data.detection.report import DatasetReport
    from runner.data.section import DetectionData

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
    help="Decode every image, to find damaged ones.  [default: in sets of up to 2,000 images]",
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
    """Show what a detection data set holds and what is wrong with it.

    PATH is anything that data/root takes. Use -m to set the other keys of [data].
    """
    from runner.data.detection.report import DatasetReport

    dataset = DatasetReport.of(_section(path, modify))
    export_coco = export_coco and _outside_the_data(export_coco, "--export-coco", dataset)
    sheet = sheet and _outside_the_data(sheet, "--sheet", dataset)
    report = dataset.as_json(anchors, decode)
    report["sheet"] = _write_grid(dataset, sheet, report["notes"])
    report["exported"] = _export(dataset, export_coco) if export_coco else []
    if as_json:
        print_json(report)
    else:
        _print(report)


def _section(path: str, modify: tuple[str, ...]) -> "DetectionData":
    """Build the `data` section from the PATH argument and the -m settings."""
    from runner.config.layers import read_layers
    from runner.config.paths import expand
    from runner.config.settings import Setting
    from runner.config.validation import effective, typed_section
    from runner.data.section import DetectionData
    from runner.errors import suggest

    settings = read_layers((), modify)
    valid = [f"data/{key}" for key in DetectionData.model_fields if key != "root"]
    for key in settings:
        if key not in valid:
            raise InputError(f"`runner data` takes no -m {key}. {suggest(key, valid)}")
    section = typed_section("data", DetectionData, effective(settings) | {"data/root": Setting(path, "PATH")})
    if isinstance(section.root, Path):
        return section.model_copy(update={"root": expand(section.root, "PATH", strict=False)})
    return section


def _outside_the_data(path: Path, flag: str, dataset: "DatasetReport") -> Path:
    """Resolve the output path of `flag`, and refuse one inside the data set."""
    from runner.data.detection.source import FileSource

    target = path.expanduser().resolve()
    if isinstance(dataset.source, FileSource) and target.is_relative_to(top := dataset.source.layout.top.resolve()):
        raise InputError(f"{flag} {path} is inside the data set, which is only ever read. Name a place outside {top}.")
    return target


def _write_grid(dataset: "DatasetReport", path: Path | None, notes: list[str]) -> Path | None:
    """Save the image grid at `path`, or else in the user's cache, and return where it went.

    A cache that cannot be written is no error: it adds to `notes`, and the result is None.
    """
    from runner.resources import cache_folder
    from runner.system.atomic import replacing
    from runner.vision.draw.dataset import draw_dataset_grid

    root = dataset.data.root
    key = hashlib.sha256(os.fsencode(root.resolve() if isinstance(root, Path) else root)).hexdigest()[:12]
    target = path or cache_folder() / "sheets" / f"{key}.png"
    image_format = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG"}.get(target.suffix.lower())
    if image_format is None:
        raise InputError(f"--sheet {path} is no image's name. End it with .jpg or .png.")
    try:
        with replacing(target) as file:
            draw_dataset_grid(dataset.source, dataset.splits).save(file, image_format, quality=90)
    except OSError as error:
        problem = f"Cannot write the contact sheet {target}: {error.strerror}. Name another place with --sheet."
        if path:
            raise InputError(problem) from None
        notes.append(problem)
        return None
    return target


def _export(dataset: "DatasetReport", folder: Path) -> list[Path]:
    """Write each split into `folder` as COCO JSON, and return the files."""
    from runner.data.formats.coco import as_coco
    from runner.system.atomic import write_text

    paths = {split: folder / f"{split}.json" for split in dataset.splits}
    try:
        for split, path in paths.items():
            write_text(path, json.dumps(as_coco(dataset.splits[split]), separators=(",", ":")))
    except OSError as error:
        raise InputError(f"Cannot write into {folder}: {error.strerror}. Give --export-coco another folder.") from None
    return list(paths.values())


def _print(report: dict[str, Any]) -> None:
    splits, problems, anchors = report["splits"].values(), report["problems"], report["anchors"]
    totals = [key for key in ("images", "background", "difficult", "crowd", "boxes") if any(s[key] for s in splits)]
    print_table(
        [report["format"], *report["splits"]],
        [
            *([["parts", *(abridge(split["parts"], 2) for split in splits)]] if report["parts"] else []),
            *([key, *(split[key] for split in splits)] for key in totals),
            *([f"  {name}", *(split["classes"][name] for split in splits)] for name in report["classes"]),
        ],
    )
    rows = [("all parts", abridge(report["parts"], 20))] if report["parts"] else []
    if anchors:
        sides = " ".join(f"{width:.0f}x{height:.0f}" for width, height in anchors["sides"])
        size = "x".join(map(str, anchors["size"]))
        rows.append(("anchors", f"{sides} (pixels at {size}; mean IoU {anchors['mean_iou']:.2f})"))
    rows += [("contact sheet", report["sheet"]), *(("exported", path) for path in report["exported"])]
    rows += [("note", note) for note in report["notes"]]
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
