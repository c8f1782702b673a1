"""The base class of config sections, and `added` for options that are introduced after runs exist."""

from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field
from pydantic.fields import FieldInfo

T = TypeVar("T")


class Section(BaseModel):
    """The base class of a config section: a typed, immutable group of settings.

    Each annotated attribute is a key, and the docstring below it is that key's documentation. To give a task a section,
    annotate an argument of its constructor with a subclass. The argument's name is the section's name.

        class Model(runner.Section):
            width: int = 64
            dropout: float = 0.1

        class Parity(runner.Task):
            def __init__(self, model: Model):
                super().__init__()
                self.hidden = nn.Linear(8, model.width)

    A config can now set `width` under `[model]`, and so can `-m model/width=128`. A key without a default is required.
    An unknown key or a value of the wrong type is an error. A section is a pydantic model, so pydantic's constraints
    and validators work in it.

    Every value of a task's sections enters the run id, defaults included. Changing a default, or adding a key,
    therefore gives a new run. Use `runner.added` to add a key and keep the existing ids.
    """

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
    """Declare a new option without changing the ids of existing runs.

    The option stays out of the run id while it has the value `default`. Any other value enters the id as usual. Choose
    the default that behaves as the code did before the option existed, and never change it.

        class Model(runner.Section):
            width: int = 64
            dropout: float = runner.added(0.0)

    It also works as the default of a plain argument of a task's constructor.
    """
    return Field(default=default, json_schema_extra={"added": True})


def is_added(field: FieldInfo) -> bool:
    """Whether a section's `field` was declared with `added`."""
    extra: Any = field.json_schema_extra
    return isinstance(extra, dict) and bool(extra.get("added"))
