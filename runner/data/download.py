"""Download an archive if it is a URL, and unpack it into the user's cache, once.

Its contents go to `sets/<the archive's SHA-256>` by a single rename, so a folder that exists there is complete. For
each link or local file, a pointer in `fetched/` lists the SHA-256 of every archive that it has given, the latest last.
"""

import contextlib
import gzip
import hashlib
import logging
import os
import shutil
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from urllib.parse import urlsplit

import filelock
from humanize import naturalsize
from rich import progress
from rich.console import Console

from runner import InputError
from runner.config import secrets
from runner.data import archives, transfer
from runner.data.formats.cache import MIN_AGE
from runner.data.formats.files import file_signature
from runner.resources import cache_folder
from runner.system.atomic import write_text

log = logging.getLogger(__name__)

STALL_SECONDS = 600  # for which another process may hold a download's lock without getting on
POLL_SECONDS = 1.0
CHUNK_BYTES = 1 << 20


def unpack_to_cache(archive: str | Path, sha256: str | None) -> Path:
    """Return the cached folder of `archive`, a URL (str) or a local file (Path), unpacking it if need be.

    With `sha256`, the archive must have that hash. A lock makes concurrent processes share one download. The sealed
    link of a stored config finds what the whole link fetched, and is never fetched itself.
    """
    entry = _Entry(archive, sha256)
    if isinstance(archive, str) and not archive.lower().startswith(("http://", "https://")):
        raise InputError(f"data/root {entry.name}: only http and https are fetched. Download it, and give its path.")
    try:
        if folder := entry.cached():
            return folder
        if secrets.is_masked(archive):
            raise InputError(
                f"data/root {entry.name} is not in the cache, {entry.cache}, and a link's secret is never stored. "
                "Give the whole link again: -m 'data/root=...'"
            )
        entry.pointer.parent.mkdir(parents=True, exist_ok=True)
        with entry.locked():
            return entry.cached() or entry.install()
    except OSError as error:
        raise InputError(
            f"Cannot keep {entry.name} in {entry.cache}: {error}. Set RUNNER_CACHE to another folder."
        ) from None


class _Entry:
    """The cache's files for one link or local archive."""

    def __init__(self, archive: str | Path, sha256: str | None) -> None:
        self.archive, self.sha256 = archive, sha256
        self.name: str = secrets.masked(str(archive))
        self.cache = cache_folder()
        self.sets = self.cache / "sets"
        self._began, self._origin = time.time(), self._current_origin()
        self.pointer = self._pointer(self._origin)
        self.work, self.lock_file = self.pointer.with_suffix(".partial"), self.pointer.with_suffix(".lock")
        self._next_heartbeat = 0.0

    def cached(self) -> Path | None:
        """The unpacked folder, if the cache has it from this very link or file."""
        known = _digests(self.pointer)
        if not known and isinstance(self.archive, str) and (known := _digests(self._pointer(self.archive))):
            # An earlier release named the pointer after the link alone, with any password or token masked.
            if self.sha256 and (self.sets / self.sha256).is_dir():  # that release listed only the latest
                known.insert(0, self.sha256)
            if _has_garbled_names(self.sets / (self.sha256 or known[-1])) and not secrets.is_masked(self.archive):
                return None
            with contextlib.suppress(OSError):  # the cache may be read-only
                write_text(self.pointer, "\n".join(known))
        if isinstance(self.archive, Path) and known:
            self._check_sha256(known[-1])
        if self.sha256 and self.sha256 not in known and not secrets.is_masked(self.archive):
            return None  # the hash may be left over from another link
        digest = self.sha256 or (known[-1] if known else None)
        return self.sets / digest if digest and (self.sets / digest).is_dir() else None

    def install(self) -> Path:
        """Download, check and unpack the archive, and return its folder. The caller holds the lock."""
        shutil.rmtree(self.work, ignore_errors=True)  # what a killed process left
        self.work.mkdir()
        try:
            folder = self._unpack(self.archive if isinstance(self.archive, Path) else self._download(self.archive))
        except transfer.FetchError as error:
            if not (self.sha256 and (self.sets / self.sha256).is_dir()):
                if _digests(self._pointer(secrets.hashable(self.archive))):
                    error.add_note("For a run of an earlier release, `runner resume RUN` uses what that one fetched.")
                raise
            log.warning("%s For now, the cached archive that has its data/sha256 is used.", error)
            return self.sets / self.sha256
        finally:
            shutil.rmtree(self.work, ignore_errors=True)
        if isinstance(self.archive, str) or self.archive.stat().st_ctime < self._began - MIN_AGE:
            write_text(self.pointer, "\n".join([*_digests(self.pointer), folder.name]))
        return folder

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the entry's lock during the block. Another holder is waited for as long as it gets on."""
        lock, beat, since = filelock.FileLock(self.lock_file), 0, None
        while not _acquire(lock, 0 if since is None else POLL_SECONDS):
            if since is None:
                log.info("Waiting for another process that is fetching %s", self.name)
            before = beat
            with contextlib.suppress(OSError):
                beat = self.work.stat().st_mtime_ns
            if since is None or beat != before:
                since = time.monotonic()
            elif time.monotonic() - since > STALL_SECONDS:
                raise InputError(
                    f"The process that is fetching {self.name} has done nothing for {STALL_SECONDS:.0f} s. "
                    f"End it, and try again. It holds {self.lock_file}."
                )
        try:
            yield
        finally:
            lock.release()

    def _current_origin(self) -> str:
        if isinstance(self.archive, Path):
            return f"file {self.archive.resolve()} {file_signature(self.archive.stat())}"
        return f"link {secrets.sealed(self.archive)}"

    def _pointer(self, origin: str) -> Path:
        return self.cache / "fetched" / hashlib.sha256(os.fsencode(origin)).hexdigest()[:32]

    def _download(self, url: str) -> Path:
        log.info("Fetching %s", self.name)
        body = self.work / "archive"
        with transfer.opened(url) as response:
            length = response.headers.get("Content-Length", "")
            total = int(length) if length.isdecimal() else None
            self._check_size(total or 0)
            with self._progress("Fetching", total) as advance:
                transfer.save(url, response, body, advance)
        return self._without_encoding(body, urlsplit(response.url).path) if transfer.is_gzipped(response) else body

    def _without_encoding(self, body: Path, path: str) -> Path:
        """The file behind a `body` that came with `Content-Encoding: gzip` from the URL with this `path`.

        The server has either compressed its file, or described a .tar.gz as it is. The hash tells, or else the name.
        """
        if self.sha256 and self._digest(body) == self.sha256:
            return body
        decoded = self.work / "decoded"
        try:
            with gzip.open(body) as source, decoded.open("wb") as file, self._progress("Decoding", None) as advance:
                while chunk := source.read(CHUNK_BYTES):
                    advance(file.write(chunk))
        except (gzip.BadGzipFile, EOFError, zlib.error):  # unpacking it will say what is wrong, if anything is
            return body
        if self.sha256 and self._digest(decoded) == self.sha256:
            return decoded
        return body if archives.is_plain_tar(decoded) and not path.lower().endswith(".tar") else decoded

    def _unpack(self, archive: Path) -> Path:
        self._check_size(archive.stat().st_size)
        self._check_sha256(digest := self._digest(archive))
        folder, unpacked = self.sets / digest, self.work / "set"
        if not folder.is_dir() or _has_garbled_names(folder):
            with self._progress("Unpacking", None) as advance:
                archives.unpack(archive, unpacked, self.name, advance)
            if self._current_origin() != self._origin:
                raise InputError(f"{self.name} changed while it was being read. Try again when it is complete.")
            self.sets.mkdir(exist_ok=True)
            if _has_garbled_names(folder) and not _has_garbled_names(unpacked):
                folder.rename(self.work / "garbled")
            try:
                unpacked.rename(folder)
            except OSError:
                if not folder.is_dir():  # else the same archive has just come from another address
                    raise
        log.info("%s is unpacked in %s; its data/sha256 is %s", self.name, folder, digest)
        return folder

    def _digest(self, path: Path) -> str:
        digest = hashlib.sha256()
        with path.open("rb") as file, self._progress("Checking", path.stat().st_size) as advance:
            while chunk := file.read(CHUNK_BYTES):
                digest.update(chunk)
                advance(len(chunk))
        return digest.hexdigest()

    def _check_size(self, size: int) -> None:
        if size > archives.MAX_BYTES:
            raise InputError(
                f"{self.name} is over the limit of {naturalsize(archives.MAX_BYTES)}. {archives.UNPACK_YOURSELF}"
            )

    def _check_sha256(self, digest: str) -> None:
        if self.sha256 not in (None, digest):
            raise InputError(
                f"{self.name} has the SHA-256 {digest}, not {self.sha256}. Check the archive and data/sha256."
            )

    @contextlib.contextmanager
    def _progress(self, title: str, total: int | None) -> Iterator[Callable[[int], None]]:
        """Yield a function that counts bytes: for a progress bar, for the size limit and for waiting processes."""
        console = Console(stderr=True)
        columns = (progress.DownloadColumn(), progress.TransferSpeedColumn(), progress.TimeRemainingColumn())
        bar = progress.Progress(
            title, progress.BarColumn(), *columns, console=console, transient=True, disable=not console.is_terminal
        )
        task, done = bar.add_task(title, total=total), 0

        def advance(size: int) -> None:
            nonlocal done
            self._check_size(done := done + size)
            bar.advance(task, size)
            if time.monotonic() >= self._next_heartbeat:
                self._next_heartbeat = time.monotonic() + POLL_SECONDS
                self.work.touch()

        with bar:
            yield advance


def _digests(pointer: Path) -> list[str]:
    return pointer.read_text().split() if pointer.is_file() else []


def _acquire(lock: filelock.BaseFileLock, seconds: float) -> bool:
    try:
        lock.acquire(timeout=seconds)
    except filelock.Timeout:
        return False
    return True


def _has_garbled_names(folder: Path) -> bool:
    """Whether an earlier release unpacked `folder` from a zip, and read its UTF-8 names as CP437."""
    return any(archives.mended_name(name) != name for _, folders, files in os.walk(folder) for name in folders + files)
