"""Download one URL to a file, with a limit on every wait."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import requests
import urllib3
from humanize import naturalsize, precisedelta

from runner import InputError
from runner.config.secrets import redact

log = logging.getLogger(__name__)

TIMEOUT = (15, 60)  # seconds to connect, and seconds to wait for the next bytes
PAUSES = (1, 2, 4, 8)  # seconds before each further try, unless the server names a time
MAX_WAIT = 120  # seconds of such pauses in all
MIN_SPEED = 1000  # bytes a second, over each period of SPEED_SECONDS
SPEED_SECONDS = 60
CHUNK_BYTES = 1 << 16
GZIP = ("gzip", "x-gzip")

_CAUSES: dict[type[Exception], str] = {
    requests.exceptions.SSLError: "its certificate is not trusted",
    requests.Timeout: "the server does not answer",
    requests.ConnectionError: "the connection failed",
    urllib3.exceptions.ReadTimeoutError: "the download stalled, as the server stopped sending",
    urllib3.exceptions.ProtocolError: "the download was cut short",
}


class FetchError(InputError):
    """A server did not deliver a file."""


@contextmanager
def opened(url: str) -> Iterator[requests.Response]:
    """Request `url`, and yield the response with its body unread. A busy server is asked again.

    A failure of the connection, in the block too, raises `FetchError`.
    """
    try:
        with _get(url) as response:
            yield response
    except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
        cause = next((text for kind, text in _CAUSES.items() if isinstance(error, kind)), str(error))
        raise _failure(url, cause) from None


def is_gzipped(response: requests.Response) -> bool:
    """Whether `response` says that its body is compressed with gzip. Servers also say so of a .tar.gz file."""
    return response.headers.get("Content-Encoding", "").strip().lower() in GZIP


def save(url: str, response: requests.Response, target: Path, on_progress: Callable[[int], None]) -> None:
    """Write the body of the `response` for `url` to `target`, and call `on_progress` with each chunk's size.

    A body that `is_gzipped` is written as it comes. A download that only trickles raises `FetchError`.
    """
    since, received = time.monotonic(), 0
    with target.open("wb") as file:
        # Unlike `read`, `read1` does not wait for a whole chunk, which could take for ever.
        while chunk := response.raw.read1(CHUNK_BYTES, decode_content=not is_gzipped(response)):
            on_progress(file.write(chunk))
            received += len(chunk)
            if (seconds := time.monotonic() - since) >= SPEED_SECONDS:
                if received < MIN_SPEED * seconds:
                    raise _failure(url, f"the download is too slow, at {naturalsize(received)} in {seconds:.0f} s")
                since, received = time.monotonic(), 0


def _get(url: str) -> requests.Response:
    pauses, waited = list(PAUSES), 0.0
    while True:
        response = requests.get(url, stream=True, timeout=TIMEOUT, headers={"Accept-Encoding": "identity"})
        if response.ok:
            return response
        response.close()
        status = f"{response.status_code} {response.reason}"
        if response.status_code not in (408, 429) and response.status_code < 500:
            raise _failure(url, status, "Check the address, and that the link has not expired.")
        if not pauses:
            raise _failure(url, f"{status}, {len(PAUSES) + 1} times in a row")
        pause = max(pauses.pop(0), _retry_after(response))
        if (waited := waited + pause) > MAX_WAIT:
            raise _failure(url, f"{status}, and the server asks to wait {precisedelta(round(pause))}")
        log.warning("%s answers %s. Trying again in %.0f s.", redact(url), status, pause)
        time.sleep(pause)


def _retry_after(response: requests.Response) -> float:
    try:
        return urllib3.Retry().parse_retry_after(response.headers.get("Retry-After", "0"))
    except urllib3.exceptions.InvalidHeader:
        return 0


def _failure(url: str, cause: str, remedy: str = "Try again, or download it and give its path.") -> FetchError:
    return FetchError(redact(f"Cannot fetch {url}: {cause}. {remedy}"))
