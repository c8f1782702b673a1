"""Tell the user, once, what was left out of a data set."""

import functools
import logging
from pathlib import Path

log = logging.getLogger(__name__)

REPORTED = 20  # problems that are warnings; the rest are logged at debug level


@functools.cache  # a command may build its task several times
def report(where: Path | str, problems: tuple[str, ...], rest: str = "are logged at debug level") -> None:
    for number, problem in enumerate(problems):
        log.log(logging.WARNING if number < REPORTED else logging.DEBUG, "%s: %s", where, problem)
    if len(problems) > REPORTED:
        log.warning("%s has %d more problems, which %s", where, len(problems) - REPORTED, rest)
