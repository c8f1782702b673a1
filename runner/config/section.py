"""The base of every config section, and options that are added after runs exist."""

from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field
from pydantic.fields import FieldInfo

T = TypeVar("T")


class Section(BaseModel):
    """A typed, frozen group of settings. Each annotated attribute is a key, and its docstring documents it."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        validate_default=True,  # so that `x: float = 1` hashes like a written `x = 1`
        use_attribute_docstrings=True,
        protected_namespaces=(),
        defer_build=True,
    )


def added(default: T) -> T:
    """The default of an option that stays out of the run id while it has this value."""
    return Field(default=default, json_schema_extra={"added": True})


def is_added(field: FieldInfo) -> bool:
    extra: Any = field.json_schema_extra
    return isinstance(extra, dict) and bool(extra.get("added"))
