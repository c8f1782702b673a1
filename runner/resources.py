"""Where the package's own files are, and how a child process finds the same package."""

import sys
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent

SHIPPED = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent
"""Holds logging.yml, configs/ and migrations/: inside the package in a wheel, beside it in a checkout."""


def python_command(module: str) -> list[str]:
    """Runs a module's `main`. Unlike `python -m`, it cannot pick up a runner.py from the working directory."""
    code = f"import sys; sys.path.append({str(_PACKAGE.parent)!r}); from {module} import main; main()"
    return [sys.executable, "-P", "-c", code]
