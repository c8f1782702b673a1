"""Read weights from a file of anyone's making, and load those that fit into a task."""

import argparse
import difflib
import errno
import hashlib
import json
import logging
import os
import pickle
import re
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PosixPath
from typing import Any

import torch
from torch import Tensor, nn

from runner.config.standard import FinetuneSection
from runner.engine.checkpoint.format import State, load_checkpoint, non_finite, scored_weights
from runner.engine.patterns import matching
from runner.errors import InputError, abridge

log = logging.getLogger(__name__)

_INNER_WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:module|_orig_mod)\.")
_WRAPPERS = re.compile(r"^(?:module\.|_orig_mod\.)")


@dataclass(frozen=True)
class WeightsFile:
    """The tensors of a checkpoint, a bare state dict or a safetensors file."""

    path: Path
    tensors: dict[str, Tensor]
    own: State | None
    """The whole checkpoint, if the runner wrote it."""
    info: Mapping[str, Any]
    """What the file says of the data that it was trained on, such as its `classes`."""

    @classmethod
    def read(cls, path: Path, averaged: bool = False) -> "WeightsFile":
        """Read the file at `path` without running any code that it holds.

        With `averaged`, a run's checkpoint gives the average of its weights if it keeps one, as `runner eval` uses.
        """
        content = _unpack(path)
        is_own = isinstance(content, dict) and {"format", "id", "model", "config", "info"} <= content.keys()
        own = load_checkpoint(path) if is_own else None
        if own and averaged:
            content = own | {"model": scored_weights(own)}
        inner = (
            [content.get(key) for key in ("model", "state_dict", "model_state_dict")]
            if isinstance(content, Mapping)
            else []
        )
        for candidate in [*inner, content]:
            if isinstance(candidate, Mapping) and (
                tensors := {str(name): value for name, value in candidate.items() if isinstance(value, Tensor)}
            ):
                return cls(path, tensors, own, own["info"] if own else _described(path, content))
        held = (
            f"the keys {abridge(map(str, content))}" if isinstance(content, Mapping) else f"a {type(content).__name__}"
        )
        raise InputError(
            f"{path} holds {held}, and no weights. Save a state dict, bare or under `model` or `state_dict`."
        )

    def digest(self) -> str:
        """The SHA-256 of the weights alone, so that it does not depend on the file's name, format or other contents."""
        hasher = hashlib.sha256()
        for name, tensor in sorted(self.tensors.items()):
            hasher.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
            hasher.update(tensor.detach().to_dense().contiguous().reshape(-1).view(torch.uint8).numpy().data)
        return hasher.hexdigest()


def transfer(source: WeightsFile, task: nn.Module, settings: FinetuneSection) -> dict[str, list[str]]:
    """Load the weights of `source` into `task`, renamed and ignored as the `[finetune]` `settings` say.

    Returns the names that were `loaded`, `ignored`, `missing` from the source, and `unused` by the task.
    """
    wanted = {name: value for name, value in task.state_dict().items() if isinstance(value, Tensor)}
    offered = _renamed({_unwrapped(name, wanted): tensor for name, tensor in source.tensors.items()}, settings.rename)
    offered = _matched_inside(offered, wanted)
    ignore = settings.ignore
    ignored = matching(ignore, wanted | offered, "--ignore")
    weights = dict(task.named_parameters(remove_duplicate=False))
    tied = {id(weights[name]) for name in ignored & weights.keys()}
    ignored |= {name for name, weight in weights.items() if id(weight) in tied}  # one weight under several names
    shared = [name for name in wanted if name in offered]
    loaded = [name for name in shared if name not in ignored]
    if misfits := [name for name in loaded if offered[name].shape != wanted[name].shape]:
        shapes = (f"{n} is {tuple(offered[n].shape)} there and {tuple(wanted[n].shape)} here" for n in misfits)
        patterns = list(dict.fromkeys([*ignore, *map(_pattern_for, misfits)]))
        remedy = f"Leave them out with --ignore {shlex.join(patterns)}"
        if matching(patterns, wanted | offered, "--ignore") >= set(shared):
            remedy = (
                "No layer fits whole, so --ignore would leave nothing. Configure the source's model, or choose another."
            )
        raise InputError(f"Some weights of {source.path} do not fit: {abridge(shapes, 3)}. {remedy}")
    if shared and not loaded:
        raise InputError(
            f"--ignore leaves nothing to load from {source.path}. Narrow it; the names are {abridge(shared)}."
        )
    if not loaded:
        pairs = (f"{n} (nearest: {difflib.get_close_matches(n, wanted, 1, 0)[0]})" for n in list(offered)[:3] if wanted)
        raise InputError(
            f"Nothing in {source.path} loads, because no name matches the task's. It has {', '.join(pairs)}. "
            + _renaming_for(offered, wanted)
        )
    if diverged := sorted(non_finite({name: offered[name] for name in loaded}) - non_finite(wanted)):
        raise InputError(f"In {source.path}, {abridge(diverged)} is not finite. Choose another source, or --ignore it.")
    task.load_state_dict({name: offered[name] for name in loaded}, strict=False)
    names = {
        "loaded": loaded,
        "ignored": [name for name in wanted | offered if name in ignored],
        "missing": [name for name in wanted if name not in offered and name not in ignored],
        "unused": [name for name in offered if name not in wanted and name not in ignored],
    }
    _warn_if_most_are_missing(source, names, offered, wanted)
    return names


def _warn_if_most_are_missing(
    source: WeightsFile, names: dict[str, list[str]], offered: Mapping[str, Tensor], wanted: Mapping[str, Tensor]
) -> None:
    """Most by the number of tensors or by their size. Those that the user chose to ignore count for neither side."""
    missing, loaded = ({name: wanted[name] for name in names[kind]} for kind in ("missing", "loaded"))
    lacking, taken = (sum(tensor.numel() for tensor in tensors.values()) for tensors in (missing, loaded))
    if len(missing) > len(loaded) or lacking > taken:
        log.warning(
            "Most weights did not load from %s: %d of %d tensors (%.0f%% of the values) start afresh, such as %s. %s",
            source.path,
            len(missing),
            len(missing) + len(loaded),
            100 * lacking / max(lacking + taken, 1),
            abridge(missing, 3),
            _renaming_for({name: offered[name] for name in names["unused"]}, missing),
        )


def _described(path: Path, content: Any) -> dict[str, Any]:
    """The metadata of the runner's own export, or the class names that another tool saved beside its weights."""
    if path.suffix.lower() == ".safetensors":
        from safetensors import safe_open

        with safe_open(path, "pt") as file, suppress(ValueError, TypeError):
            return dict(json.loads((file.metadata() or {}).get("info", "{}")))
        return {}
    for key in ("classes", "class_names", "names"):
        found = content.get(key)
        if isinstance(found, Mapping):  # by each class's number, as an int or as text
            found = [found.get(number, found.get(str(number))) for number in range(len(found))]
        if isinstance(found, list | tuple) and all(isinstance(name, str) for name in found):
            return {"classes": list(found)}
    return {}


def _matched_inside(offered: dict[str, Tensor], wanted: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Match the names that differ only because a submodule was compiled or wrapped, on either side."""
    free = {_INNER_WRAPPERS.sub("", name): name for name in wanted if name not in offered}
    return {
        name if name in wanted else free.pop(_INNER_WRAPPERS.sub("", name), name): tensor
        for name, tensor in offered.items()
    }


def _unpack(path: Path) -> Any:
    try:
        if path.suffix.lower() == ".safetensors":
            from safetensors.torch import load_file

            return load_file(path)
        with torch.serialization.safe_globals([argparse.Namespace, PosixPath]):  # common, and only data
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and (found := re.search(r"GLOBAL (\S+)", str(error))):
            raise InputError(
                f"{path} holds a Python object ({found[1]}), and unpickling it could run code. If you trust the file, "
                "load it yourself and save only its state dict."
            ) from None
        reason = (
            os.strerror(error.errno or errno.ENOENT)  # safetensors gives no number
            if isinstance(error, FileNotFoundError | PermissionError)
            else "it is damaged, or no checkpoint"
        )
        raise InputError(
            f"Cannot read weights from {path}: {reason}. Give a .pt, .pth, .ckpt or .safetensors file."
        ) from None


def _unwrapped(name: str, wanted: Mapping[str, Tensor]) -> str:
    """Without the prefixes of DistributedDataParallel and torch.compile, unless the task itself has them."""
    while name not in wanted and _WRAPPERS.match(name):
        name = _WRAPPERS.sub("", name)
    return name


def _renamed(tensors: dict[str, Tensor], renamings: Sequence[str]) -> dict[str, Tensor]:
    """A name is changed by the first renaming that fits it."""
    pairs = [text.split("=") for text in renamings]
    for old, _ in pairs:
        if not any(name.startswith(old) for name in tensors):
            raise InputError(f"--rename: no name in the source starts with {old!r}. It has {abridge(tensors)}.")
    names = (next((new + name[len(old) :] for old, new in pairs if name.startswith(old)), name) for name in tensors)
    return dict(zip(names, tensors.values(), strict=True))


def _renaming_for(offered: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> str:
    """The one prefix, dropped or added, that would make the most weights fit."""
    votes: Counter[str] = Counter()
    for longer, shorter, form in ((offered, wanted, "{}="), (wanted, offered, "={}")):
        for name, tensor in longer.items():
            cuts = (dot.end() for dot in re.finditer(r"\.", name))
            votes.update(
                form.format(name[:c]) for c in cuts if name[c:] in shorter and shorter[name[c:]].shape == tensor.shape
            )
    if not votes:
        return "Change how the names start with --rename OLD=NEW, or choose another source."
    renaming, count = votes.most_common(1)[0]
    return f"{count} would load with --rename {shlex.quote(renaming)}"


def _pattern_for(name: str) -> str:
    layer = name.rpartition(".")[0]
    if name.startswith("head"):
        return "head.*"
    return re.escape(f"{layer}.") + ".*" if layer else re.escape(name) + "$"
