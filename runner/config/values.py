"""Hash, compare and print configs in their stored form: plain values by section.

This does not import pydantic, so that commands which only look at runs start quickly.
"""

import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any

from runner.config import secrets
from runner.config.keys import outside_the_id
from runner.config.settings import flatten
from runner.errors import abridge

Values = dict[str, dict[str, Any]]


def digest(value: Any) -> str:
    """The SHA-256 of the canonical JSON of `value`, in hex."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def stored(config: Values) -> Values:
    """`config` as it may be written down: the secrets of its URLs are masked, and links in the id are sealed."""
    return {
        name: {
            key: secrets.masked(value) if outside_the_id(f"{name}/{key}") else secrets.sealed(value)
            for key, value in keys.items()
        }
        for name, keys in config.items()
    }


def public_identity(identity: Values) -> Values:
    """`identity` as it may be written down. Two identities are one run's if they are equal in this form."""
    public: Values = secrets.hashable(secrets.sealed(identity))
    return public


def differences(before: Values, after: Values) -> dict[str, tuple[Any, Any]]:
    """The old and new value of each setting that differs between `before` and `after`. A missing one is None.

    Values are compared and returned in their stored form, which an earlier release's run may not have yet.
    """
    old, new = flatten(stored(before)), flatten(stored(after))
    return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}


def describe_differences(changed: dict[str, tuple[Any, Any]]) -> str:
    """One line about the `changed` settings that `differences` returned, such as `optim/lr 0.01 -> 0.1`."""
    return abridge((f"{key} {short(old)} -> {short(new)}" for key, (old, new) in changed.items()), 8)


def varying(configs: Sequence[Values]) -> list[str]:
    """The keys whose values differ among `configs`, apart from those of `[run]`.

    Keys in the id come first. Among equals, those that every config has come first.
    """
    flats = [flatten(config) for config in configs]
    keys = [key for key in dict.fromkeys(key for flat in flats for key in flat) if not key.startswith("run/")]
    found = [key for key in keys if any(flat.get(key) != flats[0].get(key) for flat in flats)]
    return sorted(found, key=lambda key: (outside_the_id(key), any(key not in flat for flat in flats)))


def short(value: Any, most: int = 40) -> str:
    """`value` as text of at `most` this many characters. A longer text loses its middle."""
    text = as_text(secrets.masked(value))  # what is left of a URL could no longer be told for one
    return text if len(text) <= most else f"{text[: most // 3]}...{text[most // 3 + 3 - most :]}"


def as_text(value: Any, quoted: bool = False) -> str:
    """A stored `value` as one would write it in a config. With `quoted`, text that INI would misread gets quotes."""
    if isinstance(value, list) and not any(isinstance(item, list | dict) for item in value):
        texts = [as_text(item) for item in value]
        return ", ".join(_quote(text) if re.search(r"""[\s,'"#;]|^\[|^$""", text) else text for text in texts) or "[]"
    if isinstance(value, str):
        misread = re.search(r"""(^|\s)[#;]|^[\s'"]|\s$|^(none|null|)$""", value, re.IGNORECASE)
        return _quote(value) if quoted and misread else value
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


def _quote(text: str) -> str:
    return f"'{text}'" if '"' in text else f'"{text}"'
