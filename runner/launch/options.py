"""The flags of a launch."""

from dataclasses import dataclass

from runner.config.intervals import Interval
from runner.logs import Logging


@dataclass(frozen=True)
class Options:
    delete: bool = False
    accept_changes: bool = False
    until: Interval | None = None
    logging: Logging = Logging()  # noqa: RUF009 (frozen)
    profile: bool = False
