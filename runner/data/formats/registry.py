"""Recognise the label format of a detection data set, or explain why it cannot be read."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from runner import InputError
from runner.data.formats import coco, csv_rows, cvat, kitti, labelme, ppdm, voc
from runner.data.formats.files import LABEL_SUFFIXES, Disk, Folder, read_text
from runner.data.formats.foreign import BY_SUFFIX, HINT, refuse_if_foreign
from runner.data.formats.label_studio import is_label_studio, label_studio_layout
from runner.data.formats.listed import files_that
from runner.data.formats.mot.sequences import find_mot
from runner.data.formats.splits import Layout
from runner.data.formats.voc import IMAGE_FOLDERS, LABEL_FOLDERS
from runner.data.formats.yolo import looks_like_rows, read_rows
from runner.data.formats.yolo_layouts import CONFIG_SUFFIXES, find_yolo, layout_from_config
from runner.data.images import SUFFIXES
from runner.data.section import Format

OfFiles = Callable[[Path, list[Path], list[Folder]], Layout]


@dataclass(frozen=True)
class LabelFormat:
    """One way of writing a detection data set's labels."""

    name: str
    """The value of `data/format`."""
    find: Callable[[Disk, Path, list[Folder]], Layout | None]
    """Gives the layout of a folder, from the listings of all below it, or None if it has no such labels."""
    is_native: bool = False
    """Whether it is a tool's working format or a loose table. Those are read only where no export lies beside them."""
    suffixes: tuple[str, ...] = ()
    """Those of a single file that may be `data/root`."""
    fits: Callable[[Path], bool] = lambda _: True
    """Whether such a file is of this format."""
    of_files: OfFiles | None = None
    """Gives the layout of such files, from the data set's folder and the listings that may hold images."""

    @classmethod
    def listed(
        cls, name: str, suffixes: tuple[str, ...], fits: Callable[[Path], bool], of_files: OfFiles, is_native: bool
    ) -> "LabelFormat":
        """A format in which one file lists many images. A folder has it if any of its files `fits`.

        `name`, `suffixes`, `of_files` and `is_native` are the fields of those names.
        """

        def find(disk: Disk, top: Path, folders: list[Folder]) -> Layout | None:
            files = files_that(folders, suffixes, fits)
            return of_files(top, files, folders) if files else None

        return cls(name, find, is_native, suffixes, fits, of_files)


FORMATS = (
    LabelFormat.listed("labelstudio", (".json",), is_label_studio, label_studio_layout, is_native=True),
    LabelFormat.listed("cvat", (".xml",), cvat.is_cvat, cvat.cvat_layout, is_native=True),
    LabelFormat.listed("csv", csv_rows.CSV, csv_rows.holds_boxes, csv_rows.csv_layout, is_native=True),
    LabelFormat("labelme", labelme.find_labelme, is_native=True),
    LabelFormat("mot", find_mot, is_native=True),
    LabelFormat("kitti", kitti.find_kitti),
    LabelFormat.listed("ppdm", (".json",), ppdm.is_ppdm, ppdm.ppdm_layout, is_native=False),
    LabelFormat("voc", voc.find_voc),
    LabelFormat("coco", coco.find_coco, suffixes=(".json",), fits=coco.may_be_coco, of_files=coco.coco_layout),
    LabelFormat("yolo", find_yolo),
)
FINDERS = {known.name: known.find for known in FORMATS}
READ = "Pascal VOC, COCO JSON, YOLO, CSV, LabelMe, CVAT, Label Studio, MOTChallenge, KITTI or PPDM"
UNSUPPORTED = (*BY_SUFFIX, ".csv", ".tsv", ".json")
"""The suffixes of files that may hold labels even where no format was recognised."""


def recognise(root: Path, requested: Format) -> Layout:
    """Find the format and subsets of the data set at `root`: a folder, a file that lists images, or a YOLO config.

    `requested` is `data/format`. With `auto`, exactly one format must be present. Any failure is an `InputError` that
    says what was found instead.
    """
    disk = Disk()
    if root.is_file():
        layout = _layout_of_file(disk, root)
        if requested not in ("auto", layout.format):
            raise InputError(f"data/format is {requested}, but {root} is a {layout.format} file. Remove data/format.")
        return layout
    name = root.name.lower()
    is_half = name in LABEL_FOLDERS + IMAGE_FOLDERS and not _is_whole(disk, root)
    if is_half or (name in ("label_2", "image_2") and not disk.folder(root).folders):
        raise InputError(f"data/root {root} is only a piece of a data set. Give its folder, {root.parent}.")
    folders = disk.walk(root)
    if requested != "auto" and (named := FINDERS[requested](disk, root, folders)):
        return named
    native = _found((known for known in FORMATS if known.is_native), disk, root, folders)
    found = _found((known for known in FORMATS if not known.is_native), disk, root, folders) or native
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
    others = [name for name in native if name not in found]
    notes = [f"read the {only.format} labels; -m data/format={name} reads the {name} labels instead" for name in others]
    return replace(only, notes=(*only.notes, *notes))


def _found(
    formats: Iterable[LabelFormat], disk: Disk, root: Path, folders: list[Folder]
) -> dict[str, Layout | InputError]:
    found: dict[str, Layout | InputError] = {}
    for known in formats:
        try:
            if layout := known.find(disk, root, folders):
                found[known.name] = layout
        except InputError as error:
            found[known.name] = error
    return found


def _layout_of_file(disk: Disk, file: Path) -> Layout:
    suffix = file.suffix.lower()
    if suffix in CONFIG_SUFFIXES:
        return layout_from_config(disk, file)
    for known in FORMATS:
        if known.of_files and suffix in known.suffixes and known.fits(file):
            top = file.parent.parent if file.parent.name.lower() in LABEL_FOLDERS else file.parent
            nearby = [disk.folder(top), *(disk.folder(top / name) for name in disk.folder(top).folders)]
            return known.of_files(top, [file], nearby)
    _refuse_by_content(file)
    if suffix in csv_rows.CSV:
        raise InputError(f"{file} has no columns of boxes. {csv_rows.HINT}")
    raise InputError(
        f"data/root {file} is not a whole data set. Give its folder, data.yaml, obj.data, or a file that lists all "
        "its images."
    )


def _is_whole(disk: Disk, root: Path) -> bool:
    """Whether a folder with a name such as `images` or `labels` is a data set, and not one half of one.

    It is if it holds both images and labels, or if the other half does not lie beside it.
    """
    folders = disk.walk(root)
    has_images = any(folder.files_ending(SUFFIXES) for folder in folders)
    if has_images and any(folder.files_ending((".xml", ".txt", ".json", *csv_rows.CSV)) for folder in folders):
        return True
    others = LABEL_FOLDERS if has_images else (*IMAGE_FOLDERS, "train", "train2017", "val2017")
    return not any(name.lower() in others for name in disk.folder(root.parent).folders if name != root.name)


def _refuse_by_content(file: Path) -> None:
    """Parse a file only for the reader's error, which says more than that no format fits."""
    refuse_if_foreign(file)
    if (suffix := file.suffix.lower()) == ".xml":
        voc.read_annotation(file)
    elif suffix == ".txt" and looks_like_rows(file):
        read_rows(file, ())
    elif suffix in (".json", *csv_rows.CSV):
        read_text(file)


def _why_no_labels(root: Path, folders: list[Folder]) -> str:
    """The error message for a folder in which no format was recognised."""

    def some(*suffixes: str) -> list[Path]:
        return [folder.path / name for folder in folders for name in folder.files_ending(suffixes)[:5]]

    for path in some(*LABEL_SUFFIXES):
        refuse_if_foreign(path)
    for path in some(".xml")[:1]:
        _refuse_by_content(path)
    if rows := next(filter(looks_like_rows, some(".txt")), None):
        _refuse_by_content(rows)
        return f"{rows} holds YOLO labels, but no image has its name. Put the images beside it, or in images/."
    for path in some(*UNSUPPORTED)[:1]:
        _refuse_by_content(path)
        is_table = path.suffix.lower() in csv_rows.CSV
        kind = f"CSV with no columns of boxes. {csv_rows.HINT}" if is_table else f"JSON of an unknown kind. {HINT}"
        return f"data/root {root} holds no labels that are read: {path.relative_to(root)} is {kind}"
    for archive in some(".zip", ".tar", ".tar.gz", ".tgz")[:1]:
        return f"data/root {root} holds no labels, but an archive. Give {archive} itself, or unpack it."
    return f"data/root {root} holds no labels in {READ} format. Give the data set's folder."
