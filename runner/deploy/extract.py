"""`runner extract`: a task's features of a split, one row for each sample, written as they come."""

import json
import logging
import math
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from numpy.typing import NDArray

from runner import logs
from runner.config.intervals import Interval
from runner.config.settings import Settings
from runner.engine.devices import Placement, choose_placement, kernel_choice
from runner.engine.distributed.group import SINGLE_PROCESS, Group
from runner.engine.loading.datasets import Split
from runner.engine.loading.loader import Fetcher, MicroBatch, load_batches
from runner.engine.loading.sampler import evaluation_indices
from runner.engine.randomness.tasks import seed_task
from runner.engine.task import defines
from runner.engine.tensors import to_device
from runner.engine.trained import Trained, rebuild
from runner.errors import InputError, RunFailedError
from runner.store.directory import RunDirectory
from runner.system import atomic, signals
from runner.system.heartbeat import Heartbeat
from runner.system.watchdog import WaitAbandoned

ROW_TYPE = np.dtype("<f4")


@dataclass(frozen=True)
class Extraction:
    """The `Work` of one rank in an extraction: what it needs to load the model again."""

    checkpoint: Path
    run: RunDirectory | None
    settings: Settings
    split: str
    output: Path
    logging: logs.Logging
    reports: Path
    timeout: Interval

    def perform(self, group: Group, stop: signals.StopRequest) -> int:
        """Embed this rank's batches, in `group`. A signal that `stop` catches ends it with an error."""
        with logs.muted(logging.WARNING):
            trained = rebuild(self.checkpoint, self.run, self.settings, trust=True)
            split = trained.open(self.split, "embedding_dataset")
        with kernel_choice(True) if trained.config.system.deterministic else nullcontext():
            _write(trained, split, self.output, trained.placed(group.local_rank), group, stop)
        return 0


def extract(trained: Trained, split_name: str, output: Path) -> dict[str, Any]:
    """Write the `trained` task's features of the split called `split_name` to `output`, and return a summary.

    Beside the features go `FILE.names.txt`, with a line for each row, and `FILE.json`, with their shape.
    """
    if output.suffix not in (".npy", ".bin"):
        raise InputError(f"--output {output} should end in .npy or .bin.")
    if not defines(type(trained.task), "embed"):
        raise InputError(f"{type(trained.task).__name__} has no `embed(batch)` method, and so no features to extract.")
    split = trained.open(split_name, "embedding_dataset")
    names = trained.task.sample_names(split_name)
    if names is not None and len(names) != split.size:
        raise InputError(f"The task's sample_names gives {len(names)} names for {split.size} samples. Give one each.")
    placement = choose_placement(trained.config.system, "auto")
    with signals.catching() as stop:
        if placement.processes == 1:
            _write(trained, split, output, trained.placed(), SINGLE_PROCESS, stop)
        else:
            from runner.engine.distributed.spawn import run_on_ranks  # the elastic launcher is slow to import

            with tempfile.TemporaryDirectory() as reports:
                timeout = trained.config.system.collective_timeout
                work = Extraction(
                    trained.path,
                    trained.run,
                    trained.settings,
                    split_name,
                    output,
                    logs.Logging(),
                    Path(reports),
                    timeout,
                )
                run_on_ranks(work, placement, stop)
    with atomic.replacing(names_file := _beside(output, ".names.txt")) as file:
        for name in range(split.size) if names is None else names:
            file.write(" ".join(str(name).splitlines()).encode(errors="backslashreplace") + b"\n")
    return dict(json.loads(_beside(output, ".json").read_bytes()), path=output, names=names_file)


def _beside(output: Path, ending: str) -> Path:
    return output.with_name(output.name + ending)


def _write(
    trained: Trained, split: Split, output: Path, placement: Placement, group: Group, stop: signals.StopRequest
) -> None:
    with ExitStack() as stack:
        file: IO[bytes] | None = stack.enter_context(atomic.replacing(output)) if group.is_main else None
        shape: tuple[int, ...] = ()
        heartbeat = Heartbeat(f"Extracting {split.name}", "samples", split.size)
        for rows in _rows(trained, split, placement, group, stop):
            assert file
            if not shape:
                shape = (split.size, *rows.shape[1:])
                if output.suffix == ".npy":
                    np.lib.format.write_array_header_1_0(
                        file, {"descr": ROW_TYPE.str, "fortran_order": False, "shape": shape}
                    )
            elif rows.shape[1:] != shape[1:]:
                raise InputError(
                    f"The task's embed gave rows of {shape[1:]} and of {rows.shape[1:]}. Keep to one shape."
                )
            file.write(rows.tobytes())
            heartbeat.add(len(rows))
    if group.is_main:
        described = {"split": split.name, "step": trained.state["step"], "shape": shape, "dtype": "float32"}
        atomic.write_json(_beside(output, ".json"), described)


def _rows(
    trained: Trained, split: Split, placement: Placement, group: Group, stop: signals.StopRequest
) -> Iterator[NDArray[np.float32]]:
    """On rank 0, each batch's features in order. The ranks hand theirs in after each batch, so memory stays flat."""
    task, config, device = trained.task, trained.config, placement.device(group.local_rank)
    size = config.eval.batch_size or math.ceil(config.train.batch_size / config.train.accumulate)
    indices = evaluation_indices(split.size, size, None, group.rank, group.world_size)
    fetcher = Fetcher(split, task.collate, config.train.seed)
    with load_batches(fetcher, indices, placement.workers, False, config.system.load_timeout) as stream:
        for _ in range(math.ceil(split.size / size / group.world_size)):
            micro_batches: list[MicroBatch] = []
            number = stop.number
            try:
                micro_batches = [] if number else next(stream, [])
            except WaitAbandoned as abandoned:
                number = abandoned.number
            if group.all_reduce_max(number)[0]:
                raise RunFailedError("The extraction was stopped, and nothing was written.")
            rows = None
            for micro_batch in micro_batches:
                seed_task(task, config.train.seed, "evaluate", micro_batch.indices[0], device=device)
                with torch.no_grad(), placement.autocast():
                    features = task.embed(to_device(micro_batch.batch, device))
                if not isinstance(features, torch.Tensor) or features.shape[:1] != (len(micro_batch.indices),):
                    raise InputError("The task's embed must return a tensor with one row for each sample of the batch.")
                rows = features.float().cpu().numpy().astype(ROW_TYPE)
            yield from (part for part in group.gather(rows) if part is not None)
