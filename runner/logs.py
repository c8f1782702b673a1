"""Logging to the console and to a run's train.log.

Users' copies of logging.yml name `ConsoleFormatter` and `ConsoleHandler`, so those must stay in this module.
"""

import logging
import logging.config
import logging.handlers
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import yaml

from runner.config.files import read_text
from runner.config.secrets import redact
from runner.errors import InputError
from runner.resources import SHIPPED

FILE_ONLY = {"file_only": True}
"""Pass this as `extra` to keep a log line off the console, which shows the same in another way."""


class ConsoleFormatter(logging.Formatter):
    """A formatter that names the level only for warnings and errors."""

    def format(self, record: logging.LogRecord) -> str:
        """Format `record`, with a prefix such as `Warning: ` if its level is WARNING or above."""
        level = f"{record.levelname.capitalize()}: " if record.levelno >= logging.WARNING else ""
        return level + super().format(record)


class ConsoleHandler(logging.Handler):
    """A handler that looks up `sys.stderr` for each line, because the progress bar replaces it while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        """Print `record`, with the secrets of URLs masked. A closed terminal or pipe is ignored."""
        try:
            print(redact(self.format(record)), file=sys.stderr, flush=True)
        except (OSError, ValueError):  # the terminal or the pipe is gone, which is no reason to stop training
            return


class _FileHandler(logging.FileHandler):
    def format(self, record: logging.LogRecord) -> str:
        return str(redact(super().format(record)))

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exception(), OSError):  # a full disk is reported once, by the write that matters
            super().handleError(record)

    def close(self) -> None:
        try:
            super().close()
        except OSError:
            return


class _MaskingFormatter(logging.Formatter):
    """Masks the secrets of URLs in what another formatter gives."""

    def __init__(self, inner: logging.Formatter | None) -> None:
        super().__init__()
        self._inner = inner or logging.Formatter()

    def format(self, record: logging.LogRecord) -> str:
        return str(redact(self._inner.format(record)))


@dataclass(frozen=True)
class Logging:
    """How a command logs: the config `file` of `--logging`, and `quiet` for only warnings on the console.

    Queued SLURM jobs hold pickles of this class, so its import path and its fields must not change.
    """

    file: Path | None = None
    quiet: bool = False

    def apply(self) -> None:
        """Configure this process's logging from `file`, or from the shipped logging.yml if there is none."""
        path = self.file or SHIPPED / "logging.yml"
        text = read_text(path, "logging config")
        try:
            logging.config.dictConfig({"disable_existing_loggers": False} | yaml.safe_load(text))
        except (yaml.YAMLError, ValueError, TypeError, AttributeError, ImportError) as error:
            cause = " ".join(f"{error}: {error.__cause__ or ''}".split()).rstrip(":")
            raise InputError(
                f"{path} is not a logging config ({cause}). Start from {SHIPPED / 'logging.yml'}."
            ) from None
        for handler in _handlers():
            if not isinstance(handler, ConsoleHandler):
                handler.setFormatter(_MaskingFormatter(handler.formatter))
            if not isinstance(handler, logging.FileHandler):
                self._for_console(handler)

    @contextmanager
    def unless_configured(self) -> Iterator[None]:
        """Log to the console during the block, unless the calling program has set up logging itself."""
        if _handlers():
            yield
            return
        own, handler = logging.getLogger("runner"), ConsoleHandler()
        handler.setFormatter(ConsoleFormatter())
        self._for_console(handler)
        level = own.level
        own.addHandler(handler)
        own.setLevel(level or logging.INFO)
        try:
            yield
        finally:
            own.removeHandler(handler)
            own.setLevel(level)

    def _for_console(self, handler: logging.Handler) -> None:
        handler.addFilter(lambda record: not getattr(record, "file_only", False))
        if self.quiet:
            handler.setLevel(max(handler.level, logging.WARNING))


@contextmanager
def buffered() -> Iterator[list[logging.LogRecord]]:
    """Collect the block's log records in the yielded list, so that a run's train.log can get them once it exists."""
    handler = logging.handlers.BufferingHandler(capacity=sys.maxsize)
    logging.getLogger().addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logging.getLogger().removeHandler(handler)


@contextmanager
def muted(level: int) -> Iterator[None]:
    """Drop all log records of `level` and below during the block."""
    before = logging.root.manager.disable
    logging.disable(max(level, before))
    try:
        yield
    finally:
        logging.disable(before)


@contextmanager
def also_to(path: Path, earlier: Iterable[logging.LogRecord] = ()) -> Iterator[None]:
    """Also append the log to the file at `path` during the block, starting with the `earlier` records.

    The file gets the runner's INFO lines even if the logging config hides them from the other handlers.
    """
    own = logging.getLogger("runner")
    level, effective = own.level, own.getEffectiveLevel()

    def as_before(record: logging.LogRecord) -> bool:
        return record.levelno >= effective or record.name.partition(".")[0] != "runner"

    others = _handlers()
    for other in others:
        other.addFilter(as_before)
    own.setLevel(min(effective, logging.INFO))
    handler = _FileHandler(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    for record in earlier:
        handler.handle(record)
    loggers = [logging.getLogger()] + ([] if own.propagate else [own])
    for logger in loggers:
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
        handler.close()
        own.setLevel(level)
        for other in others:
            other.removeFilter(as_before)


def _handlers() -> list[logging.Handler]:
    return logging.getLogger().handlers + logging.getLogger("runner").handlers
