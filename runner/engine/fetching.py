"""Load one batch, with every sample's randomness fixed by the seed."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import Dataset, TensorDataset

from runner.engine import drawing, seeding
from runner.engine.batches import Order, Piece, Split
from runner.engine.task import Task
from runner.errors import RunFailedError, RunnerError


class Fetcher(Dataset[Any]):
    """Seeding three generators takes longer than a sample in memory does, so it is left out while nothing draws."""

    def __init__(self, split: Split, collate: Callable[[list[Any], int | None], Any], seed: int) -> None:
        self.split, self.collate, self.seed = split, collate, seed
        self._collate_may_draw = getattr(collate, "__func__", None) is not Task.collate
        self._draws: bool | None = True if split.generators else None  # None until a batch has been watched
        self._untouched: object = None
        self._watch = drawing.StateWatch()
        self._tensors = split.dataset.tensors if type(split.dataset) is TensorDataset else ()

    def fetch(self, order: Order) -> list[Piece]:
        if self._tensors and not self._collate_may_draw:  # the same batch, without taking it apart first
            return [Piece([t[torch.tensor(some)] for t in self._tensors], some, weight) for some, weight in order.parts]
        pieces = []
        for indices, weight in order.parts:
            samples = self._samples(indices, order.epoch)
            if self._collate_may_draw:
                seeding.seed_host(self.seed, "collate", -1 if order.step is None else order.step)
            pieces.append(Piece(self.collate(samples, order.step), indices, weight))
        return pieces

    def __getitem__(self, order: Order) -> list[Piece] | RunnerError:
        try:
            return self.fetch(order)
        except RunnerError as error:
            return error  # raised in a worker, its message would be buried in a traceback

    def _samples(self, indices: list[int], epoch: int) -> list[Any]:
        if self._draws is False:
            seeding.seed_host()
            with self._watch:
                samples = self._load(indices)
            if drawing.next_draws() == self._untouched and not self._watch.was_read:
                return samples
            self._draws = True  # only some samples do, so this batch is loaded again
        samples = [self._seeded(index, epoch) for index in indices]
        if self._draws is None:
            seeding.seed_host()
            self._draws, self._untouched = False, drawing.next_draws()
        return samples

    def _seeded(self, index: int, epoch: int) -> Any:
        parts = self.seed, self.split.name, epoch, index
        seeding.seed_host(*parts)
        seeding.seed_own(self.split.generators, *parts)
        if self._draws:
            return self._load([index])[0]
        with drawing.state_readers() as readers:
            (sample,) = self._load([index])
        after = drawing.next_draws()
        seeding.seed_host(*parts)
        if readers or after != drawing.next_draws():
            self._draws = True
        return sample

    def _load(self, indices: list[int]) -> list[Any]:
        dataset, samples = self.split.dataset, []
        try:
            for index in indices:
                samples.append(dataset[index])
        except RunnerError as error:
            raise RunFailedError(f"Sample {index} of the {self.split.name} split failed to load: {error}") from None
        except Exception as error:
            error.add_note(f"Sample {index} of the {self.split.name} split failed to load.")
            raise
        return samples
