"""A data set's generators are seeded wherever they are, or the runner says that the run is not exact."""

import collections
import copy
import functools
import itertools
import os
import random
import sys
import threading
import time
import types

import numpy as np
import pytest
import scipy.stats
import torch
from PIL import Image
from torch import nn
from torch.utils.data import ConcatDataset, StackDataset, Subset, random_split

import runner
from runner.engine import seeding
from runner.engine.loading.datasets import open_split
from runner.engine.loading.loader import Fetcher, load_batches
from runner.engine.loading.sampler import BatchIndices
from runner.engine.randomness import search
from runner.engine.randomness.digest import digest

SIZE = 12
unseeded = np.random.default_rng


class Drawn(torch.utils.data.Dataset):
    """Each sample is what `draw` makes of `held`."""

    def __init__(self, held, draw=lambda held: held(), size=SIZE):
        self.held, self.draw, self.size, self.loads = held, draw, size, 0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.loads += 1
        return self.draw(self.held)


class Listing(runner.Task):
    def __init__(self, data):
        super().__init__()
        self.data = data

    def dataset(self, split):
        return self.data


def loaded(dataset, order=range(SIZE), workers=0, task=Listing):
    """The samples by index, when they are loaded one a batch in this order."""
    task = task(dataset)
    fetcher = Fetcher(open_split(task, "train", 7), task.collate, 7)
    batches = [BatchIndices(index, 0, [([index], 1)]) for index in order]
    with load_batches(fetcher, batches, workers, False) as stream:
        return {one.indices[0]: digest(one.batch) for (one,) in stream}


def assert_exact(make, caplog, **options):
    """A fresh copy, loaded backwards as after a pause, gives the same samples, which are not all alike."""
    first = loaded(make(), **options)
    assert first == loaded(make(), reversed(range(SIZE)), **options)
    assert len(set(first.values())) > 1
    assert not caplog.records


def buried(value, depth=40):
    return functools.reduce(lambda inner, _: types.SimpleNamespace(inner=inner), range(depth), value)


def dug_up(value):
    while isinstance(value, types.SimpleNamespace):
        value = value.inner
    return value


class Slotted:
    __slots__ = "__rng", "empty"

    def __init__(self):
        self.__rng = random.Random()

    def __call__(self):
        return self.__rng.random()

    def __getattr__(self, name):
        if name == "__dict__":
            raise AttributeError(name)
        raise KeyError(name)


class Noise(nn.Module):
    def __init__(self, scale=1):
        super().__init__()
        self.generator, self.scale = torch.Generator().manual_seed(random.SystemRandom().getrandbits(32)), scale

    def forward(self, x):
        return x + self.scale * torch.rand((), generator=self.generator)


class Lazy:
    rng = process = None

    def __call__(self):
        if self.process != os.getpid():
            self.rng, self.process = unseeded(), os.getpid()
        return self.rng.random()


def from_source(source):
    """The function `draw` of a user's module, which imports a fresh `helpers`."""
    helpers = sys.modules["drawing_helpers"] = types.ModuleType("drawing_helpers")
    helpers.rng, names = unseeded(), {"__name__": "mine", "unseeded": unseeded, "functools": functools}
    exec(source, names)
    return names["draw"]


def closure():
    rng = unseeded()
    return lambda: rng.random()


def frozen(state):
    distribution = scipy.stats.norm(1, 2)
    distribution.random_state = state
    return distribution.rvs


def local():
    storage = threading.local()
    return Drawn(buried(storage), lambda held: vars(dug_up(held)).setdefault("rng", unseeded()).random())


HIDDEN = {
    "deep": lambda: Drawn(buried(unseeded()), lambda held: dug_up(held).random()),
    "long list": lambda: Drawn([*range(100_000), unseeded()], lambda held: held[-1].random()),
    "many records": lambda: Drawn([{"rng": unseeded()} for _ in range(100)], lambda held: held[80]["rng"].random()),
    "long dict": lambda: Drawn({n: n for n in range(99)} | {99: unseeded()}, lambda held: held[99].random()),
    "set": lambda: Drawn({Noise(1), Noise(2)}, lambda held: sum(noise(0) for noise in held)),
    "deque": lambda: Drawn(collections.deque([unseeded()]), lambda held: held[0].random()),
    "slots": lambda: Drawn(Slotted()),
    "partial": lambda: Drawn(functools.partial(lambda rng: rng.random(), rng=unseeded())),
    "closure": lambda: Drawn(closure()),
    "numpy's method": lambda: Drawn(unseeded().normal),
    "python's method": lambda: Drawn(random.Random().random),
    "default": lambda: Drawn(from_source("def draw(rng=unseeded()): return rng.random()")),
    "class attribute": lambda: Drawn(type("Mine", (), {"rng": unseeded()})(), lambda held: held.rng.random()),
    "global": lambda: Drawn(from_source("rng = unseeded()\ndef one(): return rng.random()\ndef draw(): return one()")),
    "module": lambda: Drawn(from_source("import drawing_helpers as h\ndef draw(): return h.rng.random()")),
    "inner import": lambda: Drawn(from_source("def draw():\n from drawing_helpers import rng\n return rng.random()")),
    "cached": lambda: Drawn(from_source("rng = functools.cache(lambda: unseeded())\ndraw = lambda: rng().random()")),
    "children": lambda: Drawn(nn.Sequential(nn.Sequential(nn.Sequential(Noise()))), lambda held: held(0)),
    "lazy": lambda: Drawn(Lazy()),
    "thread-local": local,
    "bit generator": lambda: Drawn(np.random.Philox(), lambda held: np.random.Generator(held).random()),
    "legacy on PCG": lambda: Drawn(np.random.RandomState(np.random.PCG64()).randn),
    "scipy": lambda: Drawn(frozen(unseeded())),
    "concat": lambda: ConcatDataset([Drawn(Lazy() if n % 2 else closure(), size=1) for n in range(200)]),
    "split": lambda: random_split(ConcatDataset([Subset(Drawn(closure()), range(SIZE))] * 2), [0.5, 0.5])[0],
    "stack": lambda: StackDataset(a=Drawn(closure()), b=Subset(ConcatDataset([Drawn(Lazy())]), range(SIZE))),
    "marked": lambda: runner.deterministic(Drawn(closure())),
}


@pytest.fixture(autouse=True)
def no_helpers_left():
    yield
    sys.modules.pop("drawing_helpers", None)


@pytest.mark.parametrize("place", HIDDEN)
def test_a_generator_is_seeded_wherever_it_is(place, caplog):
    def make():
        seeding.seed_host(0)
        return HIDDEN[place]()

    assert_exact(make, caplog)


@pytest.mark.slow
def test_a_generator_that_each_worker_makes_for_itself_is_seeded():
    task = Listing(Drawn(Lazy()))
    fetcher = Fetcher(open_split(task, "train", 7), task.collate, 7)
    batches = [BatchIndices(index, 0, [([index], 1)]) for index in range(50)]
    results = []
    for workers in (0, 2):
        with load_batches(
            fetcher, [one._replace(epoch=1, micro_batches=[([1], 1)]) for one in batches], workers, False
        ) as stream:
            results += [one.batch.item() for (one,) in stream]
    assert len(set(results)) == 1


def test_a_generator_in_collate_is_seeded(caplog):
    class Mixing(Listing):
        def collate(self, samples, step):
            self.rng = getattr(self, "rng", None) or unseeded()
            return samples[0] + self.rng.random()

    assert_exact(lambda: list(range(SIZE)), caplog, task=Mixing)


def as_released(dataset):
    """Only the global generators and the near ones are seeded, and each sample is loaded once."""
    generators, samples = seeding.find_generators(dataset), {}
    for index in range(SIZE):
        seeding.seed_host(7, "train", 0, index)
        seeding.seed_generators(generators, 7, "train", 0, index)
        samples[index] = digest(torch.utils.data.default_collate([dataset[index]]))
    return samples


def fixed_table():
    rng = np.random.default_rng(0)
    return Drawn(functools.cache(lambda: rng.random()), lambda held: held() + random.random())


def shared_state():
    near = unseeded()
    return Drawn([near, np.random.Generator(near.bit_generator).random], lambda held: held[1]())


def reseeded(holder):
    holder.inner = np.random.default_rng(random.getrandbits(32))
    return holder.inner.random()


WERE_EXACT = {
    "unused before a near one": lambda: Drawn([closure(), buried(unseeded()), unseeded()], lambda h: h[2].random()),
    "global methods": lambda: Drawn([random.random, np.random.rand], lambda held: held[0]() + held[1]()),
    "torch's global": lambda: Drawn(buried(torch.default_generator), lambda h: torch.rand((), generator=dug_up(h))),
    "scipy's global": lambda: Drawn(scipy.stats.norm().rvs),
    "scipy's global, near": lambda: Drawn(scipy.stats.norm(), lambda held: held.rvs()),
    "shared bit generator": shared_state,
    "table at the first load": fixed_table,
    "only copied": lambda: Drawn(buried(random.Random(3)), lambda h: copy.copy(dug_up(h)).random() + random.random()),
    "made for each sample": lambda: Drawn(types.SimpleNamespace(), reseeded),
}


@pytest.mark.parametrize("case", WERE_EXACT)
def test_samples_that_were_exact_stay_as_they_were(case, caplog):
    assert loaded(WERE_EXACT[case]()) == as_released(WERE_EXACT[case]())
    assert not caplog.records


class Cached(Drawn):
    def __getitem__(self, index):
        if index not in self.held:
            self.held[index] = random.random()
        return self.held[index]


class Consumed(Drawn):
    def __getitem__(self, index):
        return self.held.pop(index)


class Late(Drawn):
    def __getitem__(self, index):
        return self.held() if index == 40 else 0.0


INEXACT = {
    "made in __getitem__": (lambda: Drawn(lambda: unseeded().random()), "without a seed"),
    "a flip": (lambda: Drawn(lambda: unseeded().random() < 0.5, size=32), "without a seed"),
    "clock": (lambda: Drawn(time.perf_counter_ns), "clock"),
    "counter": (lambda: Drawn(itertools.count().__next__), "count its calls"),
    "in place": (lambda: Drawn(torch.zeros(2), lambda held: held.add_(1)), "in place"),
    "system": (lambda: Drawn(random.SystemRandom().random), "SystemRandom (at .held.__self__)"),
    "cache": (lambda: Cached({}), "cached"),
    "consumed": (lambda: Consumed(dict.fromkeys(range(SIZE), 0)), "KeyError"),
    "late": (lambda: Late(Lazy(), size=70), "too late"),
    "too many": (lambda: Drawn([np.random.SFC64(0) for _ in range(1001)], len), "too many"),
}


@pytest.mark.parametrize("case", INEXACT)
def test_what_cannot_be_made_exact_is_said_once(case, caplog):
    make, reason = INEXACT[case]
    dataset = make()
    assert len(loaded(dataset, range(len(dataset)))) == len(dataset)
    (record,) = caplog.records
    assert record.levelname == "WARNING" and "exact" in record.message and reason in record.message


def test_a_collate_that_cannot_be_made_exact_is_reported(caplog):
    class Mixing(Listing):
        def collate(self, samples, step):
            return unseeded().random()

    loaded(list(range(SIZE)), task=Mixing)
    assert ["collate" in record.message for record in caplog.records] == [True]


def test_the_check_repeats_few_loads_and_fewer_if_they_are_slow(monkeypatch):
    quick, slow = Drawn(random.random, size=300), Drawn(random.random, size=300)
    loaded(quick, range(300))
    monkeypatch.setattr(time, "monotonic", itertools.count(step=10).__next__)
    loaded(slow, range(300))
    assert (quick.loads, slow.loads) == (300 + 32 + 2, 300 + 5)


def test_the_search_walks_neither_all_the_data_nor_a_library():
    records = [{"boxes": [[n]]} for n in range(100_000)]
    found = search.Search()(Drawn([records, np, torch, scipy.stats, torch.nn.functional.relu, closure()]))
    assert [held.path for held in found.generators] == [".held[5].rng"]
    assert found.visited < search.MOST_RECORDS + 100


def test_a_digest_goes_by_contents():
    def samples(value):
        tensor = torch.tensor([[value, 2.0]])
        return [
            *(tensor, tensor.bfloat16().T, tensor.to_sparse(), tensor[0, 0], tensor.expand(3, 2), tensor.numpy()),
            *(Image.new("L", (2, 2), value), {"a": {value}}, buried(value, 3), np.array([[value], None], object)),
        ]

    assert list(map(digest, samples(1))) == list(map(digest, samples(1)))
    assert all(digest(one) != digest(other) for one, other in zip(samples(1), samples(3), strict=True))
