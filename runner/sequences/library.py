"""Import the `trackers` package, which is the `track` extra."""

import importlib
from typing import Any

from runner.errors import InputError
from runner.system import extras


def imported(module: str) -> Any:
    """The `module` of that extra. Raises `InputError` with what to install if it cannot be imported."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        raise extras.missing("track", "Tracking") from None
    except ImportError as error:
        raise InputError(f"OpenCV cannot be loaded ({error}). On Debian, install libgl1 and libglib2.0-0.") from None
