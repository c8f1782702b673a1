"""Send things so that one that MLflow refuses blocks no other, and remember which were refused."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import TypeVar

from runner.errors import abridge
from runner.store.mlflow.failures import CopyError, RunGoneError, explain

Item = TypeVar("Item")

MOST_SEARCHES = 8
"""How many refused points of one metric are singled out. Each costs a dozen requests."""


class Refusals:
    """What a store has refused of one run.

    After a failure, `check` is called. It makes a harmless write, and so raises if the store takes nothing at all.
    That error is passed on, because it is no refusal of one thing.
    """

    def __init__(self, check: Callable[[], None]) -> None:
        self.errors: dict[str, CopyError] = {}
        """The error for each refused thing, by its name in messages."""
        self._check = check
        self._counts: Counter[str] = Counter()

    def attempt(self, name: str, send: Callable[[], object], check: Callable[[], None] | None = None) -> bool:
        """Call `send`, and return whether the store took the thing `name`. `check` replaces the usual check."""
        if error := self._failure_of(send, check or self._check):
            self.errors[name] = error
            return False
        self.errors.pop(name, None)
        return True

    def attempt_batch(self, items: Sequence[tuple[str, Item]], send: Callable[[list[Item]], object]) -> bool:
        """Call `send` with a list of `items`, which come with their names, and return whether the store took them all.

        One bad item fails a whole batch, so a failed batch is split until the culprits stand alone.
        """
        groups = defaultdict(list)
        for name, item in items:
            groups[name].append(item)
        suspects = [{name: groups.pop(name)} for name in list(groups) if name in self.errors]
        taken = [self._send_groups(part, send) for part in (groups, *suspects) if part]
        return all(taken)

    def summary(self) -> CopyError | None:
        """One error that names all that was refused, or None if nothing was."""
        by_reason = defaultdict(list)
        for name, error in self.errors.items():
            by_reason[str(error)].append(name)
        if not by_reason:
            return None
        reason = abridge((f"{abridge(names, 10)} ({reason})" for reason, names in by_reason.items()), 10)
        remedies = " ".join(dict.fromkeys(error.remedy for error in self.errors.values()))
        return CopyError(f"could not deliver {reason}", remedy=f"The rest was copied. {remedies}")

    def _send_groups(self, groups: dict[str, list[Item]], send: Callable[[list[Item]], object]) -> bool:
        names = list(groups)
        name, items = names[0], [item for group in groups.values() for item in group]
        if name in self.errors and self.errors[name].may_pass:  # each try would cost seconds of retries
            return False
        if (error := self._failure_of(lambda: send(items), self._check)) is None:
            return True
        if len(names) > 1:
            parts = [{key: groups[key] for key in half} for half in _halves(names)]
        elif len(items) > 1 and not error.may_pass and self._counts[name] < MOST_SEARCHES:
            parts = [{name: half} for half in _halves(items)]
        else:
            self.errors[name] = error
            self._counts[name] += 1
            return False
        taken = [self._send_groups(part, send) for part in parts]
        return all(taken)

    def _failure_of(self, send: Callable[[], object], check: Callable[[], None]) -> CopyError | None:
        for _ in range(2):  # an outage may have ended between the failure and the check
            try:
                send()
                return None
            except Exception as raised:
                error = explain(raised)
            if isinstance(error, RunGoneError) or error.status == 429:
                raise error
            check()
            if not error.may_pass:
                break
        return error


def _halves(items: list[Item]) -> tuple[list[Item], list[Item]]:
    return items[: len(items) // 2], items[len(items) // 2 :]
