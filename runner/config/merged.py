"""The effective, typed config of a run, and the id that it hashes to."""

import hashlib
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter
from pydantic_core import to_jsonable_python

from runner.config import standard
from runner.config.intervals import Interval
from runner.config.paths import locate_within, paths_within
from runner.config.ramps import Point, Ramp
from runner.config.secrets import redact
from runner.config.section import Section, is_added
from runner.config.settings import Settings, flatten

Values = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Config:
    task: standard.TaskSection
    train: standard.TrainSection
    optim: standard.OptimSection
    schedule: standard.ScheduleSection
    finetune: standard.FinetuneSection
    eval: standard.EvalSection
    run: standard.RunSection
    save: standard.SaveSection
    log: standard.LogSection
    tracking: standard.TrackingSection
    system: standard.SystemSection
    own: Mapping[str, Section]
    """The task's sections."""
    named: Mapping[str, Section]
    """`optim.GROUP`, `callbacks` and `callbacks.LABEL`."""
    loss: Mapping[str, float | Ramp]
    """Weights by lower-case term."""
    settings: Settings
    """What was written, as against left to its default."""

    @property
    def sections(self) -> dict[str, Section]:
        return {
            "task": self.task,
            **self.own,
            **{name: getattr(self, name) for name in standard.STANDARD},
            **self.named,
        }

    def optimizer_arguments(self, name: str) -> dict[str, Any]:
        """What `[optim]` or an `[optim.GROUP]` has written for its optimizer's constructor."""
        written = _written(self.sections[name]).items()
        return {k: v for k, v in written if k not in ("name", "match", "no_decay") and (k, v) != ("lr", None)}

    @cached_property
    def values(self) -> Values:
        """Every effective value as JSON can hold it, with no passwords: what is stored and shown."""
        return self._values(for_id=False)

    @cached_property
    def identity(self) -> Values:
        """The part of the values that is hashed."""
        return self._values(for_id=True)

    @cached_property
    def id(self) -> str:
        return digest(self.identity)[:12]

    @property
    def bases(self) -> dict[str, str]:
        """For each setting that holds a path or names code, the directory that it starts at."""
        typed = flatten({name: dict(section) for name, section in self.sections.items()})
        keys = [key for key, value in typed.items() if paths_within(value) or standard.names_code(key)]
        return {key.lower(): str(self.base(key)) for key in keys}

    def base(self, key: str) -> Path:
        setting = self.settings.get(key.lower())
        return setting.base if setting else Path.cwd()

    def origin(self, key: str) -> str:
        setting = self.settings.get(key.lower())
        return setting.origin if setting else "default"

    def located(self, name: str, strict: bool = True) -> Section:
        """A section as the task gets it, with its paths expanded and absolute."""
        section = self.sections[name]
        found = {
            key: locate_within(value, self.base(f"{name}/{key}"), f"{name}/{key}", strict) for key, value in section
        }
        return section.model_copy(update=found)

    def _values(self, for_id: bool) -> Values:
        values: Values = {name: plain(section, for_id) for name, section in self.sections.items()}
        for name, section in self.sections.items():
            if name.partition(".")[0] == "optim":  # an optimizer's own defaults are not ours to pin
                own = standard.OptimSection.model_fields if name == "optim" else ()
                kept = {*own, *_written(section)}
                values[name] = {key: value for key, value in values[name].items() if key in kept}
        # A term that is not named weighs 1, so writing that out must not change the id.
        values["loss"] = {term: plain(weight) for term, weight in self.loss.items() if not (for_id and weight == 1)}
        del values["run"]["extends"]
        if for_id:
            patience = self.eval.patience is not None
            values = {
                name: {
                    key: value for key, value in keys.items() if not standard.outside_the_id(f"{name}/{key}", patience)
                }
                for name, keys in values.items()
            }
        return {name: redact(keys) for name, keys in values.items() if keys}


def digest(value: Any) -> str:
    """SHA-256 of a value's canonical JSON."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def plain(value: Any, for_id: bool = False) -> Any:
    """A typed value in the one form that JSON gets for it."""
    if isinstance(value, BaseModel):
        return {key: plain(item, for_id) for key, item in value if not (for_id and _has_added_default(value, key))}
    if isinstance(value, Mapping):
        return {str(plain(key)): plain(item, for_id) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted((plain(item, for_id) for item in value), key=json.dumps)
    if isinstance(value, list | tuple):
        return [plain(item, for_id) for item in value]
    if isinstance(value, float):
        return value + 0.0 if math.isfinite(value) else str(value)  # the sum turns -0.0 into 0.0
    return str(value) if isinstance(value, Interval | Point | Ramp) else to_jsonable_python(value)


def _written(section: Section) -> dict[str, Any]:
    return {key: value for key, value in section if key in section.model_fields_set}


def _has_added_default(section: BaseModel, key: str) -> bool:
    field = type(section).model_fields.get(key)
    if field is None or not is_added(field):
        return False
    value, default = getattr(section, key), field.get_default(call_default_factory=True)
    return bool(value == default or value == TypeAdapter(field.rebuild_annotation()).validate_python(default))


def differences(before: Values, after: Values) -> dict[str, tuple[Any, Any]]:
    """The settings whose values differ; None stands for one that a side lacks."""
    old, new = flatten(before), flatten(after)
    return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}


def as_text(value: Any, quoted: bool = False) -> str:
    """A stored value as one would write it. With `quoted`, text that an INI file would misread gets quotes."""
    if isinstance(value, list) and not any(isinstance(item, list | dict) for item in value):
        texts = [as_text(item) for item in value]
        return ", ".join(_quote(text) if re.search(r"""[\s,'"#;]|^\[|^$""", text) else text for text in texts) or "[]"
    if isinstance(value, str):
        misread = re.search(r"""(^|\s)[#;]|^[\s'"]|\s$|^(none|null|)$""", value, re.IGNORECASE)
        return _quote(value) if quoted and misread else value
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


def _quote(text: str) -> str:
    return f"'{text}'" if '"' in text else f'"{text}"'
