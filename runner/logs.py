"""Logging to the console and to a run's train.log."""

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
"""The `extra` of a line that the console shows in another way."""


class ConsoleFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.capitalize()}: " if record.levelno >= logging.WARNING else ""
        return level + super().format(record)


class ConsoleHandler(logging.Handler):
    """Writes to whatever stderr is at that moment, because the progress bar swaps it to stay below the lines."""

    def emit(self, record: logging.LogRecord) -> None:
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


@dataclass(frozen=True)
class Logging:
    """The choices of `--logging` and `--quiet`."""

    file: Path | None = None
    quiet: bool = False

    def apply(self) -> None:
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
            if not isinstance(handler, logging.FileHandler):
                self._for_console(handler)

    @contextmanager
    def unless_configured(self) -> Iterator[None]:
        """From Python: show the runner's own lines, unless the program has set up logging its own way."""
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
def remembered() -> Iterator[list[logging.LogRecord]]:
    """Keep what is logged before a run has a directory, for its train.log."""
    handler = logging.handlers.BufferingHandler(capacity=sys.maxsize)
    logging.getLogger().addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logging.getLogger().removeHandler(handler)


@contextmanager
def muted(level: int) -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(max(level, before))
    try:
        yield
    finally:
        logging.disable(before)


@contextmanager
def also_to(path: Path, earlier: Iterable[logging.LogRecord] = ()) -> Iterator[None]:
    """Append the log to a file, with the runner's INFO lines even where the other handlers are spared them."""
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
