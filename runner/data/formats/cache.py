"""The user's cache folder, and in it the labels of large parts as plain arrays."""

import contextlib
import functools
import hashlib
import json
import logging
import time
import zipfile
from pathlib import Path

import numpy as np

from runner.data.formats.files import Disk
from runner.data.formats.splits import Subset
from runner.data.labels import PER_BOX, PER_IMAGE, Labels
from runner.resources import cache_folder
from runner.system.atomic import replacing

log = logging.getLogger(__name__)

MIN_IMAGES = 1000  # images; fewer are read in a moment
MIN_AGE = 2.0  # seconds; a file this fresh could change again within its file system's tick, unseen
ARRAYS = ("starts", *PER_IMAGE, *PER_BOX)


def read_subset(subset: Subset) -> Labels:
    """From the cache, if every folder that the first read looked into is as it was then."""
    path = cache_folder() / "labels" / f"{hashlib.sha256(repr(subset).encode()).hexdigest()[:32]}.npz"
    began, disk = time.time(), Disk(record_signatures=True)
    if (labels := _load(path, disk)) is not None:
        return labels
    disk = Disk(record_signatures=True)
    labels = subset.read(disk)
    if len(labels) >= MIN_IMAGES and all(folder.last_changed < began - MIN_AGE for folder in disk.listed.values()):
        try:
            _save(path, labels, disk)
        except OSError as error:
            log.warning("Cannot cache the labels (%s). Set RUNNER_CACHE to a folder that can be written.", error)
    return labels


def _load(path: Path, disk: Disk) -> Labels | None:
    damaged = (OSError, ValueError, KeyError, TypeError, EOFError, NotImplementedError, zipfile.BadZipFile)
    with contextlib.suppress(*damaged), path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
        metadata = json.loads(stored["metadata"].tobytes())
        if metadata["code"] == _code_hash() and all(
            disk.folder(Path(folder)).signature == signature for folder, signature in metadata["folders"].items()
        ):
            return Labels(
                classes=tuple(metadata["classes"]),
                category_ids=metadata["category_ids"],
                problems=tuple(metadata["problems"]),
                **{name: stored[name] for name in ARRAYS},
            )
    return None


def _save(path: Path, labels: Labels, disk: Disk) -> None:
    metadata = {
        "code": _code_hash(),
        "folders": disk.signatures,
        "classes": labels.classes,
        "category_ids": dict(labels.category_ids),
        "problems": labels.problems,
    }
    arrays = {name: getattr(labels, name) for name in ARRAYS}
    with replacing(path) as file:
        np.savez(file, metadata=np.frombuffer(json.dumps(metadata).encode(), np.uint8), **arrays)


@functools.cache
def _code_hash() -> str:
    """A hash of the code that reads labels, so that no release is served what another one read."""
    folder = Path(__file__).parent
    files = [*sorted(folder.glob("*.py")), folder.with_name("images.py"), folder.with_name("labels.py")]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
