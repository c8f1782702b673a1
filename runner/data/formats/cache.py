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
from runner.data.formats.splits import Part
from runner.data.labels import PER_BOX, PER_IMAGE, Labels
from runner.resources import cache_folder
from runner.system.atomic import replacing

log = logging.getLogger(__name__)

WORTH_KEEPING = 1000  # images; fewer are read in a moment
SETTLED = 2.0  # seconds; a file this fresh could change again within its file system's tick, unseen
ARRAYS = ("starts", *PER_IMAGE, *PER_BOX)


def read_part(part: Part) -> Labels:
    """From the cache, if every folder that the first read looked into is as it was then."""
    path = cache_folder() / "labels" / f"{hashlib.sha256(repr(part).encode()).hexdigest()[:32]}.npz"
    began, disk = time.time(), Disk(watching=True)
    if (labels := _load(path, disk)) is not None:
        return labels
    disk = Disk(watching=True)
    labels = part.read(disk)
    if len(labels) >= WORTH_KEEPING and all(folder.changed < began - SETTLED for folder in disk.listed.values()):
        try:
            _save(path, labels, disk)
        except OSError as error:
            log.warning("Cannot cache the labels (%s). Set RUNNER_CACHE to a folder that can be written.", error)
    return labels


def _load(path: Path, disk: Disk) -> Labels | None:
    damaged = (OSError, ValueError, KeyError, TypeError, EOFError, NotImplementedError, zipfile.BadZipFile)
    with contextlib.suppress(*damaged), path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
        facts = json.loads(stored["facts"].tobytes())
        if facts["readers"] == _readers() and all(
            disk.folder(Path(folder)).signature == signature for folder, signature in facts["folders"].items()
        ):
            return Labels(
                classes=tuple(facts["classes"]),
                category_ids=facts["category_ids"],
                problems=tuple(facts["problems"]),
                **{name: stored[name] for name in ARRAYS},
            )
    return None


def _save(path: Path, labels: Labels, disk: Disk) -> None:
    facts = {
        "readers": _readers(),
        "folders": disk.signatures,
        "classes": labels.classes,
        "category_ids": dict(labels.category_ids),
        "problems": labels.problems,
    }
    arrays = {name: getattr(labels, name) for name in ARRAYS}
    with replacing(path) as file:
        np.savez(file, facts=np.frombuffer(json.dumps(facts).encode(), np.uint8), **arrays)


@functools.cache
def _readers() -> str:
    """A hash of the code that reads labels, so that no release is served what another one read."""
    folder = Path(__file__).parent
    files = [*sorted(folder.glob("*.py")), folder.with_name("images.py"), folder.with_name("labels.py")]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
