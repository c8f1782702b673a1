"""Parse label files of XML and JSON, and the numbers in them. Whatever is wrong becomes an `InputError`."""

import json
import math
import mmap
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lxml import etree

from runner import InputError
from runner.data.formats.files import raise_if_passing

Element = etree._Element
MAX_BYTES = 4 * 10**9
_BAD_BYTES = etree.ErrorTypes.ERR_INVALID_ENCODING


def read_xml(path: Path) -> Element:
    """Parse the file at `path` in the encoding that it declares, and return its root. No entity is expanded."""
    parser = etree.XMLParser(resolve_entities=False, no_network=True, remove_comments=True, remove_pis=True)
    try:
        root = etree.fromstring(_content(path), parser)
    except etree.XMLSyntaxError as error:
        if error.code == _BAD_BYTES:
            raise InputError(f"{path} is not UTF-8, and declares no encoding that fits. Save it as UTF-8.") from None
        raise InputError(f"Cannot read {path} as XML: {error.msg}. Repair it, or export it again as UTF-8.") from None
    doctype = root.getroottree().docinfo.internalDTD
    if doctype and (doctype.entities() or next(root.iter(etree.Entity), None) is not None):
        raise InputError(f"{path} declares XML entities, which are not expanded. Write their text out.")
    return root


def read_json(path: Path, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    """Parse the file at `path`. `object_hook` is that of `json.loads`."""
    try:
        return json.loads(_content(path), object_hook=object_hook)
    except (ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {path} as JSON: {error}. Repair it, or export it again as UTF-8.") from None


def contains(path: Path, *patterns: bytes) -> bool:
    """Whether the file at `path` matches each of the regular expressions `patterns`. It is not read into memory."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return all(re.search(pattern, content) for pattern in patterns)
    except (OSError, ValueError) as error:  # ValueError: an empty file
        raise_if_passing(error, path)
        return False


def beginning(path: Path) -> str:
    """The ASCII at the start of the file at `path`, whatever its encoding. It serves only to tell formats apart."""
    try:
        with path.open("rb") as file:
            return file.read(16_384).replace(b"\0", b"").decode("ascii", "ignore")
    except OSError as error:
        raise_if_passing(error, path)
        return ""


def as_number(value: Any) -> float | None:
    """`value`, a number or its text, as a finite float; or None if it is no such thing."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def as_size(width: Any, height: Any) -> tuple[float, float] | None:
    """The image size that a file states as `width` and `height`, or None if either is 0 or no number."""
    width, height = as_number(width), as_number(height)
    return (width, height) if width and height else None


def numbers(values: Any, *keys: str) -> list[float]:
    """The finite numbers that the mapping `values` has under `keys`. Raises `ValueError` if it lacks one."""
    found = []
    for key in keys:
        if (number := as_number(written := values.get(key))) is None:
            raise ValueError(f"no {key}" if written in (None, "") else f"the {key} {written!r:.40}, which is no number")
        found.append(number)
    return found


def as_points(written: Any) -> list[tuple[float, float]]:
    """`written`, a list of pairs, as points. Raises `ValueError` unless it has some, and all are finite."""
    try:
        points = [(float(x), float(y)) for x, y in written]
    except (TypeError, ValueError, OverflowError):
        points = []
    if not points or not all(math.isfinite(x + y) for x, y in points):
        raise ValueError(f"the points {written!r:.60}, which are no pairs of numbers")
    return points


def _content(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_BYTES // 10**9} GB. Split it, and join the parts.")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
