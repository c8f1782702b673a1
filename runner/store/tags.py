"""Edits to a run's name, tags and note, which `runner tag` stores in labels.json.

They are kept apart from run.json, which only the training process may write, so a running run can be tagged too. Each
edit remembers the configured value that it replaced. Repeating the same training command therefore keeps the edit,
while a launch with a new value overrides it.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from runner.errors import LockedError
from runner.system import atomic

LOCK_SECONDS = 30


def read_edits(path: Path) -> dict[str, Any]:
    """The contents of the labels.json at `path`, or an empty dict if it is missing or damaged."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}


def with_edits(path: Path, configured: Mapping[str, Any]) -> dict[str, Any]:
    """The `configured` `[run]` section, with the edits in the file at `path` applied."""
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
    """Add an edit to a run's labels.json.

    Args:
        path: That file.
        configured: The `[run]` section as run.json has it.
        texts: New values by key, such as `name` or `note`. None removes the value.
        add: Tags to add. A `key=value` tag replaces any other value of that key.
        remove: Tags to remove. A bare `key` also removes `key=value`.
    """
    from filelock import FileLock, Timeout

    try:
        held = FileLock(path.with_name(".labels.lock")).acquire(timeout=LOCK_SECONDS)
    except Timeout:
        raise LockedError(
            f"Another `runner tag` has been stuck on run {path.parent.name} for {LOCK_SECONDS} s."
        ) from None
    with held:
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
