"""Keep the passwords in URIs out of everything that is written down."""

import re
from typing import Any

MASK = "***"
# Greedy up to the last @ before the path, because people do leave an @ in a password unescaped.
_PASSWORD = re.compile(r"(://[^\s/:]{0,256}:)[^\s/]{1,1024}@")
_QUERY_SECRET = re.compile(r"([?&;](?:password|passwd|pwd|token|access_token|secret)=)[^\s&;'\"]+", re.IGNORECASE)


def redact(value: Any) -> Any:
    """Mask the password or token of each URI in `value`, which is text, or lists and dicts that hold text."""
    if isinstance(value, str):
        return _QUERY_SECRET.sub(rf"\g<1>{MASK}", _PASSWORD.sub(rf"\g<1>{MASK}@", value))
    if isinstance(value, dict):
        return {key: redact(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact(item) for item in value]
    return value
