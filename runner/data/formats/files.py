"""File access for label readers: folder listings, text files, and finding the images that a label file names.

Readers list folders through a `Disk`, which tells the label cache what their result depends on.
"""

import errno
import functools
import hashlib
import itertools
import os
import re
import unicodedata
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from runner import InputError
from runner.data.images import SUFFIXES

LABEL_SUFFIXES = (".xml", ".json", ".txt", ".csv", ".tsv", ".yaml", ".yml", ".data", ".names", ".labels")
UNSUPPORTED_SUFFIXES = (
    *(".jsonl", ".ndjson", ".odgt", ".manifest", ".tfrecord", ".parquet", ".mat", ".xlsx"),
    *(".zip", ".tar", ".gz", ".tgz"),
)
PASSING_ERRORS = (errno.EIO, errno.ESTALE, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ETIMEDOUT, errno.ENOTCONN)
MAX_FOLDERS = 20_000  # in case the root is something as large as a home directory
SAMPLE_SIZE = 200  # about this many paths of a label file decide where its images are
MAX_KEPT_FOLDERS = 4  # at the end of a path from another machine


class Folder:
    """A listing of the folder at `path`: its subfolders, images and label files, sorted by name.

    Hidden files and files with other suffixes are left out. A folder that does not exist is empty.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with os.scandir(path) as found:
                entries = sorted((e for e in found if not e.name.startswith((".", "__MACOSX"))), key=lambda e: e.name)
        except PermissionError as error:
            if path.name != "lost+found":
                raise InputError(f"Cannot list {path}: {error.strerror}. Allow it, or move it away.") from None
            entries = []
        except (OSError, ValueError) as error:  # ValueError: a label file gave a name that no path can have
            raise_if_passing(error, path)
            entries = []
        self.folders = [entry.name for entry in entries if entry.is_dir()]
        known = SUFFIXES + LABEL_SUFFIXES + UNSUPPORTED_SUFFIXES
        self._files = {e.name: e for e in entries if e.name.lower().endswith(known) and e.is_file()}
        self._stems: dict[tuple[str, ...], dict[str, str]] = {}

    def files_ending(self, suffixes: tuple[str, ...]) -> list[str]:
        """The names of the files that end in one of the lower-case `suffixes`, in any case."""
        return [name for name in self._files if name.lower().endswith(suffixes)]

    def by_stem(self, suffixes: tuple[str, ...]) -> dict[str, str]:
        """Map stems to file names, for files with one of `suffixes`. Of several with one stem, the first wins."""
        if suffixes not in self._stems:
            stems = self._stems[suffixes] = {}
            for name in self.files_ending(suffixes):
                stems.setdefault(stem(name), name)
        return self._stems[suffixes]

    def find(self, name: str) -> "File | None":
        """The file called `name`, or None.

        Failing an exact match, case and Unicode normalization are ignored, since labels are often made on Windows or
        macOS.
        """
        found = name if name in self._files else self._folded.get(caseless(name))
        return None if found is None else File(self, found)

    def child(self, name: str) -> Path | None:
        """The subfolder whose name in lower case is `name`, or None."""
        return next((self.path / found for found in self.folders if found.lower() == name), None)

    def size(self, name: str) -> int:
        """The size in bytes of the listed file `name`."""
        return self._files[name].stat().st_size

    @functools.cached_property
    def signature(self) -> str:
        """A hash of the listing and of each file's size and timestamps, which changes whenever a file does.

        A link stands for the file that it leads to.
        """
        lines = [f"{name}/{file_signature(entry.stat())}" for name, entry in self._files.items()]
        return hashlib.sha256("\0".join(lines + self.folders).encode(errors="surrogateescape")).hexdigest()

    @property
    def last_changed(self) -> float:
        """When any listed file last changed, as a Unix time."""
        return max((entry.stat().st_ctime for entry in self._files.values()), default=0.0)

    @functools.cached_property
    def _folded(self) -> dict[str, str]:
        return {caseless(name): name for name in self._files}


class File(NamedTuple):
    """A file in a listed folder."""

    folder: Folder
    name: str

    @property
    def path(self) -> Path:
        """The folder's path joined with the file's name."""
        return self.folder.path / self.name


class Disk:
    """Lists each folder only once, and remembers which ones were listed.

    With `record_signatures`, it takes a folder's signature on listing it, before any of its files can be read. A file
    that changes during the read then invalidates the cache.
    """

    def __init__(self, record_signatures: bool = False) -> None:
        self.listed: dict[Path, Folder] = {}
        self.signatures: dict[str, str] = {}
        self.watched: dict[str, os.stat_result] = {}
        self._record_signatures = record_signatures

    def folder(self, path: Path) -> Folder:
        """The listing of the folder at `path`."""
        if (folder := self.listed.get(path)) is None:
            folder = self.listed[path] = Folder(path)
            if self._record_signatures:
                self.signatures[str(path)] = folder.signature
        return folder

    def watch(self, file: Path) -> Path:
        """Note that `file` is about to be read, and return it. Call this for a file that no listing gave."""
        try:
            self.watched.setdefault(str(file), file.stat())
        except OSError as error:
            raise InputError(f"Cannot read {file}: {error.strerror}. Check the path.") from None
        return file

    def walk(self, top: Path) -> list[Folder]:
        """List `top` and every folder below it, shallowest first. Links are followed, unless they form a loop."""
        found: list[Folder] = []
        queue: deque[tuple[Path, tuple[Path, ...]]] = deque([(top, ())])
        while queue:
            path, ancestors = queue.popleft()
            real = path.resolve()
            if any(ancestor.is_relative_to(real) for ancestor in ancestors):
                continue
            found.append(self.folder(path))
            queue += [(path / name, (*ancestors, real)) for name in found[-1].folders]
            if len(found) + len(queue) > MAX_FOLDERS:
                raise InputError(f"{top} is over the limit of {MAX_FOLDERS:,} folders. Give the data set's own folder.")
        return found


def file_signature(stat: os.stat_result) -> str:
    """What changes in a file's `stat` whenever its content does.

    The ctime catches an edit that kept the size and modification time. The inode catches a link or a folder that was
    swapped for another, whose files were written at the same moment.
    """
    return f"{stat.st_size}/{stat.st_mtime_ns}/{stat.st_ctime_ns}/{stat.st_ino}"


def identical_files(top: Path, names: Iterable[str]) -> list[list[str]]:
    """Find the sets of two or more files with the same bytes among `names`, which are paths from `top`.

    Only files of equal size are read. One that cannot be read is a copy of none.
    """

    def alike(some: Iterable[str], key: Callable[[Path], object]) -> list[list[str]]:
        by_key = defaultdict(list)
        for name in some:
            try:
                by_key[key(top / name)].append(name)
            except OSError as error:
                raise_if_passing(error, top / name)
        return [group for group in by_key.values() if len(group) > 1]

    of_one_size = alike(sorted(set(names)), lambda path: path.stat().st_size)
    return [same for group in of_one_size for same in alike(group, lambda p: hashlib.sha256(p.read_bytes()).digest())]


def raise_if_passing(error: BaseException, path: Path) -> None:
    """Raise `InputError` if reading `path` gave an `error` of the machine, which says nothing about the file.

    Leaving the file out would change the data set, and the cache would keep it so.
    """
    if isinstance(error, OSError) and error.errno in PASSING_ERRORS:
        raise InputError(f"Cannot read {path}: {error.strerror}. Repeat the command when it can be read.") from None


def read_text(path: Path) -> str:
    """Read the UTF-8 file at `path`, with or without a byte order mark, or raise `InputError`."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    return text


def read_lines(path: Path) -> list[str]:
    """The stripped lines of the UTF-8 file at `path`. Blank lines are kept, so that line numbers stay right."""
    return [line.strip() for line in read_text(path).split("\n")]


def stem(name: str) -> str:
    """A file's `name` without its last suffix, or an empty string if it has none."""
    return name.rpartition(".")[0]


def caseless(name: str) -> str:
    """`name` without the differences of case and of Unicode normalization, which some file systems ignore."""
    return unicodedata.normalize("NFC", name).casefold()


def relative_name(top: Path, path: Path) -> str:
    """`path` as messages and labels show it: from the data set's folder `top`, if it lies inside that."""
    return (path.relative_to(top) if path.is_relative_to(top) else path).as_posix()


def locate_images(
    disk: Disk, written: Sequence[str], bases: Sequence[Path], origin: Path, ranked: bool = True
) -> list[File | None]:
    """Find the image file for each path in a label file, or None where there is none.

    Such paths often come from another machine, so only their end may be right. One rule is chosen for all of them: a
    base folder, and how many folders of a path's end to keep. That way, a missing image is never replaced by one of the
    same name in another split.

    Args:
        disk: Lists the folders.
        written: The paths as the label file has them.
        bases: The folders that the paths may start from.
        origin: The label file, for error messages.
        ranked: Whether `bases` are in order of preference. If not, two that fit equally well are an error.
    """
    paths = [_components(text) for text in written]
    sample = paths[:: max(1, len(paths) // SAMPLE_SIZE)]
    depth = min(MAX_KEPT_FOLDERS, max((len(components) - 1 for components in sample), default=0))
    hits = {}
    for kept, base in itertools.product((None, *range(depth, -1, -1)), bases):
        hits[base, kept] = len({file for components in sample if (file := _find(disk, components, base, kept))})
        if ranked and hits[base, kept] == len(sample):
            break
    if not any(hits.values()):
        return [None] * len(paths)
    base, kept = max(hits, key=hits.__getitem__)
    if not ranked and (ties := [other for other in bases if other != base and hits[other, kept] == hits[base, kept]]):
        raise InputError(f"{origin} fits the images of both {base} and {ties[0]}. Put it beside its own.")
    return [_find(disk, components, base, kept) for components in paths]


def _components(text: str) -> list[str]:
    """Split a written path at either kind of slash. An absolute path starts with the component `/`."""
    text = re.sub(r"^/data/local-files/\?d=", "", text.replace("\\", "/"))  # Label Studio's local storage
    components = [component for component in text.split("/") if component not in ("", ".")]
    return ["/", *components] if text.startswith("/") else components or [""]


def _find(disk: Disk, components: list[str], base: Path, kept: int | None) -> File | None:
    """Look below `base` for the path's file name and its last `kept` folders, or with None for the whole path."""
    *folders, name = components if kept is None else components[-kept - 1 :]
    while folders[:1] == [".."]:  # so that the image's name stays a path below the data set's folder
        base, folders = base.parent, folders[1:]
    folder = disk.folder(base.joinpath(*folders) if folders else base)
    # CVAT names a video's frames without a suffix.
    return folder.find(name) or folder.find(unquote(name)) or folder.find(folder.by_stem(SUFFIXES).get(name, name))
