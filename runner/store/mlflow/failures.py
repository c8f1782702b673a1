"""Tell what an error of the mirror means: an outage, a busy server, missing rights, or the refusal of one thing."""

import logging
import re
import time
from collections.abc import Callable, Iterator
from http.client import responses

import requests

from runner.config.secrets import redact

WHEN_BACK = "Run `runner sync` when it is back."
WHEN_MENDED = "Run `runner sync` once that is mended."
_REMEDIES = {
    401: "Set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN, to valid credentials "
    "(for Databricks or a plugin, log in as it asks). Then run `runner sync`.",
    403: "Ask the server's administrator for that permission, or use other credentials or another run/experiment. "
    "Then run `runner sync`.",
    413: "Raise the limit on a request's size, in the server or in a proxy before it. Then run `runner sync`.",
    429: "Run `runner sync` later.",
}


class CopyError(Exception):
    """A failure to copy to MLflow, with a one-line `reason`.

    Args:
        reason: What went wrong.
        status: The HTTP status of the server's answer, if there was one.
        unreachable: Whether the store did not answer at all.
        remedy: What to do about it. By default this follows from the other arguments.
    """

    def __init__(self, reason: str, status: int = 0, unreachable: bool = False, remedy: str | None = None) -> None:
        super().__init__(reason)
        self.status, self.unreachable = status, unreachable
        self.busy = status in (408, 429) or status >= 500
        self.may_pass = self.busy or unreachable
        self.remedy = remedy or _REMEDIES.get(status, WHEN_BACK if self.may_pass else WHEN_MENDED)


class RunGoneError(CopyError):
    """The run's directory was removed or moved during the copy."""

    def __init__(self) -> None:
        super().__init__("its directory was removed or moved", remedy="If it was moved, run `runner sync` there.")


class Answers(logging.Handler):
    """Notes the status of each HTTP answer that this process gets, from urllib3's log.

    MLflow's client says nothing while it retries, and its exceptions lose the status of a proxy's answer.
    """

    def __init__(self) -> None:
        super().__init__()
        self.status = 0
        """The status of the latest answer."""
        self.pause = 0.0
        """The seconds between the last two answers, if they had the same status. After a 429, that is Retry-After."""
        self._time = 0.0
        self._listener: Callable[[int], None] = lambda status: None

    def listen(self, listener: Callable[[int], None]) -> None:
        """Start to note answers, and call `listener` with the status of each."""
        self._listener = listener
        logger = logging.getLogger("urllib3.connectionpool")
        logger.setLevel(logging.DEBUG)
        logger.addHandler(self)
        logger.propagate, logger.disabled = False, False

    def emit(self, record: logging.LogRecord) -> None:
        """Note the status in `record`, if it is about an answer."""
        if match := re.search(r'" (\d{3}) \S+$', record.getMessage()):
            status, now = int(match[1]), time.monotonic()
            self.pause = now - self._time if status == self.status else 0.0
            self.status, self._time = status, now
            self._listener(status)


answers = Answers()


def status_text(status: int) -> str:
    """An HTTP `status` with its name, such as "HTTP 401 Unauthorized"."""
    return f"HTTP {status} {responses.get(status, '')}".strip()


def explain(error: Exception) -> CopyError:
    """What `error` means. It must have been raised just now, so that the latest HTTP answer belongs to it."""
    if isinstance(error, CopyError):
        return error
    answered, answers.status = answers.status, 0
    chain = list(_causes(error))
    # The innermost cause says "Connection refused" where MLflow's own message is a paragraph.
    text = str(redact((str(chain[-1]).strip() or type(chain[-1]).__name__).splitlines()[0]))[:300]
    silent = (requests.ConnectionError, requests.Timeout, ConnectionError, TimeoutError)
    if any(isinstance(cause, silent) for cause in chain):
        return CopyError(text, unreachable=True)
    code = getattr(error, "error_code", None)
    if answered >= 400 and (code or hasattr(error, "response")):
        # MLflow's own server explains itself. A proxy's page does not.
        explained = re.search(r'"message": ?"([^"]+)|^[A-Z_]+: (?!Response: )(.+)', str(error))
        detail = f": {redact(explained[1] or explained[2])}"[:300] if explained else ""
        return CopyError(status_text(answered) + detail, answered)
    status = {"UNAUTHENTICATED": 401, "CUSTOMER_UNAUTHORIZED": 401, "PERMISSION_DENIED": 403}.get(str(code), 0)
    return CopyError(text, status, unreachable=code == "TEMPORARILY_UNAVAILABLE")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
