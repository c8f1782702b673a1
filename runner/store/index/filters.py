"""Select runs by status, tags, settings and scores. User input reaches SQLite only as bound values, never as SQL."""

import math
import operator
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from runner.errors import InputError, suggest
from runner.store.index.tables import runs, scores, settings
from runner.store.record import Best

MAX_CONDITIONS = 200
_ORDERINGS: dict[str, Callable[[Any, Any], Any]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_CONDITION = re.compile(r"\s*([^<>=!~]*[^<>=!~\s])\s*(<=|>=|!=|==|=|<|>|~)(?![<>=])(.*)", re.DOTALL)


@dataclass(frozen=True)
class Condition:
    """One `--where` condition, such as `optim/lr<0.01`, split into `key`, `relation` and the value's `text`.

    The key is a setting, a score of the best weights, or `step`. A run that lacks the key never matches.
    """

    key: str
    relation: str
    text: str

    @classmethod
    def parse(cls, written: str) -> "Condition":
        """Parse a condition as it is `written` on the command line. Raises InputError if it is malformed."""
        if not (match := _CONDITION.fullmatch(written)):
            raise InputError(
                f"Cannot read --where {written!r}. Write a setting or a score, one of = != < <= > >= ~, and a value, "
                "all in quotes: --where 'optim/lr<0.01'."
            )
        text = re.sub(r"""^(["'])(.*)\1$""", r"\2", match[3].strip())
        condition = cls(match[1], "=" if match[2] == "==" else match[2], text)
        if condition.relation in _ORDERINGS and condition.number is None:
            raise InputError(
                f"--where {written!r}: {match[2]} needs a number, not {text!r}. Give each condition its own --where."
            )
        return condition

    @property
    def number(self) -> float | None:
        """The value as a number, or None if it is not one."""
        with suppress(ValueError):
            return None if math.isnan(number := float(self.text)) else number
        return None

    @property
    def score(self) -> str:
        """The key as the name of a score, without a leading `val/` or `best/`."""
        return self.key.removeprefix("val/").removeprefix("best/")

    def clause(self) -> Any:
        """The SQL expression that is true for the matching rows of `runs`."""
        if self.key == "step":
            return self._comparison(runs.c.step, runs.c.step)
        own = scores.alias()
        as_score = sa.exists().where(
            own.c.directory == runs.c.directory, own.c.metric == self.score, self._comparison(own.c.value, own.c.value)
        )
        as_setting = sa.select(self._comparison(settings.c.text, settings.c.number)).where(
            settings.c.directory == runs.c.directory, settings.c.key == self.key.lower()
        )
        # The scores are looked at only for a run that has no such setting.
        return sa.func.coalesce(as_setting.scalar_subquery(), as_score) if "/" in self.key else as_score

    def require_known(self, connection: sa.Connection) -> None:
        """Raise InputError if no run in the index at `connection` has the key, so that a typo is noticed."""
        names = list(connection.scalars(sa.select(scores.c.metric).distinct()))
        keys = list(connection.scalars(sa.select(settings.c.key).distinct()))
        if keys and not (self.key == "step" or self.score in names or self.key.lower() in keys):
            ending = [key for key in keys if key.endswith(f"/{self.key.lower()}")]
            hint = f"Did you mean {min(ending)}?" if ending else suggest(self.key, [*keys, *names, "step"])
            raise InputError(f"--where: no run has the setting or score {self.key}. {hint}")

    def _comparison(self, text: Any, number: Any) -> Any:
        if self.relation in _ORDERINGS:
            return _ORDERINGS[self.relation](number, self.number)
        text = sa.func.lower(text, type_=sa.Text)
        if self.relation == "~":
            return sa.func.instr(text, sa.func.lower(self.text)) > 0
        items = re.split(r"[\s,x]+" if self.text[:1].isdigit() else r"[\s,]+", self.text)
        as_list = ", ".join(items * 2 if len(items) == 1 else items)  # a size of 128 is stored as "128, 128"
        equal = text.in_([sa.func.lower(self.text), sa.func.lower(as_list)])
        if self.number is not None:
            equal = sa.or_(number.is_not_distinct_from(self.number), equal)
        return equal if self.relation == "=" else sa.not_(equal)


@dataclass(frozen=True)
class Filter:
    """The criteria that a run must all meet. A field that is None or empty matches every run."""

    status: str | tuple[str, ...] | None = None
    """A run matches if it has any of these statuses."""
    experiment: str | None = None
    task: str | None = None
    finetuned: bool | None = None
    like: Best | None = None
    """A run matches if its scores can be compared with this evaluation."""
    sweep: str | None = None
    parent: str | None = None
    tags: tuple[str, ...] = ()
    """A run matches if it has all of these tags. `key` also finds `key=value`."""
    conditions: tuple[Condition, ...] = ()
    newer_than: float | None = None
    """An age in seconds since the run began, as is `older_than`."""
    older_than: float | None = None

    @property
    def statuses(self) -> tuple[str, ...]:
        """`status` as a tuple, which is empty if any status matches."""
        return (self.status,) if isinstance(self.status, str) else self.status or ()

    def clauses(self) -> list[Any]:
        """The SQL expressions that a row of `runs` must all satisfy.

        The index stores a crashed run as running, so the caller has to tell the two apart by the run's lock.
        """
        if len(self.tags) + len(self.conditions) > MAX_CONDITIONS:
            raise InputError(f"There are more than {MAX_CONDITIONS} tags and conditions. Leave some out.")
        wanted = [
            (runs.c.experiment, self.experiment),
            (runs.c.finetuned, self.finetuned),
            (runs.c.parent, self.parent),
        ]
        clauses = [column == value for column, value in wanted if value is not None]
        if self.sweep is not None:
            clauses.append(_has_setting("run/sweep", settings.c.text == self.sweep))
        if self.statuses:
            clauses.append(runs.c.status.in_(["running" if name == "crashed" else name for name in self.statuses]))
        if self.task is not None:  # a class's name alone will do
            clauses.append(sa.or_(runs.c.task == self.task, runs.c.task.endswith(f":{self.task}", autoescape=True)))
        if self.like:
            clauses += [runs.c.data == self.like.data, runs.c.metric == self.like.metric]
        if self.newer_than is not None:
            clauses.append(runs.c.created >= time.time() - self.newer_than)
        if self.older_than is not None:
            clauses.append(runs.c.created < time.time() - self.older_than)
        return [*clauses, *map(_has_tag, self.tags), *(condition.clause() for condition in self.conditions)]


ALL_RUNS = Filter()


def _has_setting(key: str, comparison: Any) -> Any:
    return sa.exists().where(settings.c.directory == runs.c.directory, settings.c.key == key.lower(), comparison)


def _has_tag(wanted: str) -> Any:
    tag = sa.func.json_each(runs.c.tags).table_valued("value")
    return (
        sa.exists().select_from(tag).where(sa.or_(tag.c.value == wanted, sa.func.instr(tag.c.value, f"{wanted}=") == 1))
    )
