"""Read what a launcher such as torchrun says in the environment, and work out what it leaves unsaid."""

import os
import socket
from collections.abc import Callable
from typing import Any

import torch

from runner.errors import InputError


def is_launched() -> bool:
    """Whether a launcher started this process as one of a group."""
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))


def check() -> None:
    """Refuse variables with which the ranks could never meet."""
    for name in ("RANK", "WORLD_SIZE", "MASTER_PORT", "LOCAL_RANK", "LOCAL_WORLD_SIZE"):
        if not os.environ.get(name, "0").strip().isdecimal():
            raise InputError(f"The launcher's {name} is {os.environ[name]!r}. It should be a whole number.")
    if int(os.environ["RANK"]) >= int(os.environ["WORLD_SIZE"]):
        raise InputError(
            f"The launcher's RANK is {os.environ['RANK']}, but its WORLD_SIZE is {os.environ['WORLD_SIZE']}. "
            "Ranks count from 0."
        )


def local_rank(rank: int, all_gather: Callable[[Any], list[Any]]) -> int:
    """Which of the GPUs that it sees `rank` takes. Every rank must call this, with its group's `all_gather`.

    That is LOCAL_RANK. Where the launcher sets none, the ranks that see the same GPUs are numbered in order. The
    result is put into the environment, as torchrun would have done.
    """
    own = None if "LOCAL_RANK" in os.environ else (socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES"))
    places = all_gather(own)
    if own is not None and places.count(own) > 1 and torch.cuda.is_available() and torch.cuda.device_count() == 1:
        # A scheduler may give each rank a GPU of its own, and call each of them number 0.
        own = own[0], str(torch.cuda.get_device_properties(0).uuid)
    places = all_gather(own)
    if own is not None:
        os.environ["LOCAL_RANK"] = str(places[:rank].count(own))
        os.environ["LOCAL_WORLD_SIZE"] = str(places.count(own))
    return int(os.environ["LOCAL_RANK"])


def require_processes(wanted: int | str, world_size: int) -> None:
    """Refuse a `wanted` number in `system/processes` that is neither the launcher's `world_size` nor this machine's."""
    if wanted not in ("auto", world_size, int(os.environ.get("LOCAL_WORLD_SIZE", world_size))):
        raise InputError(
            f"system/processes is {wanted}, but a launcher has set WORLD_SIZE={world_size}. Add "
            "-m system/processes=auto to go by the launcher, or unset WORLD_SIZE to let the runner start the processes."
        )
