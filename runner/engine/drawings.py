"""Let a task describe its images, so that a run can draw them while it trains on."""

import functools
import types
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ParamSpec, TypeAlias
from weakref import WeakKeyDictionary

from runner.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

Drawings: TypeAlias = "Mapping[str, Image | functools.partial[Image]]"
"""By name, each image or the call that draws it."""

P = ParamSpec("P")

_undecorated: WeakKeyDictionary[Callable[..., Any], Callable[..., Drawings]] = WeakKeyDictionary()


def draws_later(method: Callable[P, Drawings]) -> "Callable[P, dict[str, Image]]":
    """Decorate `Task.draw` or `Task.draw_scores`, so that the `method` may return a `functools.partial` for an image.

    A run makes those calls in another process, while it trains on. So each is of a function at the top of a module, and
    its arguments can be pickled and are not on a GPU. Any other caller of the method gets finished images.
    """

    @functools.wraps(method)
    def at_once(*arguments: P.args, **keywords: P.kwargs) -> "dict[str, Image]":
        return drawn(method(*arguments, **keywords))

    _undecorated[at_once] = method
    return at_once


def drawings_of(method: Callable[[Any], Drawings], argument: Any) -> Drawings:
    """Call a task's bound `method` with `argument`. If it `draws_later`, its images are left undrawn."""
    if isinstance(method, types.MethodType) and (undecorated := _undecorated.get(method.__func__)):
        return undecorated(method.__self__, argument)
    return method(argument)


def drawn(drawings: Drawings) -> "dict[str, Image]":
    """Draw those of `drawings` that are not images yet: calls, and matplotlib's figures."""
    images = {}
    for name, one in drawings.items():
        image: Any = one() if isinstance(one, functools.partial) else one
        if hasattr(image, "savefig"):
            from runner.charts import render  # matplotlib is slow to import

            image = render(image)
        if not hasattr(image, "save"):
            raise InputError(
                f"The task's image {name!r} is of the type {type(image).__name__}. Give a PIL image, a matplotlib "
                "figure, or a functools.partial that returns one of these."
            )
        images[name] = image
    return images
