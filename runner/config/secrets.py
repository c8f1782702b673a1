"""Keep the secrets in URLs out of everything that is written down.

A secret can have any name, so each part of a URL that could hold one is masked unless it is plainly harmless. A setting
in the run id has three forms:

    as written   https://host/pets.zip?key=SECRET&token=SECRET
    hashable     https://host/pets.zip?key=SECRET&token=***
    sealed       https://host/pets.zip?key=***&token=***#link-3f9a1c07be42-5d0e7b61a9c8

Only the sealed form is stored. Its first digest is that of the hashable form, and finds the run again. Its second is
that of the whole link, and finds the download in the cache.
"""

import functools
import hashlib
import re
from collections.abc import Callable
from typing import Any

MASK = "***"
DISABLED = "masked-"
"""Put before the scheme of a masked URL, so that no library fetches it."""

# These decide what the run id leaves out, so they must never change. The first is greedy up to the last @ before
# the path, because people do leave an @ in a password unescaped.
_PASSWORD = re.compile(r"(://[^\s/:]{0,256}:)[^\s/]{1,1024}@")
_TOKEN_NAME = "(?:password|passwd|pwd|token|access_token|secret)"
_TOKEN = re.compile(rf"([?&;]{_TOKEN_NAME}=)[^\s&;'\"]+", re.IGNORECASE)

_SCHEME = r"(?<![\w+.-])(?:[a-z][\w+.-]{0,40}://|https?:/)"  # a URL that was read as a path has lost a slash
_URL = re.compile(rf"""{_SCHEME}(?:[^\s"<>?#]*(?: [^\s"<>?#:]+){{1,4}}(?=\?[\w.-]+=))?[^\s"<>]*""", re.IGNORECASE)
_PATH_AND_QUERY = re.compile(r"""(?<![^\s'"(=])/[^\s"<>?]{0,2048}\?[\w.%-]+=[^\s"<>]*""")  # as urllib3 quotes a URL
_PASSWORD_WITH_SLASH = re.compile(r"(://[^\s/:@\[]{1,256}:)(?![\d{$%*]*[/?#]|[{$])[^\s@]{1,256}@(?=[\w\[])")
_PASSWORD_IN_A_PATH = re.compile(r"(\b(?:https?|ftp|s3):/[^\s/:]{0,256}:)[^\s/]{1,1024}@", re.IGNORECASE)
_TOKEN_AS_USER = re.compile(
    r"(https?://?)(?:[^\s/:?#]{1,2048}:?(?=@[^@/\s]*(?:/|\s|$))|[^\s/:?#@]{20,2048}(?=:\*\*\*@))", re.IGNORECASE
)
_PARAMETER = re.compile(r"(?<=[?&])(?:([^&=]*)=)?([^&]*)")
_SEAL = re.compile(r"#link-([0-9a-f]{12})(?:-[0-9a-f]{12})?$")
_MASKED = re.compile(
    rf":/(?:[^?#\n]*\?)?\S*(?<=[/:=?&#])\*\*\*(?![^\s@&#;:,'\"])|[?&;]{_TOKEN_NAME}=\*\*\*", re.IGNORECASE
)

_SECRET_NAME = re.compile(r"key|sig|pass|pw|secret|token|auth|cred|code|pin|session", re.IGNORECASE)
_HARMLESS_VALUE = re.compile(
    r"[a-z]{0,2}|v?\d{1,3}(\.\d{1,2}){0,2}|\d{4}-\d\d-\d\d|true|false|yes|no|on|off|download|raw|view|sharing|media|main|master"
    r"|latest|train|val|valid|test|zip|tar|tgz|json|csv|coco|voc|yolo(v\d+)?|machine_learning",
    re.IGNORECASE,
)
_PLACEHOLDER = re.compile(r"\$?\{\w*\}|\$[A-Z_]+|%s")
_DATABASE = re.compile(r"(sqlite|postgres|mysql|mariadb|mssql)[\w+]*://", re.IGNORECASE)
_DATABASE_OPTION = re.compile(
    r"ssl(?!_?password)\w*|\w*timeout|\w*charset|\w*encoding|\w*socket|keepalives\w*|host|hostaddr|port|user|dbname"
    r"|driver|options|application_name|target_session_attrs|channel_binding|gssencmode|passfile|service|collation"
    r"|read_default_\w+|auth_plugin|authentication|encrypt|trust\w+|isolation_level|check_same_thread|mode|uri|cache|vfs",
    re.IGNORECASE,
)
_PAGE = (".html", ".htm", ".md", ".rst", "/")  # after these, a fragment names a heading


class FoundInCache:
    """Marks a setting, in its `Annotated` type, whose reader takes a sealed link and looks it up in the cache."""


def redact(value: Any) -> Any:
    """Mask the secrets of each URL in `value`, which is a message, or lists and dicts of them.

    A path with a query counts as a URL too, since errors of HTTP libraries leave the host out.
    """
    return _map_texts(value, lambda text: _PATH_AND_QUERY.sub(_mask_match, _mask(text)))


def masked(value: Any) -> Any:
    """The stored form of a setting's `value` outside the id: each URL in it has its secrets masked."""
    return _map_texts(value, _mask)


def sealed(value: Any) -> Any:
    """The stored form of a setting's `value` in the id: masked, and with digests that tell one link from another."""
    return _map_texts(value, _seal)


def hashable(value: Any) -> Any:
    """The form of a setting's `value` that the id is hashed from. It lacks only passwords and tokens.

    A sealed value cannot give back what was masked, so its first digest stands for that.
    """
    return _map_texts(value, _hashable)


def is_masked(value: Any) -> bool:
    """Whether `value`, or any text inside it, holds a URL that has lost a secret to masking."""
    return bool(disabled(value) != _map_texts(value, str))


def disabled(value: Any) -> Any:
    """`value` with `DISABLED` put before each masked URL in it."""

    def disable(text: str) -> str:
        if not (_SEAL.search(text) or _MASKED.search(text)):
            return text
        changed, count = re.subn(_SCHEME, rf"{DISABLED}\g<0>", text, flags=re.IGNORECASE)
        return changed if count else DISABLED + text

    return _map_texts(value, disable)


def _map_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {key: _map_texts(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_texts(item, change) for item in value]
    return value


def _without_passwords(text: str) -> str:
    return _TOKEN.sub(rf"\g<1>{MASK}", _PASSWORD.sub(rf"\g<1>{MASK}@", text))


def _hashable(text: str) -> str:
    if not (seal := _SEAL.search(text)):
        return _without_passwords(text)
    bare = text[: seal.start()]
    return bare if _digest(bare) == seal[1] else f"{bare}#link-{seal[1]}"


def _seal(text: str) -> str:
    if _SEAL.search(text) or (hidden := _mask(text)) == text:
        return text
    return f"{hidden}#link-{_digest(_without_passwords(text))}-{_slow_digest(text)}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:12]


@functools.lru_cache(256)
def _slow_digest(text: str) -> str:
    """A digest of text that may hold a password, and is therefore costly to guess from."""
    return hashlib.pbkdf2_hmac("sha256", text.encode(errors="backslashreplace"), b"runner link", 100_000).hex()[:12]


def _mask(text: str) -> str:
    if ":/" not in text and "=" not in text:
        return text
    if seal := _SEAL.search(text):
        return _mask(text[: seal.start()]) + seal[0]
    text = _PASSWORD_WITH_SLASH.sub(rf"\g<1>{MASK}@", _without_passwords(text))
    text = _PASSWORD_IN_A_PATH.sub(rf"\g<1>{MASK}@", text)
    return _URL.sub(_mask_match, _TOKEN_AS_USER.sub(rf"\g<1>{MASK}", text))


def _mask_match(match: re.Match[str]) -> str:
    """Mask what follows the path of one URL. Punctuation at its end is taken for the sentence's."""
    url = match[0].rstrip(".,:;)]'`")
    url = url[: seal.start()] if (seal := _SEAL.search(url)) else url
    is_database = bool(_DATABASE.match(url))
    rest, has_fragment, fragment = (url, "", "") if is_database else url.partition("#")  # a # in an SQLite file's path
    path, has_query, query = rest.partition("?")
    if "\\" in path:  # a regex
        return match[0]

    def mask_parameter(parameter: re.Match[str]) -> str:
        name, value = parameter.groups()
        if _is_harmless(name or "", value) or (is_database and _DATABASE_OPTION.fullmatch(name or "")):
            return parameter[0]
        return MASK if name is None or not value.strip("=") else f"{name}={MASK}"  # base64 ends in =

    path = re.sub(r"(;[\w.-]+=)([^;/]+)", lambda m: m[0] if _is_harmless(m[1], m[2]) else m[1] + MASK, path)
    query = _PARAMETER.sub(mask_parameter, has_query + query)
    if fragment.startswith("/"):  # a page of a web app
        fragment = _PARAMETER.sub(mask_parameter, fragment)
    elif "=" in fragment or not (path.endswith(_PAGE) or _is_harmless("", fragment)):
        fragment = _PARAMETER.sub(mask_parameter, f"&{fragment}")[1:]
    return path + query + has_fragment + fragment + match[0][len(url) :]


def _is_harmless(name: str, value: str) -> bool:
    """Whether a parameter's `value` is too short or too common to be a secret, or only stands for one."""
    if not value:
        return len(name) < 16
    return bool(_PLACEHOLDER.fullmatch(value) or (_HARMLESS_VALUE.fullmatch(value) and not _SECRET_NAME.search(name)))
