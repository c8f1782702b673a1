"""Unpack a zip or tar archive that anyone may have made: plain files and folders only, within limits."""

import lzma
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PureWindowsPath
from typing import IO, NamedTuple

from humanize import naturalsize

from runner import InputError

SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
MAX_BYTES = 200 * 10**9  # of an archive, and of all that it holds
MAX_ENTRIES = 2_000_000
MAX_GROWTH = 100  # times the archive's size; images hardly shrink at all
ALWAYS_FINE = 10**8  # bytes, to which the smallest archive may grow
BY_HAND = "Unpack it yourself, and give the folder as data/root."
_DAMAGED = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, ValueError)


class _Entry(NamedTuple):
    name: str
    size: int
    kind: str  # file, folder or other


def unpack(archive: Path, into: Path, shown: str, advance: Callable[[int], None]) -> None:
    """`shown` is what errors call the archive; `advance` is told the bytes of each file that is written."""
    into.mkdir(parents=True)
    budget = _Budget(archive, into, shown)
    try:
        for entry, content in _zip(archive, budget) if _is_zip(archive, shown) else _tar(archive, budget):
            target = into.joinpath(*PureWindowsPath(entry.name).parts)
            target.parent.mkdir(parents=True, exist_ok=True)
            with content, target.open("wb") as file:
                shutil.copyfileobj(content, file)
            advance(entry.size)
    except (*_DAMAGED, RuntimeError) as error:  # the last: a password, or a compression that Python lacks
        raise InputError(f"Cannot unpack {shown}: {error}. Get it again, or unpack it yourself.") from None


class _Budget:
    """Refuses an entry from its header, before any of it is written."""

    def __init__(self, archive: Path, into: Path, shown: str) -> None:
        self.shown, self.entries, self.bytes = shown, 0, 0
        self.limit = min(MAX_BYTES, max(ALWAYS_FINE, MAX_GROWTH * archive.stat().st_size))
        self.free = shutil.disk_usage(into).free

    def admit(self, entry: _Entry) -> None:
        path = PureWindowsPath(entry.name)  # knows both kinds of slash, and drives
        self.entries, self.bytes = self.entries + 1, self.bytes + entry.size
        if path.anchor or ".." in path.parts:
            raise InputError(f"{self.shown} holds {entry.name!r}, which leads out of its folder. Do not trust it.")
        if entry.kind == "other":
            raise InputError(f"{self.shown} holds {entry.name!r}, which is a link or a device. {BY_HAND}")
        if self.entries > MAX_ENTRIES:
            raise InputError(f"{self.shown} is over the limit of {MAX_ENTRIES:,} files. {BY_HAND}")
        if self.bytes > self.limit:
            rule = f"{MAX_GROWTH} times its size, and {naturalsize(MAX_BYTES)} at most"
            raise InputError(f"{self.shown} unpacks to over the limit of {naturalsize(self.limit)} ({rule}). {BY_HAND}")
        if self.bytes > self.free:
            raise InputError(f"{self.shown} needs over the {naturalsize(self.free)} that are free. Set RUNNER_CACHE.")


def _is_zip(archive: Path, shown: str) -> bool:
    if tarfile.is_tarfile(archive):  # asked first, as a tar that ends with a zip file passes for a zip
        return False
    if zipfile.is_zipfile(archive):
        return True
    raise InputError(f"{shown} is not a whole zip or tar archive. Give the archive itself, not a page about it.")


def _zip(archive: Path, budget: _Budget) -> Iterator[tuple[_Entry, IO[bytes]]]:
    with zipfile.ZipFile(archive) as opened:
        files = []
        for info in opened.infolist():
            is_link, is_folder = stat.S_ISLNK(info.external_attr >> 16), info.filename.endswith(("/", "\\"))
            entry = _Entry(info.filename, info.file_size, "other" if is_link else "folder" if is_folder else "file")
            budget.admit(entry)
            files += [(entry, info)] if entry.kind == "file" else []
        for entry, info in files:
            yield entry, opened.open(info)


def _tar(archive: Path, budget: _Budget) -> Iterator[tuple[_Entry, IO[bytes]]]:
    with tarfile.open(archive) as opened:
        for info in opened:
            entry = _Entry(info.name, info.size, "file" if info.isfile() else "folder" if info.isdir() else "other")
            budget.admit(entry)
            if entry.kind == "file" and (content := opened.extractfile(info)):
                yield entry, content
