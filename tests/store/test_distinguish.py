"""The settings and the names of data that tell runs apart."""

import pytest

from runner.store.distinguish import labels, telling_settings
from runner.store.naming import data_name, data_names
from runner.store.record import Best, Record


def config(task="centernet", sweep=None, **settings):
    made = {"task": {"name": task}, "run": {"sweep": sweep}, "eval": {"limit": None}}
    for name, value in settings.items():
        section, key = name.split("_", 1)
        made.setdefault(section, {})[key] = value
    return made


def scored(root, digest="a", samples=5):
    record = Record("id", config(data_root=root), {}, {} if ":" in root else {"data/root": "/home/me/pets"})
    record.best, record.fingerprints = Best("map", "max", 0.5, 1, {}, digest, []), {"val": {"samples": samples}}
    return record


def test_what_a_sweep_varied_comes_before_all_that_differs_more():
    others = [config(optim_lr=0.1, **{f"model_{key}": number for key in "abcdefghij"}) for number in range(5)]
    points = [other | config(sweep="s", optim_lr=lr) for other in others[:1] for lr in (0.2, 0.3)]
    telling, rest = telling_settings([*others, *points])
    assert (telling, len(rest)) == (["optim/lr", "model/a"], 9)


def test_a_setting_that_only_one_task_has_tells_nothing():
    configs = [config(model_stride=4, optim_lr=1), config(model_stride=4, optim_lr=2), config("classify", optim_lr=1)]
    assert telling_settings(configs, ["task/name"]) == (["optim/lr"], [])


def test_a_label_has_what_is_unusual_or_swept():
    usual = {"optim_lr": 0.1, "optim_name": "adamw", "data_root": "a"}
    changes = [{}, {"optim_name": "sgd"}, {"data_root": "b"}, {"sweep": "s"}, {"sweep": "s", "optim_lr": 0.2}]
    configs = [config(**usual | change) for change in changes]
    assert labels([*configs, config("classify", optim_lr=3)]) == ["", "optim/name=sgd", "", "lr=0.1", "lr=0.2", ""]


@pytest.mark.parametrize(
    ("root", "name"),
    [
        ("../sets/bccd/", "bccd"),
        (".", "pets"),
        ("cones/data.yaml", "cones"),
        ("coco/annotations/val.json", "coco"),
        ("$DATA/voc", "voc"),
        ("generated:shapes", "generated:shapes"),
        ("https://me:***@sets.invalid/v2/cats.zip?token=***", "cats.zip"),
    ],
)
def test_data_is_named_after_its_folder(root, name):
    assert data_name(scored(root)) == name


def test_different_data_never_shares_a_name():
    records = [
        scored("v1/cats", "a"),
        scored("v2/cats", "b"),
        scored("dogs", "c", 7),
        scored("dogs", "d"),
        scored("dogs", "e"),
    ]
    assert list(data_names(records).values()) == ["v1/cats", "v2/cats", "dogs (7 samples)", "dogs (d)", "dogs (e)"]
