"""Give `PRETENDED_GPUS` GPUs to every Python process that has this folder on its PYTHONPATH.

Python imports this file as it starts, which is how the ranks that a command starts get their GPUs. Nothing happens
until the process imports torch: a rank sets its environment first, and many processes never need torch at all.
"""

import importlib.util
import os
import sys
from pathlib import Path


class AfterTorch:
    """An import hook that installs the pretence as soon as torch has loaded."""

    def find_spec(self, name, path=None, target=None):
        """Return torch's usual spec, with a loader that does one thing more."""
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        sys.meta_path.insert(0, self)  # a library may look for torch without importing it
        load = spec.loader.exec_module

        def load_and_pretend(module):
            load(module)
            importlib.import_module("pretended_cuda").install(int(os.environ["PRETENDED_GPUS"]))

        spec.loader.exec_module = load_and_pretend
        return spec


if os.environ.get("PRETENDED_GPUS"):
    sys.path.append(str(Path(__file__).resolve().parents[1]))
    sys.meta_path.insert(0, AfterTorch())
