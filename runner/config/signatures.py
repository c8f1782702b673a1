"""Derive config sections from a constructor's signature."""

import functools
import inspect
import operator
import sys
import typing
import warnings
from collections.abc import Callable, Iterable, Iterator
from types import GenericAlias
from typing import Any, TypeVar, get_args, get_origin

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, create_model
from pydantic.fields import FieldInfo
from pydantic_core import PydanticSerializationError

from runner.config import standard
from runner.config.merged import plain
from runner.config.schedules import ScheduleSection
from runner.config.section import Section
from runner.config.text import alternatives
from runner.errors import InputError

S = TypeVar("S", bound=Section)
EMPTY = inspect.Parameter.empty
GIVEN_TO_SCHEDULES = ("total_steps", "steps_per_epoch")
"""The arguments of a schedule's constructor that the runner fills in."""


def task_sections(task: type) -> tuple[type[standard.TaskSection], dict[str, type[Section]]]:
    """Derive a `task` class's sections from its constructor.

    Returns `[task]` extended by the plain arguments, and by name the arguments that are annotated with a `Section`.
    """
    fields: dict[str, Any] = {}
    own: dict[str, type[Section]] = {}
    for name, annotation, default in parameters(task):
        section = next((o for o in alternatives(annotation) if isinstance(o, type) and issubclass(o, Section)), None)
        if name in (standard.RESERVED if section else standard.TaskSection.model_fields):
            raise InputError(f"{task.__name__} has an argument `{name}`, a name that the runner uses. Rename it.")
        if section:
            own[name] = _with_defaults(section, default)
        elif name == "info":
            continue
        elif _is_configurable(annotation, default) and not name.startswith("_"):
            fields[name] = (annotation, ... if default is EMPTY else default)
        elif default is EMPTY:
            raise InputError(f"No config can give {task.__name__} its argument `{name}`. Give the argument a default.")
    return _extend(standard.TaskSection, fields, allow_inf_nan=True), own


def optimizer_section(optimizer: type, base: type[S]) -> type[S]:
    """Extend `base`, the class of `[optim]` or `[optim.GROUP]`, by the arguments of the `optimizer` class.

    The new keys default to None, so that the optimizer's own defaults apply and stay out of the id.
    """
    fields: dict[str, Any] = {}
    for name, annotation, default in list(parameters(optimizer))[1:]:  # the first is `params`
        if name not in base.model_fields:
            fields[name] = (_typeable_part(annotation) or _type_of(default), None)
    return _extend(base, fields, validate_default=False)


def callback_section(callback: type) -> type[standard.CallbackSection]:
    """The class of `[callbacks.LABEL]`, with a key for each plain constructor argument of the `callback` class."""
    fields = {name: field for name, field in _plain_fields(callback).items() if name != "every"}
    return _extend(standard.CallbackSection, fields)


def schedule_section(schedule: type) -> type[ScheduleSection]:
    """The class of `[schedule]`, with a key for each plain constructor argument of a user's `schedule` class."""
    fields = _plain_fields(schedule)
    if taken := [name for name in fields if name in ScheduleSection.model_fields]:
        raise InputError(f"{schedule.__name__} has an argument `{taken[0]}`, a name that the runner uses. Rename it.")
    return _extend(ScheduleSection, {name: field for name, field in fields.items() if name not in GIVEN_TO_SCHEDULES})


def labels_section(labels: Iterable[str]) -> type[Section]:
    """A section class with a required text key for each of `labels`, which the user chose, as in `[callbacks]`."""
    return _extend(Section, dict.fromkeys(labels, (str, ...)))


def parameters(cls: type) -> Iterator[tuple[str, Any, Any]]:
    """Yield the name, type and default of each constructor argument of `cls`.

    If the constructor takes `**kwargs`, the arguments of its base class are included.
    """
    seen: set[str] = set()
    for owner in cls.__mro__:
        if "__init__" not in vars(owner):
            continue
        if owner is object or owner.__name__ in ("Module", "Optimizer"):
            return
        arguments = list(inspect.signature(vars(owner)["__init__"]).parameters.values())[1:]
        for argument in arguments:
            if argument.kind not in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD) and argument.name not in seen:
                yield argument.name, _annotation(argument, owner), argument.default
        seen.update(argument.name for argument in arguments)
        if not any(argument.kind is argument.VAR_KEYWORD for argument in arguments):
            return


def _plain_fields(cls: type) -> dict[str, Any]:
    """A pydantic field for each constructor argument of `cls` that a config can hold."""
    found = [(name, kind, default) for name, kind, default in parameters(cls) if _is_configurable(kind, default)]
    return {name: (kind, ... if default is EMPTY else default) for name, kind, default in found}


def _annotation(argument: inspect.Parameter, owner: type) -> Any:
    default = argument.default.default if isinstance(argument.default, FieldInfo) else argument.default
    if argument.annotation is EMPTY:
        return _type_of(default)
    holder = type("Holder", (), {"__annotations__": {"value": argument.annotation}})
    try:
        scope = vars(sys.modules[owner.__module__])
        kind = typing.get_type_hints(holder, scope, dict(vars(owner)), include_extras=True)["value"]
    except (NameError, KeyError):  # a name that is imported only for type checkers
        return _type_of(default)
    return kind | None if default is None else kind


def _type_of(default: Any) -> Any:
    if default is EMPTY or default is None:
        return str | None
    if isinstance(default, list | tuple):
        item = float if any(isinstance(value, float) for value in default) else _type_of(next(iter(default), ""))
        return GenericAlias(list, item) if isinstance(default, list) else GenericAlias(tuple, (item, ...))
    return type(default)


def _typeable_part(annotation: Any) -> Any:
    """The annotation without what no config can hold: `tuple[float | Tensor, float]` gives `tuple[float, float]`."""
    kept = []
    for option in alternatives(annotation):
        if get_origin(option) is tuple:
            option = GenericAlias(tuple, tuple(a if a is ... else _typeable_part(a) or str for a in get_args(option)))
        if _is_configurable(option, None):
            kept.append(int | float if option is int else option)  # `momentum=0` takes 0.9 too
    return functools.reduce(operator.or_, kept) if kept else None


def _is_configurable(annotation: Any, default: Any) -> bool:
    if any((get_origin(option) or option) in (type, Callable) for option in alternatives(annotation)):
        return False
    try:
        TypeAdapter(annotation)
        if default is not EMPTY and not isinstance(default, FieldInfo):
            plain(default)
    except (PydanticUserError, PydanticSerializationError):
        return False
    return True


def _with_defaults(section: type[Section], default: Any) -> type[Section]:
    """`model: Model = Model(width=8)` makes 8 the default of `model/width`."""
    if not isinstance(default, section) or not default.model_fields_set:
        return section
    fields = {
        key: (section.model_fields[key].rebuild_annotation(), getattr(default, key)) for key in default.model_fields_set
    }
    return _extend(section, fields)


def _extend(base: type[S], fields: dict[str, Any], **options: Any) -> type[S]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Field name .* shadows an attribute")
        config = ConfigDict(**options, use_attribute_docstrings=False)  # type: ignore[typeddict-item]
        return create_model(base.__name__, __base__=base, __config__=config, **fields)
