"""labels.json: edits to a run's name, tags and note.

They are kept beside the record, which belongs to whoever trains the run, so a running run can be tagged too. Each edit
remembers the setting that it replaced: the same command does not undo it, and a launch with a new value does.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from runner.system import atomic


def read_edits(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}


def with_edits(path: Path, configured: Mapping[str, Any]) -> dict[str, Any]:
    """The `run` section with the edits."""
    found = read_edits(path)
    texts = {key: new for key, (old, new) in found.get("texts", {}).items() if configured.get(key) == old}
    kept = [tag for tag in configured["tags"] if tag not in found.get("removed", ())]
    return {**configured, **texts, "tags": list(dict.fromkeys([*kept, *found.get("added", ())]))}


def save_edit(
    path: Path,
    configured: Mapping[str, Any],
    texts: Mapping[str, str | None],
    add: Sequence[str] = (),
    remove: Sequence[str] = (),
) -> None:
    """A `key=value` tag replaces the key's other value, and removing `key` removes it whatever its value."""
    from filelock import FileLock

    with FileLock(path.with_name(".labels.lock")):
        tags = [tag for tag in with_edits(path, configured)["tags"] if tag not in remove and _key(tag) not in remove]
        for new in add:
            tags = [*(tag for tag in tags if _key(tag) != _key(new)), new]
        replaced = {key: [configured.get(key), text] for key, text in texts.items()}
        atomic.write_json(
            path,
            {
                "texts": read_edits(path).get("texts", {}) | replaced,
                "added": [tag for tag in tags if tag not in configured["tags"]],
                "removed": [tag for tag in configured["tags"] if tag not in tags],
            },
        )


def _key(tag: str) -> str:
    return tag.partition("=")[0]
