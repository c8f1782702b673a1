"""A finetune says, even under -q, when it starts from less or other than the user may think."""

from pathlib import Path

import pytest
import torch
from checks import assert_identical, load, weights

NAMED = """
from toys import Data, Toy

class Named(Toy):
    def __init__(self, data: Data, info: dict, names: tuple[str, ...] = ("cat", "dog")):
        super().__init__(data)

    @classmethod
    def describe(cls, names):
        return {"classes": list(names)}
"""
QUICK = ["-q", "-m", "tracking/mlflow=off", "train/steps=1"]


def finetune(project, source, *arguments):
    return project("finetune", "--from", source, *QUICK, *arguments).stderr


def first_weights(project):
    return load(Path(project.json("ls")[0]["dir"], "checkpoints/step-00000000.pt"))["model"]


@pytest.mark.slow
@pytest.mark.parametrize("wrapped", ["backbone._orig_mod.", "backbone.module.", "module.backbone._orig_mod.module."])
def test_a_submodule_that_was_compiled_or_wrapped_loads(project, wrapped):
    source = weights(project.train())
    torch.save({name.replace("backbone.", wrapped): tensor for name, tensor in source.items()}, "theirs.pt")
    assert finetune(project, "theirs.pt") == ""
    assert_identical(first_weights(project), source)


@pytest.mark.slow
def test_most_weights_missing_is_a_warning_with_the_renaming(project):
    source = weights(project.train())
    torch.save({name.replace("backbone.", "net.backbone."): tensor for name, tensor in source.items()}, "theirs.pt")
    message = finetune(project, "theirs.pt")
    assert "Most weights did not load" in message and "--rename net.=" in message
    assert finetune(project, "theirs.pt", "--rename", "net.=") == ""
    assert finetune(project, "theirs.pt", "--ignore", "backbone") == ""


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["run", "best.pt", "export", "names", "bare"])
def test_a_head_for_other_classes_is_a_warning_whatever_the_source(project, kind):
    Path("named.py").write_text(NAMED)
    task = "task/name=named.py:Named"
    run = project.train(task)
    source = {"run": run["id"], "export": "a.safetensors"}.get(kind, "a.pt")
    if kind == "export":
        project("export", run["id"], "-o", source)
    elif kind != "run":
        named = {"state_dict": weights(run), "names": {1: "dog", 0: "cat"}}
        torch.save({"best.pt": load(run["best"]["path"]), "names": named, "bare": weights(run)}[kind], source)
    says = "does not say which classes" if kind == "bare" else "other classes (cat, dog)"
    assert says in finetune(project, source, task, "task/names=dog cat", "--ignore", "backbone.0.bias")
    assert finetune(project, source, task, "task/names=dog cat", "--ignore", "head.*") == ""
    assert bool(finetune(project, source, task)) == (kind == "bare")
