"""Any code of the user's counts, and the text that a run records is the text that ran."""

import base64
import importlib
import json
import os
import pickle
import py_compile
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from types import ModuleType

import killer
import pytest

import runner
from runner.config.layers import read_layers
from runner.engine.code import refresh, tracker
from runner.engine.distributed.group import SINGLE_PROCESS
from runner.engine.loop import train_job
from runner.engine.resolve import resolve_config

TASK = """
import importlib, importlib.util, os, runpy, sys
from pathlib import Path
import torch, runner
HERE = Path(globals().get("__file__", "cell")).absolute().parent
{top}

class Mine(runner.Task):
    metric = "value"
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.ones(()))
        {init}
    def dataset(self, split):
        return [0.0, 1.0]
    def forward(self, batch):
        return {{"fit": self.w.square()}}
    def predict(self, batch):
        return [{{}} for _ in batch]
    def score(self, records):
        if not self.progress.step:  # the trial before training
            return {{"value": 0}}
        {late}
        return {{"value": {value}}}
"""
CONFIG = (
    "[task]\nname = mine.py:Mine\n[train]\nsteps = 2\nbatch_size = 2\n[eval]\nevery = off\n[tracking]\nmlflow = off\n"
)
OPTIMIZER = """
import torch
from rates import FACTOR
class Own(torch.optim.SGD):
    def __init__(self, params, lr: float = 0.1):
        super().__init__(params, lr * FACTOR)
"""
BY_PATH = (
    "spec = importlib.util.spec_from_file_location('any', HERE / 'lib/helper.py'); "
    "helper = importlib.util.module_from_spec(spec); spec.loader.exec_module(helper)"
)
COMPUTED = "helper = importlib.import_module('hel' + 'per')"


def task(top="", init="", late="", value="helper.VALUE"):
    return TASK.format(top=top, init=init, late=late, value=value)


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def value(*modify, **options):
    return runner.train(modify=modify, quiet=True, **options).best["value"]


def refusal(*modify):
    with pytest.raises(runner.InputError) as caught:
        runner.train(modify=modify, quiet=True)
    return str(caught.value)


def stored(name="code.zip"):
    (path,) = Path("runs").glob(f"*/artifacts/{name}")
    with zipfile.ZipFile(path) as archive:
        return {label: archive.read(label) for label in archive.namelist() if label != "modules.json"}


def forget_modules(folder):
    """As far as the user's modules go, the next call is that of a new process."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in ("lib", "pack") or str(vars(module).get("__file__")).startswith(str(folder)):
            del sys.modules[name]
    tracker.executed.clear()
    tracker.reusable.clear()


@pytest.fixture(autouse=True)
def folder(project, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.setattr("runner.store.provenance._packages", dict)  # listing them is half of a tiny run's time
    Path("config.ini").write_text(CONFIG)
    yield project.path
    forget_modules(project.path)


LAYOUTS = {
    "at the top": ("helper.py", task("import helper")),
    "lazily": ("helper.py", task(late="import helper")),
    "from a namespace package": ("lib/deep/helper.py", task(late="from lib.deep import helper")),
    "through sys.path": ("lib/helper.py", task("sys.path.append(str(HERE / 'lib')); import helper")),
    "through sys.path, late": ("lib/helper.py", task(late="sys.path.append(str(HERE / 'lib')); import helper")),
    "by a computed name": ("helper.py", task(COMPUTED)),
    "by a computed name, late": ("helper.py", task(late=COMPUTED)),
    "by its path": ("lib/helper.py", task(BY_PATH)),
    "by runpy, late": ("helper.py", task(value="runpy.run_path(str(HERE / 'helper.py'))['VALUE']")),
    "by exec": ("helper.py", task("exec((HERE / 'helper.py').read_text())", value="VALUE")),
}


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_edited_helper_is_noticed_and_runs(folder, monkeypatch, layout):
    monkeypatch.setattr(sys, "dont_write_bytecode", layout == "by its path")
    helper, source = LAYOUTS[layout]
    write({"mine.py": source, helper: "VALUE = 1", "unused.py": "X = 1"})
    assert value() == 1
    write({"unused.py": "X = 2", helper: "VALUE = 1  # the same"})
    assert value() == 1
    write({helper: "VALUE = 2"})
    assert "helper.py changed" in refusal()
    assert value(delete=True) == 2
    assert sorted(stored().values()) == sorted([source.encode(), b"VALUE = 2"])
    forget_modules(folder)
    assert value() == 2
    forget_modules(folder)
    write({helper: "VALUE = 3"})
    assert "helper.py changed" in refusal()


@pytest.mark.parametrize("key", ["optim/name=own.py:Own", "optim.backbone/name=own:Own"])
def test_an_optimizer_counts_with_a_built_in_task(project, key):
    write({"own.py": OPTIMIZER, "rates.py": "FACTOR = 1"})
    tiny = ["task/name=centernet", "data/root=shapes", "model/backbone=small", key]
    files = resolve_config(read_layers(["config.ini"], tiny)).task_files(set(sys.modules))
    assert [file.label for file in files] == ["own.py", "rates.py"]


def test_an_optimizer_counts_for_training_and_a_callback_never(project):
    watcher = "import runner, notes\nclass Watcher(runner.Callback): pass"
    write({"mine.py": task(value="1"), "other/mine.py": OPTIMIZER, "rates.py": "FACTOR = 1"})
    write({"watcher.py": watcher, "notes.py": "X = 1"})
    settings = ["optim/name=other/mine.py:Own", "callbacks/w=watcher.py:Watcher"]
    run = project.train(*settings)
    assert list(stored()) == ["mine.py", "2/mine.py", "rates.py"]
    write({"notes.py": "X = 2"})
    value(*settings)
    write({"rates.py": "FACTOR = 2", "other/mine.py": OPTIMIZER + "X = 1"})
    assert "2/mine.py changed and the code in rates.py changed" in refusal(*settings)
    assert "changed" not in project("eval", run["id"]).stderr


@pytest.mark.slow
def test_moved_added_and_removed_files():
    optional = "import helper\ntry: import extra as helper\nexcept ImportError: pass"
    write({"mine.py": task(optional), "helper.py": "VALUE = 1"})
    value()
    Path("helper.py").unlink()
    write({"helper/__init__.py": "VALUE = 1"})
    value()
    write({"helper/__init__.py": "VALUE = 2"})
    assert "helper.py changed" in refusal()
    write({"helper/__init__.py": "VALUE = 1", "extra.py": "VALUE = 5"})
    assert "extra.py is new" in refusal()
    assert (value(accept_changes=True), value(), value(delete=True)) == (5, 5, 5)
    Path("extra.py").unlink()
    assert "extra.py is gone" in refusal()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "name"),
    [
        ("at the top", "mine:Mine"),
        ("from a namespace package", "mine.py:Mine"),
        ("through sys.path", "mine:Mine"),
        ("through sys.path, late", "mine.py:Mine"),
        ("by a computed name", "mine.py:Mine"),
    ],
)
def test_two_projects_in_one_process(folder, monkeypatch, layout, name):
    helper, source = LAYOUTS[layout]
    for number in (1, 2):
        write({f"{number}/mine.py": source, f"{number}/{helper}": f"VALUE = {number}", f"{number}/config.ini": CONFIG})
    for number in (1, 2, 1):
        monkeypatch.chdir(folder / str(number))
        assert value(f"task/name={name}", delete=True) == number


@pytest.mark.slow
@pytest.mark.parametrize("how", ["import helper", COMPUTED])
def test_a_module_that_the_user_imported_and_reloads(folder, how):
    write({"mine.py": task(f"{how}\nVALUE = helper.VALUE", value="VALUE"), "helper.py": "VALUE = 1"})
    sys.path.insert(0, str(folder))
    helper = importlib.import_module("helper")
    write({"helper.py": "VALUE = 1 + 1"})
    assert value() == 2
    write({"helper.py": "VALUE = 3"})
    assert importlib.reload(helper).VALUE == 3
    assert "helper.py changed" in refusal()
    assert value(delete=True) == 3


@pytest.mark.parametrize(("change", "warns"), [("nothing", False), ("the file", True), ("the module", True)])
def test_importing_anew_is_mentioned_only_if_it_changes_something(folder, monkeypatch, caplog, change, warns):
    write({"mine.py": task("import helper"), "helper.py": "VALUE = 1"})  # after this process began, as in a notebook
    monkeypatch.setattr(sys, "meta_path", [f for f in sys.meta_path if "runner" not in type(f).__module__])
    sys.path.insert(0, str(folder))
    mine = importlib.import_module("mine")
    if change == "the file":
        write({"helper.py": "VALUE = 2"})
    elif change == "the module":
        mine.helper.VALUE = 3
    assert value(task=mine.Mine) == (2 if change == "the file" else 1)
    said = [message.partition(",")[0] for message in caplog.messages if "anew" in message]
    assert said == ["Importing helper anew"] * warns


@pytest.mark.slow
@pytest.mark.parametrize("imported_before", [False, True])
def test_stale_bytecode_is_not_run(folder, monkeypatch, imported_before):
    write({"mine.py": task("import helper"), "helper.py": "VALUE = 1"})
    py_compile.compile("helper.py", invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    then = Path("helper.py").stat()
    write({"helper.py": "VALUE = 2"})
    os.utime("helper.py", ns=(then.st_atime_ns, then.st_mtime_ns))
    if imported_before:
        monkeypatch.setattr(refresh, "predates_process", lambda _: True)
        monkeypatch.setattr(sys, "meta_path", [f for f in sys.meta_path if "runner" not in type(f).__module__])
        sys.path.insert(0, str(folder))
        assert importlib.import_module("helper").VALUE == 1
    assert value() == 2


def test_an_edit_after_the_import_is_neither_run_nor_recorded():
    edits = "(HERE / 'early.py').write_text('VALUE = 20')"
    source = task(
        "import early", edits, "(HERE / 'late.py').write_text('VALUE = 200'); import late", "early.VALUE + late.VALUE"
    )
    write({"mine.py": source, "early.py": "VALUE = 10", "late.py": "VALUE = 100"})
    assert value() == 110
    assert (stored()["early.py"], stored()["late.py"]) == (b"VALUE = 10", b"VALUE = 100")


@pytest.mark.parametrize("layout", ["by its path", "by exec"])
def test_a_file_that_is_run_by_its_path_stops_the_run_if_it_was_edited_meanwhile(layout):
    load = BY_PATH if layout == "by its path" else "exec((HERE / 'lib/helper.py').read_text())"
    edit = "(HERE / 'lib/helper.py').write_text('VALUE = 20')"
    write({"mine.py": task(load, late=f"{edit}; {load}", value="1"), "lib/helper.py": "VALUE = 1"})
    assert "other code than the run records" in refusal()


def test_a_rank_runs_the_recorded_code_and_records_late_imports(folder, monkeypatch):
    def as_a_new_process(job, stop, *_):
        write({"early.py": "VALUE = 20", "mine.py": "edited"})
        forget_modules(folder)
        return train_job(pickle.loads(pickle.dumps(job)), SINGLE_PROCESS, stop)

    monkeypatch.setattr("runner.launch.launcher.train_on_ranks", as_a_new_process)
    source = task("import early", late=COMPUTED, value="early.VALUE + helper.VALUE")
    write({"mine.py": source, "early.py": "VALUE = 10", "helper.py": "VALUE = 1"})
    assert value("system/processes=2") == 11
    assert list(json.loads(next(Path("runs").glob("*/run.json")).read_text())["code"]) == sorted(stored())
    assert stored()["helper.py"] == b"VALUE = 1"


@pytest.mark.slow
def test_a_late_import_is_remembered_through_a_kill_and_a_move(folder, monkeypatch):
    dies = f"{COMPUTED}; 'DIE' in os.environ and os.kill(os.getpid(), 9)"
    write({"a/mine.py": task(late=dies), "a/helper.py": "VALUE = 1"})
    write({"a/config.ini": CONFIG + "[save]\nevery = 1 step\n[log]\nscalars = 1 step\n"})
    assert killer.run(folder / "a", ["train"], environment={"DIE": "1"})[0] == -9
    monkeypatch.chdir(Path("a").rename("b").absolute())
    write({"helper.py": "VALUE = 2"})
    assert "helper.py changed" in refusal()
    write({"helper.py": "VALUE = 1"})
    assert value() == 1


def test_configs_that_are_resolved_together_keep_their_own_files():
    for name in "ab":
        write({f"{name}/mine.py": task("import helper"), f"{name}/helper.py": f"VALUE = {name!r}"})
    both = {name: resolve_config(read_layers(["config.ini"], [f"task/name={name}/mine.py:Mine"])) for name in "ab"}
    for name, resolved in both.items():
        for files in (resolved.task_files(set()), resolved.project_files()):
            assert [file.path for file in files] == [Path(name, one).absolute() for one in ("mine.py", "helper.py")]


@pytest.mark.slow
def test_the_code_of_a_teacher_counts():
    write({"old/mine.py": task("import helper"), "old/helper.py": "VALUE = 1", "helper.py": "VALUE = 10"})
    teacher = runner.train(modify=["task/name=old/mine.py:Mine"], root="teachers", quiet=True)
    loads = f"self.teacher = runner.load({str(teacher.dir)!r})"
    write({"mine.py": task("import helper", loads, value="helper.VALUE + self.teacher.score([])['value']")})
    assert (value(), value()) == (11, 11)
    write({"old/helper.py": "VALUE = 2"})
    assert "helper.py changed" in refusal()


@pytest.mark.parametrize("is_installed", [False, True])
def test_a_project_in_site_packages(folder, is_installed):
    site = folder / "site-packages"
    write({site / "pack/mine.py": task("from . import helper"), site / "pack/helper.py": "import dep\nVALUE = 1"})
    write({site / "dep.py": "X = 1", site / "pack/__init__.py": ""})
    if is_installed:
        for name, file in (("pack", "pack/mine.py"), ("dep", "dep.py")):
            write({site / f"{name}-1.dist-info/RECORD": f"{file},,", site / f"{name}-1.dist-info/METADATA": ""})
    sys.path.append(str(site))
    value("task/name=pack.mine:Mine")
    assert set(stored()) == {
        "pack/mine.py",
        "pack/__init__.py",
        "pack/helper.py",
        *([] if is_installed else ["dep.py"]),
    }
    write({site / "pack/helper.py": "VALUE = 2"})
    assert "pack/helper.py changed" in refusal("task/name=pack.mine:Mine")


def test_a_library_in_a_folder_on_the_path_is_not_the_users(folder):
    libraries = folder / "wheels"
    write({libraries / "lib/__init__.py": "X = 1", libraries / "lib-1.dist-info/RECORD": "lib/__init__.py,,"})
    write({libraries / "helper.py": "import lib\nVALUE = lib.X", "mine.py": task("import helper")})
    sys.path.append(str(libraries))
    assert value() == 1
    assert set(stored()) == {"mine.py", "helper.py"}


class Notebook:
    """A new `__main__`, whose cells have no file, and other names and line numbers each time."""

    def __init__(self, monkeypatch, *cells):
        self.main = ModuleType("__main__")
        monkeypatch.setitem(sys.modules, "__main__", self.main)
        self.run(*cells)

    def run(self, *cells):
        for cell in cells:
            name = base64.b16encode(os.urandom(4)).decode()
            exec(compile("\n" * len(vars(self.main)) + cell, f"<cell {name}>", "exec"), vars(self.main))


IN_MAIN = "task/name=__main__:Mine", "optim/name=__main__:Own"
CELLS = [
    "import dataclasses, functools, threading, typing, torch, runner",
    "class Pair(typing.NamedTuple):\n    a: int = 0\nclass Data(runner.Section):\n    size: int = 1",
    "SCALE = 2; TABLE = {'a': {1, 'x'}, 'b': torch.ones(2)}; seen = []; lock = threading.Lock()",
    "@dataclasses.dataclass\nclass Shift:\n    by: int = 0\nshift = Shift(by=1)",
    "@functools.cache\ndef scaled(x, power=1):\n    with lock: seen.append(x)\n    return x**power * SCALE + shift.by",
    "class Own(torch.optim.SGD):\n    def __init__(self, params, lr: float = 0.1): super().__init__(params, lr)",
    task(value="scaled(len(TABLE)) + Pair().a + 0 * Data().size"),
]


@pytest.mark.slow
def test_a_notebook_is_hashed_as_it_is_in_memory(project, monkeypatch):
    notebook = Notebook(monkeypatch, *CELLS)
    assert value(*IN_MAIN) == 5
    notebook.run("unrelated = 1", CELLS[-1])
    assert value(*IN_MAIN) == 5
    (run,) = project.json("ls")
    assert "changed" not in project("eval", run["id"]).stderr
    assert "notebook" in project.refuses("train", "--code-of", run["id"])
    reworded = [cell.replace("    with lock:", "    'Words.'\n    # more\n    with lock:\n       ") for cell in CELLS]
    Notebook(monkeypatch, "other = 1", *reworded)
    assert value(*IN_MAIN) == 5
    edits = {"SCALE = 2": "SCALE = 3", "ones": "zeros", "by=1": "by=2", "power=1": "power=2", "x**power": "x*power"}
    for old, new in (edits | {"params, lr)": "params, -lr)", ".square()": ".abs()"}).items():
        Notebook(monkeypatch, *(cell.replace(old, new) for cell in CELLS))
        assert "__main__ changed" in refusal(*IN_MAIN), old


@pytest.mark.slow
def test_the_draws_of_a_notebooks_generators_and_transforms_are_no_edit(monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    cells = [
        "import random, albumentations as A, numpy as np, torch, runner",
        "generators = np.random.default_rng(), np.random.RandomState(), random.Random(), torch.Generator()",
        "augment = A.Compose([A.HorizontalFlip(), A.OneOf([A.RandomBrightnessContrast(), A.GaussNoise()], p=1)])",
        task(value="len(generators) + len(augment)"),
    ]
    look = "augment(image=np.ones((8, 8, 3), 'uint8')); generators[0].random(); torch.rand(1, generator=generators[3])"
    notebook = Notebook(monkeypatch, *cells)
    assert value(IN_MAIN[0]) == 6
    notebook.run(look)
    assert value(IN_MAIN[0]) == 6
    Notebook(monkeypatch, *cells)
    assert value(IN_MAIN[0]) == 6
    Notebook(monkeypatch, *(cell.replace("Flip()", "Flip(p=0.1)") for cell in cells))
    assert "__main__ changed" in refusal(IN_MAIN[0])


def test_a_notebook_that_holds_parts_of_an_edited_file_is_refused(folder, monkeypatch):
    write({"mine.py": task("import helper").replace("super()", "super(Mine, self)"), "helper.py": "VALUE = 1"})
    sys.path.insert(0, str(folder))
    monkeypatch.setattr(sys, "meta_path", [f for f in sys.meta_path if "runner" not in type(f).__module__])
    cell = "import mine\nclass Mine(mine.Mine): pass"
    notebook = Notebook(monkeypatch, cell)
    assert value(IN_MAIN[0]) == 1
    write({"mine.py": task("import helper", value="helper.VALUE + 1")})
    assert "Run the imports and the definition of Mine again" in refusal(IN_MAIN[0])
    assert "Run the imports" in refusal(IN_MAIN[0])
    notebook.run(cell)
    assert "mine.py changed" in refusal(IN_MAIN[0])
    assert value(IN_MAIN[0], delete=True) == 2
    write({"helper.py": "VALUE = 2"})
    assert "Run the imports" in refusal(IN_MAIN[0])


def test_a_script_is_recorded_as_python_read_it(folder, monkeypatch):
    def run(ending):
        write({"train.py": task(value="1") + ending})
        main = Notebook(monkeypatch).main
        main.__file__, main.train = str(folder / "train.py"), lambda: value(IN_MAIN[0], delete=True)
        exec(compile(Path("train.py").read_text(), main.__file__, "exec"), vars(main))

    run("train(); Path(__file__).write_text('X = 1'); train()")
    assert stored()["train.py"].endswith(b"; train()")
    with pytest.raises(runner.InputError, match="has been edited since Python began"):
        run("Path(__file__).write_text('X = 1'); train()")


@pytest.mark.slow
def test_code_is_stored_byte_for_byte(project):
    def git(*arguments):
        subprocess.run(["git", "-c", "user.name=a", "-c", "user.email=a@localhost", *arguments], check=True)

    write({"mine.py": task("import helper"), "helper.py": "VALUE = 0\n", "db.ini": "url = x://me:hunter2@host\n"})
    git("init", "-q")
    git("config", "diff.noprefix", "true")
    git("add", ".")
    git("commit", "-qm", "first")
    helper = '# coding: latin-1\r\nVALUE = len(f"é://{1}:{2}@host?token={3}")\r\n'.encode("latin-1")
    Path("helper.py").write_bytes(helper)
    write({"db.ini": "url = x://me:hunter2@host\nmore = 1\n"})
    run = project.train(flags=["--until", "1 step"])
    assert stored()["helper.py"] == helper
    diff = Path(run["dir"], "artifacts/git.diff")
    assert b"hunter2" not in diff.read_bytes()
    git("checkout", "-q", ".")
    assert project.train(flags=["--code-of", run["dir"], "--root", "again"])["best"]["value"] == 20
    assert project.train(flags=["--accept-changes"])["best"]["value"] == 0
    assert stored("code-before-2.zip")["helper.py"] == helper
    git("apply", "--whitespace=nowarn", str(diff))
    assert Path("helper.py").read_bytes() == helper


def test_code_that_the_first_release_masked_is_not_run(project):
    write({"mine.py": task(value="len('x://me:pw@host')")})
    run = project.train()
    with zipfile.ZipFile(Path(run["dir"], "artifacts/code.zip"), "w") as archive:
        archive.writestr("modules.json", json.dumps({"mine.py": ["mine", str(Path("mine.py").absolute())]}))
        archive.writestr("mine.py", task(value="len('x://me:***@host')"))
    assert "masked" in project.refuses("train", "--code-of", run["id"])
    assert project.train() == run


def test_a_run_of_the_first_release_knows_fewer_files(project):
    write({"mine.py": task("import helper"), "helper.py": "VALUE = 1", "own.py": OPTIMIZER, "rates.py": "FACTOR = 1"})
    run = project.train("optim/name=own.py:Own")
    path = Path(run["dir"], "run.json")
    record = json.loads(path.read_text())
    del record["code"]["own.py"], record["code"]["rates.py"], record["attempts"][0]["code"]
    path.write_text(json.dumps(record))
    shutil.rmtree(Path(run["dir"], "artifacts"))
    assert value("optim/name=own.py:Own") == 1
    Path("helper.py").unlink()
    write({"helper/__init__.py": "VALUE = 2"})
    assert "helper.py changed" in refusal("optim/name=own.py:Own")
