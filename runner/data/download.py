"""Download an archive if it is a URL, and unpack it into the user's cache, once.

Its contents go to `sets/<the archive's SHA-256>` by a single rename, so a folder that exists there is complete.
"""

import contextlib
import hashlib
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock
import requests
from humanize import naturalsize
from rich import progress
from rich.console import Console

from runner import InputError
from runner.config.secrets import redact
from runner.data import archives
from runner.resources import cache_folder
from runner.system.atomic import write_text

log = logging.getLogger(__name__)

TIMEOUT = (15, 60)  # seconds to connect, and seconds to wait for the next bytes
CHUNK_BYTES = 1 << 16


def unpack_to_cache(archive: str | Path, sha256: str | None) -> Path:
    """Return the cached folder of `archive`, a URL (str) or a local file (Path), unpacking it if need be.

    With `sha256`, the archive must have that hash. A lock makes concurrent processes share one download.
    """
    display_name: str = redact(str(archive))  # a run's stored config has the masked URL, and must find the same folder
    if isinstance(archive, Path):
        stat = archive.stat()
        origin = f"{archive.resolve()} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
    elif archive.lower().startswith(("http://", "https://")):
        origin = display_name
    else:
        raise InputError(f"data/root {display_name}: only http and https are fetched. Download it, and give its path.")
    key = hashlib.sha256(os.fsencode(origin)).hexdigest()[:32]
    cache = cache_folder()
    pointer, work = cache / "fetched" / key, cache / "fetched" / f"{key}.partial"

    def cached() -> Path | None:
        known = pointer.read_text().strip() if pointer.is_file() else None
        if isinstance(archive, Path) and known:
            _check_sha256(display_name, known, sha256)
        digest = known if isinstance(archive, Path) else sha256 or known
        return cache / "sets" / digest if digest and (cache / "sets" / digest).is_dir() else None

    try:
        if folder := cached():
            return folder
        pointer.parent.mkdir(parents=True, exist_ok=True)
        with _locked(pointer.with_suffix(".lock"), display_name):
            if folder := cached():
                return folder
            shutil.rmtree(work, ignore_errors=True)  # what a killed process left
            work.mkdir()
            try:
                folder = _install(archive, display_name, sha256, work, cache / "sets")
            finally:
                shutil.rmtree(work, ignore_errors=True)
            write_text(pointer, folder.name)
            return folder
    except OSError as error:
        raise InputError(
            f"Cannot keep {display_name} in {cache}: {error}. Set RUNNER_CACHE to another folder."
        ) from None


def _install(archive: str | Path, display_name: str, sha256: str | None, work: Path, sets: Path) -> Path:
    """Download, check and unpack an archive inside `work`, then move it into `sets`. Returns its folder there."""
    if isinstance(archive, str):
        _download(archive, display_name, work / "archive")
        archive = work / "archive"
    _check_size(display_name, archive.stat().st_size)
    with archive.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    _check_sha256(display_name, digest, sha256)
    folder = sets / digest
    if not folder.is_dir():
        with _progress_bar("Unpacking", None) as advance:
            archives.unpack(archive, work / "set", display_name, advance)
        sets.mkdir(exist_ok=True)
        try:
            (work / "set").rename(folder)
        except OSError:
            if not folder.is_dir():  # else the same archive has just come from another address
                raise
    log.info("%s is unpacked in %s; its data/sha256 is %s", display_name, folder, digest)
    return folder


def _download(url: str, display_name: str, target: Path) -> None:
    log.info("Fetching %s", display_name)
    try:
        with requests.get(url, stream=True, timeout=TIMEOUT, headers={"Accept-Encoding": "identity"}) as response:
            if not response.ok:
                raise InputError(
                    f"Cannot fetch {display_name}: {response.status_code} {response.reason}. Check the address."
                )
            length = response.headers.get("Content-Length", "")
            total = int(length) if length.isdecimal() else None
            _check_size(display_name, total or 0)
            with target.open("wb") as file, _progress_bar("Fetching", total) as advance:
                for chunk in response.iter_content(CHUNK_BYTES):
                    advance(file.write(chunk))
                    _check_size(display_name, file.tell())
    except requests.RequestException as error:
        causes = {
            requests.exceptions.SSLError: "its certificate is not trusted",
            requests.exceptions.ChunkedEncodingError: "the download was cut short",
            requests.Timeout: "the server does not answer",
            requests.ConnectionError: "the connection failed",
        }
        cause = next((text for kind, text in causes.items() if isinstance(error, kind)), redact(str(error)))
        raise InputError(
            f"Cannot fetch {display_name}: {cause}. Try again, or download it and give its path."
        ) from None


def _check_size(display_name: str, size: int) -> None:
    if size > archives.MAX_BYTES:
        raise InputError(
            f"{display_name} is over the limit of {naturalsize(archives.MAX_BYTES)}. {archives.UNPACK_YOURSELF}"
        )


def _check_sha256(display_name: str, digest: str, expected: str | None) -> None:
    if expected not in (None, digest):
        raise InputError(f"{display_name} has the SHA-256 {digest}, not {expected}. Check the archive and data/sha256.")


@contextlib.contextmanager
def _locked(path: Path, display_name: str) -> Iterator[None]:
    lock = filelock.FileLock(path)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        log.info("Waiting for another process that is fetching %s", display_name)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def _progress_bar(title: str, total: int | None) -> Iterator[Callable[[int], None]]:
    console = Console(stderr=True)
    columns = (progress.DownloadColumn(), progress.TransferSpeedColumn(), progress.TimeRemainingColumn())
    bar = progress.Progress(
        title, progress.BarColumn(), *columns, console=console, transient=True, disable=not console.is_terminal
    )
    with bar:
        task = bar.add_task(title, total=total)
        yield lambda size: bar.advance(task, size)
