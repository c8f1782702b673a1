"""Layers, types, the id, and files as people save them."""

import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from runner.config.intervals import Interval
from runner.config.layers import read_layers
from runner.config.values import as_text
from runner.engine.resolve import resolve_config
from runner.errors import InputError

KINDS = """
from __future__ import annotations
import enum
from pathlib import Path
from typing import Literal
import runner
from torch import nn

class Pool(enum.Enum):
    MAX = "max"
    MEAN = "mean"

class Model(runner.Section):
    depth: int = 2
    gain: float = 1
    later: float = runner.added(1)

class Kinds(runner.Task):
    def __init__(self, model: Model = Model(depth=3), text: str = "", words: list[str] = [], sizes=(1, 2),
                 rate: float | None = 0.5, flag=False, folder: Path = Path("data"), bits: Literal[8, 16] = 8,
                 pool: Pool = Pool.MAX, numLayers: int = 1, activation=nn.ReLU, extra: int = runner.added(7)):
        super().__init__()
        self.seen = dict(locals())

class Child(Kinds):
    def __init__(self, own: int = 0, **rest):
        super().__init__(flag=True, **rest)
"""


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    path = tmp_path_factory.mktemp("kinds") / "kinds.py"
    path.write_text(KINDS)
    return path


def resolve(kinds, *modify, files=(), name="Kinds"):
    return resolve_config(read_layers(files, [f"task/name={kinds}:{name}", *modify]))


def id_of(project, *arguments):
    return project("id", *arguments).stdout.strip()


def test_ids_are_pinned(project):
    """Users' runs are found by these hashes. A change here orphans them all."""
    assert id_of(project) == "929835201850"
    assert id_of(project, "-m", "task/name=centernet", "data/root=BCCD") == "b17541246584"


def test_later_layers_win_and_origins_are_told(project):
    Path("sub").mkdir()
    Path("sub/base.ini").write_text("[train]\nseed = 1\nclip = 1\naccumulate = 2\nbatch_size = 3")
    Path("sub/a.ini").write_text("[run]\nextends = ../config.ini, base.ini\n[train]\nseed = 2\nclip = 2")
    Path("b.yaml").write_text("train:\n  clip: 3\n  batch_size: 4\noptim: {lr: 1e-2}")
    merged = project.json("config", "-c", "sub/a.ini", "b.yaml", "-b", 6, "-m", "train/batch_size=5", "optim/lr=")
    expected = {"accumulate": (2, "sub/base.ini"), "seed": (2, "sub/a.ini"), "clip": (3, "b.yaml")}
    for key, (value, origin) in (expected | {"batch_size": (6, "--batch-size")}).items():
        assert (merged["config"]["train"][key], merged["origins"][f"train/{key}"]) == (value, origin)
    assert (merged["config"]["optim"]["lr"], merged["origins"]["optim/lr"]) == (0.001, "default")


def test_the_later_of_epochs_and_steps_wins(project):
    def length(*arguments):
        train = project.json("config", *arguments)["config"]["train"]
        return train["epochs"], train["steps"]

    assert length() == (None, 12)
    assert length("-e", 3) == (3, None)
    assert length("-m", "train/epochs=3", "-m", "train/steps=1e3") == (None, 1000)
    assert length("-m", "train/steps=") == (10, None)


@pytest.mark.parametrize(
    "same",
    [
        "optim/lr=5e-2",
        "OPTIM/LR= 0.050 ",
        "optim/name=AdamW",
        "task/width=16",
        "task/name=./toys.py:Toy",
        "train/precision=AUTO",
        "train/nonfinite=fail",
        "optim/no_decay=false",
        "callbacks/mine=toys.py:Tally",
        "log/parameters=head",
        "eval/metric=accuracy",
        "loss/class=1",
        "schedule/warmup=0 steps",
        *["run/name=x", "run/tags=a b", "save/keep=9", "log/scalars=off", "eval/every=1 min", "eval/first=yes"],
        *["eval/batch_size=2", "system/workers=2", "system/processes=2", "tracking/mlflow=http://127.0.0.1:1"],
    ],
)
def test_what_keeps_the_id(project, same):
    assert id_of(project, "-m", same) == id_of(project)


def test_what_changes_the_id(project):
    changes = ["train/seed=1", "optim/weight_decay=0.01", "task/version=2", "task/width=8", "data/noise=0.1"]
    changes += ["loss/size=2", "eval/mode=min", "eval/limit=5", "eval/patience=2", "train/precision=fp32"]
    ids = [id_of(project), *(id_of(project, "-m", change) for change in changes)]
    ids.append(id_of(project, "-m", "eval/patience=2", "eval/every=5 steps"))
    assert len(set(ids)) == len(ids)


def test_a_changed_default_changes_the_id_and_an_added_option_does_not(project):
    before, toys = id_of(project), Path("toys.py")
    source = toys.read_text()
    toys.write_text(source.replace("width: int = 16", "new: float = runner.added(1), width: int = 16"))
    assert id_of(project) == id_of(project, "-m", "task/new=1.0") == before
    assert id_of(project, "-m", "task/new=2") != before
    toys.write_text(source.replace("width: int = 16", "width: int = 17"))
    assert id_of(project) != before


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("text=no", "no"),
        ("text=695e0514", "695e0514"),
        ("text='a, b'", "a, b"),
        ("text=__import__('os')", "__import__('os')"),
        ("words=a b,c", ["a", "b", "c"]),
        (r"words='traffic light', x\.y", ["traffic light", r"x\.y"]),
        ('words=["a", "b c"]', ["a", "b c"]),
        ("sizes=(3, 4, 5)", (3, 4, 5)),
        ('sizes="3 4"', (3, 4)),
        ("rate=none", None),
        ("flag=Yes", True),
        ("bits=16", 16),
        ("numLayers=4", 4),
        ("extra=9", 9),
    ],
)
def test_the_signature_types_the_text(kinds, written, value):
    assert resolve(kinds, f"task/{written}").build({}).seen[written.partition("=")[0]] == value


def test_defaults_reach_a_task_however_it_is_built(kinds):
    made = resolve(kinds, "task/pool=MEAN")
    seen = made.build({}).seen
    assert (seen["model"].depth, seen["extra"], seen["pool"].value) == (3, 7, "mean")
    assert made.task_class().seen["extra"] == 7
    assert "activation" not in made.config.values["task"]
    child = resolve(kinds, "task/own=1", "task/bits=16", name="Child").build({}).seen
    assert (child["bits"], child["flag"]) == (16, True)


def test_paths_are_hashed_as_written_and_expanded_when_used(kinds, monkeypatch):
    assert resolve(kinds, "task/folder=./x/").config.id == resolve(kinds, "task/folder=x").config.id
    assert resolve(kinds, "task/folder=x").build({}).seen["folder"] == Path.cwd() / "x"
    assert resolve(kinds, "task/folder=~/x").build({}).seen["folder"] == Path.home() / "x"
    made = resolve(kinds, "task/folder=$SOME_DATA/x")
    assert made.config.values["task"]["folder"] == "$SOME_DATA/x"
    with pytest.raises(InputError, match="SOME_DATA is not set"):
        made.build({})
    monkeypatch.setenv("SOME_DATA", "/somewhere")
    assert made.build({}).seen["folder"] == Path("/somewhere/x")


def test_an_ini_file_as_people_save_it(project):
    text = (
        "\ufeff; mine\r\n[Task]\r\n  NAME = 'toys.py:Toy'  # the task\r\n    Width: 4\r\n[RUN] # labels\r\n"
        "name = \"Zoë's 100% #1\" ; quoted\r\ntags = a,\r\n   b\r\n\texperiment = it's #2\r\n"
    )
    Path("saved.INI").write_bytes(text.encode())
    config = project.json("config", "-c", "saved.INI")["config"]
    assert config["task"]["width"] == 4
    assert config["run"] == {
        "name": "Zoë's 100% #1",
        "experiment": "it's",
        "tags": ["a", "b"],
        "note": None,
        "sweep": None,
    }


def test_yaml_anchors_nulls_and_words(project):
    Path("a.yml").write_text(
        "save: &s {every: off}\neval: {<<: *s, limit: ~}\nrun: {name: no, tags: [1e3, null_]}\noptim: {lr: }"
    )
    config = project.json("config", "-c", "config.ini", "a.yml")["config"]
    assert (config["eval"]["every"], config["eval"]["limit"], config["optim"]["lr"]) == ("off", None, 0.001)
    assert (config["run"]["name"], config["run"]["tags"]) == ("no", ["1e3", "null_"])


WORDS = st.text(st.sampled_from("ab 1é%#;,=:'\\[]$.-"), max_size=8)


@pytest.mark.slow
@given(
    text=WORDS,
    words=st.lists(WORDS, max_size=3),
    sizes=st.lists(st.integers(-99, 99), max_size=3),
    rate=st.none() | st.floats(allow_nan=False, allow_infinity=False),
    newline=st.sampled_from(["\n", "\r\n"]),
    mark=st.sampled_from(["", "\ufeff"]),
)
def test_ini_yaml_and_json_say_the_same(kinds, newline, mark, **values):
    ini = "[task]\n" + "".join(f"{key.upper()} = {as_text(value, quoted=True)}  # c\n" for key, value in values.items())
    texts = {"ini": ini, "yaml": yaml.safe_dump({"task": values}), "json": json.dumps({"task": values})}
    ids = set()
    for suffix, text in texts.items():
        path = kinds.with_suffix(f".{suffix}")
        path.write_text(mark + text, newline=newline)
        config = resolve(kinds, files=[path]).config
        assert {key: config.values["task"][key] for key in values} == values, text
        ids.add(config.id)
    assert len(ids) == 1


TOKENS = ["[train]", "train:", "\n", "\n  ", "seed", "freeze", "clip", "=", ": ", "1", "'", '"', "[", "]", "{", "}"]


@given(
    st.lists(st.sampled_from([*TOKENS, "*a", "&a ", "!!x ", "#", "-", "%", "\t", "<<"])),
    st.sampled_from(["ini", "yml"]),
)
def test_any_file_is_read_or_refused(kinds, tokens, suffix):
    path = kinds.with_name(f"noise.{suffix}")
    path.write_text("".join(tokens))
    try:
        assert len(resolve(kinds, files=[path]).config.id) == 12
    except InputError as error:
        assert path.name in str(error)


@given(st.integers(1, 10**9), st.sampled_from(["step", "steps", "epochs", "s", "min", "Hours"]))
def test_an_interval_survives_being_stored(amount, unit):
    interval = Interval.parse(f"{amount} {unit}")
    assert Interval.parse(str(interval)) == interval


def test_the_printed_config_is_a_config_of_the_same_run(project):
    extras = [
        "schedule/name=multistep",
        "schedule/milestones=2 epochs, 30 steps",
        "optim/betas=0.8 0.9",
        r"train/freeze=a\.b",
    ]
    Path("again.ini").write_text(project("config", "-m", *extras).stdout)
    assert id_of(project, "-c", "again.ini") == id_of(project, "-m", *extras)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("modification", "says"),
    [
        ("train/batchsize=3", "Did you mean train/batch_size"),
        ("trian/seed=3", "Did you mean train/seed"),
        ("train/lr=3", "optim/lr"),
        ("task/widht=3", "task/width"),
        ("optim/momentum=0.9", "weight_decay"),
        ("train/seed=abc", "integer"),
        ("train/batch_size=0", "greater than 0"),
        ("train/batch_size=2.5", "integer"),
        ("optim/lr=nan", "finite"),
        ("optim/lr=0,01", "number"),
        ("optim/betas=0.9", "too few"),
        ("optim/betas=2 3", "beta"),
        ("optim/name=adamm", "Did you mean adam"),
        ("schedule/name=cosin", "Did you mean cosine"),
        ("schedule/name=step", "schedule/every is required"),
        ("schedule/warmup=1 min", "steps or epochs"),
        ("save/every=100", "200 steps"),
        ("train/freeze=*head", "not a regular expression"),
        ("train/freeze='head", "quote"),
        ("train/freeze=bakbone", "backbone.0"),
        ("train/freeze=.*", "No weight is left"),
        ("train/precision=fp16", "needs a GPU"),
        ("system/device=cuda", "no such device"),
        ("loss/clas=2", "Did you mean class"),
        ("loss/class=-1", "0 or more"),
        ("loss/class=0 to 1", "'0 -> 1'"),
        ("loss/class=1 from 3", "point in the run"),
        ("loss/class=lots", "'0 -> 1'"),
        ("loss/class=0 -> 1 exponential", "cannot start or end at 0"),
        ("loss/class=0 -> 1 from 9 steps to 50%", "ends before it begins"),
        ("optim.bdy/lr=1", "Did you mean body"),
        ("optim.mine/match=nothing", "optim.mine/match 'nothing' matches no weight"),
        ("optim.body/momentum=0.9", "optim.body/momentum"),
        ("optim.body/name=lbfgs", "named groups"),
        ("train/ema=1", "less than 1"),
        ("train/swa=10", "point in the run"),
        ("train/swa=99 epochs", "after the run's end"),
        ("log/parameters=nothing", "log/parameters 'nothing' matches no weight"),
        ("callbacks/mine=toys.py:Toy", "runner.Callback"),
        ("callbacks/mine=Tally", "file.py:Class"),
        ("callbacks.mine/every=1 step", "Unknown section"),
        ("eval/metric=acuracy", "Did you mean accuracy"),
        ("finetune/ignore=head", "runner finetune"),
        ("tracking/mlflow=./mlruns", "sqlite:///"),
        ("seed=3", "section/key=value"),
        ("train/seed", "section/key=value"),
        ("task/name=", "No task is named"),
        ("task/name=centrenet", "Did you mean centernet"),
        ("task/name=toys.py:Toi", "Did you mean Toy"),
        ("task/name=toys.py:Points", "runner.Task"),
        ("task/name=gone.py:Toy", "no file"),
        ("task/name=no.such.module:Toy", "No module named"),
    ],
)
def test_a_bad_setting_is_refused_with_its_remedy(project, modification, says):
    assert says in project.refuses("train", "-m", modification)


@pytest.mark.parametrize(
    ("name", "content", "says"),
    [
        ("a.ini", None, "No such file"),
        ("a.ini", b"seed = 1", "before any [section]"),
        ("a.ini", b"[train]\nseed", "line 2"),
        ("a.ini", b"[train] seed = 1", "line 1"),
        ("a.ini", b"[train]\nseed = 1\nSEED = 2", "twice"),
        ("a.ini", b"[DEFAULT]\nseed = 1", "Unknown section"),
        ("a.ini", "[run]\nname = é".encode("latin-1"), "UTF-8"),
        ("a.ini", "[run]\nname = a".encode("utf-16"), "UTF-8"),
        ("a.ini", b"[run]\nextends = a.ini", "extends itself"),
        ("a.ini", b"[run]\nextends = b.ini", "does not exist"),
        pytest.param("a.ini", b"#" * 1_000_001, "limit", id="huge"),
        ("a.yaml", b"train:\n  seed: 1\n  seed: 2", "line 3"),
        ("a.yaml", b"train:\n\tseed: 1", "line 2"),
        ("a.yaml", b"- 1", "sections"),
        ("a.yaml", b"seed: 1", "not a section"),
        ("a.yaml", b"train: {seed: !!python/object/apply:os.getpid []}", "tag"),
        ("a.yaml", b"train: &a {seed: *a}", "levels deep"),
        pytest.param(
            "a.yaml",
            b"a0: &a0 [x, x]\n" + b"".join(b"a%d: &a%d [%s]\n" % (n + 1, n + 1, b"*a%d, " % n * 9) for n in range(12)),
            "100,000 values",
            id="aliases",
        ),
    ],
)
def test_a_bad_file_is_refused_by_name(project, name, content, says):
    if content is not None:
        Path(name).write_bytes(content)
    message = project.refuses("train", "-c", "config.ini", name)
    assert says in message
    assert name in message


@pytest.mark.parametrize(
    ("source", "says"), [("def f(:", "line 1"), ("\nimport not_installed", "line 2"), ("1/0", "Zero")]
)
def test_a_task_that_cannot_be_imported(project, source, says):
    Path("toys.py").write_text(source)
    assert says in project.refuses("train")


def test_a_missing_data_folder(project):
    assert "nowhere" in project.refuses("train", "-m", "task/name=centernet", "data/root=nowhere")
    Path("toys.py").write_text(
        Path("toys.py")
        .read_text()
        .replace("    val: int", '    root: Path = Path("a")\n    val: int')
        .replace("        count = ", "        list(self.data.root.iterdir())\n        count = ")
    )
    assert "-m data/root=" in project.refuses("train")
