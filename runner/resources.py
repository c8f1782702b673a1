"""Where the package's own files are, and how a child process finds the same package."""

import os
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent

SHIPPED = PACKAGE / "shipped" if (PACKAGE / "shipped").is_dir() else PACKAGE.parent
"""Holds logging.yml, configs/ and migrations/: inside the package in a wheel, beside it in a checkout."""


def cache_folder() -> Path:
    import platformdirs  # `runner --help` loads this module, and has no use for it

    return Path(os.environ.get("RUNNER_CACHE") or platformdirs.user_cache_path("runner")).expanduser().absolute()
