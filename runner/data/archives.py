"""Unpack a zip or tar archive that is not trusted: only plain files and folders, and within size limits."""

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
MAX_BYTES = 200 * 10**9  # for the archive itself, and for its unpacked contents
MAX_ENTRIES = 2_000_000
MAX_GROWTH = 100  # unpacked size over archive size; images hardly compress, so more suggests a zip bomb
MIN_LIMIT = 10**8  # bytes that any archive may unpack to, however small it is
UNPACK_YOURSELF = "Unpack it yourself, and give the folder as data/root."
_UTF8_FLAG = 0x800
_MAX_PADDING = 1 << 24  # bytes after a tar's last entry
_DAMAGED = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, ValueError)


class _Entry(NamedTuple):
    name: str
    size: int
    kind: str  # file, folder or other


def unpack(archive: Path, destination: Path, display_name: str, on_progress: Callable[[int], None]) -> None:
    """Unpack an archive, or raise `InputError` if it is damaged, unsafe or too large.

    Args:
        archive: A zip or tar file, which is recognised by its content.
        destination: The folder to create. After an error it may hold some files, which the caller removes.
        display_name: What error messages call the archive, such as its URL.
        on_progress: Called after each file with its size in bytes.
    """
    destination.mkdir(parents=True)
    limits = _Limits(archive, destination, display_name)
    try:
        for entry, content in _zip(archive, limits) if _is_zip(archive, display_name) else _tar(archive, limits):
            target = destination.joinpath(*PureWindowsPath(entry.name).parts)
            target.parent.mkdir(parents=True, exist_ok=True)
            with content, target.open("wb") as file:
                shutil.copyfileobj(content, file)
            on_progress(entry.size)
    except (*_DAMAGED, RuntimeError) as error:  # RuntimeError: a password, or an unsupported compression
        raise InputError(f"Cannot unpack {display_name}: {error}. Get it again, or unpack it yourself.") from None


class _Limits:
    """Counts an archive's entries and bytes, and refuses an entry by its header, before any of it is written."""

    def __init__(self, archive: Path, destination: Path, display_name: str) -> None:
        self.name, self.entries, self.bytes = display_name, 0, 0
        self.limit = min(MAX_BYTES, max(MIN_LIMIT, MAX_GROWTH * archive.stat().st_size))
        self.free = shutil.disk_usage(destination).free

    def check(self, entry: _Entry) -> None:
        path = PureWindowsPath(entry.name)  # knows both kinds of slash, and drives
        self.entries, self.bytes = self.entries + 1, self.bytes + entry.size
        if path.anchor or ".." in path.parts:
            raise InputError(f"{self.name} holds {entry.name!r}, which leads out of its folder. Do not trust it.")
        if entry.kind == "other":
            raise InputError(f"{self.name} holds {entry.name!r}, which is a link or a device. {UNPACK_YOURSELF}")
        if self.entries > MAX_ENTRIES:
            raise InputError(f"{self.name} is over the limit of {MAX_ENTRIES:,} files. {UNPACK_YOURSELF}")
        if self.bytes > self.limit:
            rule = f"{MAX_GROWTH} times its size, and {naturalsize(MAX_BYTES)} at most"
            raise InputError(
                f"{self.name} unpacks to over the limit of {naturalsize(self.limit)} ({rule}). {UNPACK_YOURSELF}"
            )
        if self.bytes > self.free:
            raise InputError(f"{self.name} needs over the {naturalsize(self.free)} that are free. Set RUNNER_CACHE.")


def is_plain_tar(path: Path) -> bool:
    """Whether the file at `path` is a tar archive that is not compressed."""
    try:
        with tarfile.open(path, "r:"):
            return True
    except tarfile.TarError:
        return False


def _is_zip(archive: Path, display_name: str) -> bool:
    if tarfile.is_tarfile(archive):  # asked first, as a tar that ends with a zip file passes for a zip
        return False
    if zipfile.is_zipfile(archive):
        return True
    raise InputError(f"{display_name} is not a whole zip or tar archive. Give the archive itself, not a page about it.")


def _zip(archive: Path, limits: _Limits) -> Iterator[tuple[_Entry, IO[bytes]]]:
    with zipfile.ZipFile(archive) as opened:
        files = []
        for info in opened.infolist():
            is_link, is_folder = stat.S_ISLNK(info.external_attr >> 16), info.filename.endswith(("/", "\\"))
            entry = _Entry(_zip_name(info), info.file_size, "other" if is_link else "folder" if is_folder else "file")
            limits.check(entry)
            files += [(entry, info)] if entry.kind == "file" else []
        for entry, info in files:
            yield entry, opened.open(info)


def _zip_name(info: zipfile.ZipInfo) -> str:
    """An entry's name. macOS and Linux tools write UTF-8 without saying so, and zipfile then reads it as CP437."""
    return info.filename if info.flag_bits & _UTF8_FLAG else mended_name(info.filename)


def mended_name(name: str) -> str:
    """`name` as UTF-8, if it is UTF-8 that was read as CP437. A real CP437 name is hardly ever valid UTF-8."""
    try:
        return name.encode("cp437").decode()
    except UnicodeError:
        return name


def _tar(archive: Path, limits: _Limits) -> Iterator[tuple[_Entry, IO[bytes]]]:
    with tarfile.open(archive) as opened:
        for info in opened:
            entry = _Entry(info.name, info.size, "file" if info.isfile() else "folder" if info.isdir() else "other")
            limits.check(entry)
            if entry.kind == "file" and (content := opened.extractfile(info)):
                yield entry, content
        # tarfile takes a damaged or missing header for the end, and stops before a compressed archive's checksum.
        stream = opened.fileobj
        assert stream
        stream.seek(opened.offset)
        end = stream.read(tarfile.BLOCKSIZE)
        if any(end) or (not end and opened.offset == archive.stat().st_size):
            raise tarfile.ReadError("it is cut short or damaged")
        stream.read(_MAX_PADDING)
