"""Where the package's own files and the user's cache are."""

import os
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent

SHIPPED = PACKAGE / "shipped" if (PACKAGE / "shipped").is_dir() else PACKAGE.parent
"""The folder with logging.yml, configs/ and migrations/: inside the package in a wheel, beside it in a checkout."""


def cache_folder() -> Path:
    """The folder for cached files: `RUNNER_CACHE`, or else the platform's usual place. It may not exist yet."""
    import platformdirs  # `runner --help` loads this module, and has no use for it

    return Path(os.environ.get("RUNNER_CACHE") or platformdirs.user_cache_path("runner")).expanduser().absolute()
