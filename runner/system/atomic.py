"""Write files atomically: a kill at any moment leaves either the old file or the new one, complete."""

import errno
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

if TYPE_CHECKING:
    from PIL.Image import Image

PARTIAL = ".partial"
"""The suffix of a temporary file that is still being written."""
JPEG_SUFFIXES = ".jpg", ".jpeg"
IMAGE_SUFFIXES = (".png", *JPEG_SUFFIXES)
"""Those that `write_image` writes in their own format."""
_MOST_NAME_BYTES = 200  # of the 255 that a file name may have, so that the temporary name fits too


class WriteError(OSError):
    """A file could not be written, as on a full disk."""


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Yield a binary file that replaces `path` when the block ends without an error.

    Missing folders are created. The data is flushed to the disk before the rename, so it also survives a power cut.
    Raises WriteError if the file cannot be written.
    """
    name = os.fsdecode(os.fsencode(path.name)[:_MOST_NAME_BYTES])
    partial = path.with_name(f".{name}.{os.getpid()}{PARTIAL}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            flush_to_disk(file.fileno())
        partial.replace(path)
        _flush_folder(path.parent)
    except WriteError:  # of another file, which the block writes
        raise
    except OSError as error:
        raise WriteError(error.errno, error.strerror, str(path)) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def flush_to_disk(descriptor: int) -> None:
    """`fsync` the open file `descriptor`. Some file systems, such as FUSE and SMB mounts, cannot, which is no error."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise


def _flush_folder(path: Path) -> None:
    """So that a rename in it survives a power cut."""
    with suppress(PermissionError):  # a folder may be writable but not readable
        folder = os.open(path, os.O_RDONLY)
        try:
            flush_to_disk(folder)
        finally:
            os.close(folder)


def write_text(path: Path, text: str) -> None:
    """Replace the file at `path` with `text`, in UTF-8. Characters that cannot be encoded are escaped."""
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def write_json(path: Path, value: Any) -> None:
    """Replace the file at `path` with `value`, as indented JSON."""
    write_text(path, json.dumps(value, indent=1) + "\n")


def write_image(path: Path, image: "Image", **options: Any) -> None:
    """Replace the file at `path` with `image`: a JPEG if its suffix says so, or else a PNG. `options` are Pillow's."""
    with replacing(path) as file:
        image.save(file, "JPEG" if path.suffix.lower() in JPEG_SUFFIXES else "PNG", **{"quality": 90} | options)
