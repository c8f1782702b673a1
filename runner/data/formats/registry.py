"""Recognise the label format of a detection data set, or explain why it cannot be read."""

from pathlib import Path

from runner import InputError
from runner.data.formats.coco import coco_layout, find_coco
from runner.data.formats.files import Disk, Folder
from runner.data.formats.splits import Layout
from runner.data.formats.voc import IMAGE_FOLDERS, LABEL_FOLDERS, find_voc, read_annotation
from runner.data.formats.yolo import looks_like_rows, read_rows
from runner.data.formats.yolo_layouts import CONFIG_SUFFIXES, find_yolo, layout_from_config
from runner.data.images import SUFFIXES
from runner.data.section import Format

FINDERS = {"voc": find_voc, "coco": find_coco, "yolo": find_yolo}
"""For each format, a function that returns the `Layout` of a folder, or None if that has no such labels."""
EXPORT_HINT = "Export the labels as Pascal VOC, COCO JSON or YOLO."
UNSUPPORTED = {
    ".csv": "CSV",
    ".tsv": "TSV",
    ".tfrecord": "TFRecord",
    ".jsonl": "JSON Lines",
    ".ndjson": "JSON Lines",
    ".parquet": "Parquet",
    ".mat": "MATLAB",
    "_annotations.txt": "Keras-style text",
    ".json": "JSON that is not COCO (LabelMe, CreateML, VIA or Label Studio's own)",
}
"""Label formats that are not read, by the end of the file name, so that an error can name them."""


def recognise(root: Path, requested: Format) -> Layout:
    """Find the format and subsets of the data set at `root`: a folder, a COCO JSON file or a YOLO config.

    `requested` is `data/format`. With `auto`, exactly one format must be present. Any failure is an `InputError` that
    says what was found instead.
    """
    disk = Disk()
    if root.is_file():
        layout = _layout_of_file(disk, root)
        if requested not in ("auto", layout.format):
            raise InputError(f"data/format is {requested}, but {root} is a {layout.format} file. Remove data/format.")
        return layout
    if root.name.lower() in LABEL_FOLDERS + IMAGE_FOLDERS and not _is_whole(disk, root):
        raise InputError(f"data/root {root} is only a piece of a data set. Give its folder, {root.parent}.")
    folders = disk.walk(root)
    if requested != "auto" and (named := FINDERS[requested](disk, root, folders)):
        return named
    found: dict[str, Layout | InputError] = {}
    for name, find in FINDERS.items():
        try:
            if candidate := find(disk, root, folders):
                found[name] = candidate
        except InputError as error:
            found[name] = error
    if not found:
        raise InputError(_why_no_labels(root, folders))
    if requested != "auto":
        raise InputError(
            f"data/format is {requested}, but {root} holds {' and '.join(found)} labels. Change data/format."
        )
    if len(found) > 1:
        choices = " or ".join(f"-m data/format={name}" for name in found)
        raise InputError(f"{root} holds labels in several formats, which may differ. Choose with {choices}.")
    (only,) = found.values()
    if isinstance(only, InputError):
        raise only
    return only


def _layout_of_file(disk: Disk, file: Path) -> Layout:
    suffix = file.suffix.lower()
    if suffix in CONFIG_SUFFIXES:
        return layout_from_config(disk, file)
    if suffix == ".json":
        top = file.parent.parent if file.parent.name.lower() in LABEL_FOLDERS else file.parent
        nearby = [disk.folder(top), *(disk.folder(top / name) for name in disk.folder(top).folders)]
        return coco_layout(top, [file], nearby)
    if suffix in UNSUPPORTED:
        raise InputError(f"{file} holds {UNSUPPORTED[suffix]}, which is not read. {EXPORT_HINT}")
    _refuse_by_content(file)
    raise InputError(f"data/root {file} is not a whole data set. Give its folder, data.yaml, obj.data or COCO JSON.")


def _is_whole(disk: Disk, root: Path) -> bool:
    """Whether a folder with a name such as `images` or `labels` is a data set, and not one half of one.

    It is if it holds both images and labels, or if the other half does not lie beside it.
    """
    folders = disk.walk(root)
    has_images = any(folder.files_ending(SUFFIXES) for folder in folders)
    if has_images and any(folder.files_ending((".xml", ".txt", ".json")) for folder in folders):
        return True
    others = LABEL_FOLDERS if has_images else (*IMAGE_FOLDERS, "train", "train2017", "val2017")
    return not any(name.lower() in others for name in disk.folder(root.parent).folders if name != root.name)


def _refuse_by_content(file: Path) -> None:
    """Parse an XML or text file only for the reader's error, which names formats that look like its own."""
    if file.suffix.lower() == ".xml":
        read_annotation(file)
    elif file.suffix.lower() == ".txt" and looks_like_rows(file):
        read_rows(file, ())


def _why_no_labels(root: Path, folders: list[Folder]) -> str:
    """The error message for a folder in which no format was recognised."""

    def first(*suffixes: str) -> Path | None:
        return next((folder.path / name for folder in folders for name in folder.files_ending(suffixes)), None)

    if xml := first(".xml"):
        _refuse_by_content(xml)
    texts = (folder.path / name for folder in folders for name in folder.files_ending((".txt",))[:5])
    if rows := next(filter(looks_like_rows, texts), None):
        _refuse_by_content(rows)
        return f"{rows} holds YOLO labels, but no image has its name. Put the images beside it, or in images/."
    for suffix, kind in UNSUPPORTED.items():
        if path := first(suffix):
            return (
                f"data/root {root} seems to hold labels as {kind}: {path.relative_to(root)} is not read. {EXPORT_HINT}"
            )
    if archive := first(".zip", ".tar", ".tar.gz", ".tgz"):
        return f"data/root {root} holds no labels, but an archive. Give {archive} itself, or unpack it."
    return f"data/root {root} holds no labels in Pascal VOC, COCO JSON or YOLO format. Give the data set's folder."
