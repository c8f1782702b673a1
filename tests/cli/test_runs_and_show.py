"""The commands `ls`, `best`, `diff`, `plot` and `completion`, on one shared set of runs."""

import csv
import io
import json
import math
import os
import re
import shutil
import sqlite3
import statistics
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from checks import curve
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from rich.cells import cell_len

from runner.errors import InputError
from runner.resources import SHIPPED
from runner.store import curves
from runner.store.index import queries
from runner.store.index.filters import Condition, Filter

FORMULA = '=HYPERLINK("x"), or\n@not'


@pytest.fixture(scope="module")
def trained(module_project):
    runs = {
        (lr, seed): module_project.train(f"optim/lr={lr}", f"train/seed={seed}", f"run/tags=seed={seed}, grid")
        for lr in (0.001, 0.1)
        for seed in (0, 1, 2)
    }
    runs["sgd"] = module_project.train("optim/name=sgd", "optim/momentum=0.9", "data/val=7", flags=["-r", FORMULA])
    return module_project.root, runs


@pytest.fixture
def runs(project, trained):
    shutil.copytree(trained[0], project.root)
    return trained[1]


def found(project, runs, *arguments):
    keys = {run["id"]: key for key, run in runs.items()}
    return {keys[run["id"]] for run in project.json(*arguments)}


def test_conditions(project, runs):
    def where(*conditions):
        return found(project, runs, "ls", *(word for condition in conditions for word in ("--where", condition)))

    assert where("optim/lr<0.01") == where("OPTIM/LR = 1e-3") == {(0.001, seed) for seed in (0, 1, 2)}
    assert where("optim/lr>=0.05", "train/seed!=0") == {(0.1, 1), (0.1, 2)}
    assert where("optim/name=SGD") == where("optim/momentum>0") == where("run/name~hyperlink") == {"sgd"}
    assert where("count<10") == where("val/count=7") == {"sgd"}
    assert where("task/version=1", "train/clip=none", "task/norm=false", "step=12", "odd/a+b (c)=1") == set(runs)
    assert where("optim/name>0") == where("train/clip>0") == where("optim/name=x' OR '1'='1") == set()
    assert found(project, runs, "best", "--top", 9, "--where", "optim/lr<0.01") == where("optim/lr<0.01")
    assert "Did you mean optim/lr" in project.refuses("ls", "--where", "lr<1")
    assert "Did you mean accuracy" in project.refuses("best", "--where", "acuracy>0")
    assert "needs a number" in project.refuses("ls", "--where", "optim/lr<1; DROP TABLE runs")
    assert "all in quotes" in project.refuses("ls", "--where", "optim/lr")


@given(st.sampled_from(["optim/lr", "optim/name", "accuracy", "a/'b", "a/\\"]), st.text("<>=!~", max_size=2), st.text())
def test_any_condition_is_answered_or_refused(trained, key, relation, value):
    with suppress(InputError):
        where = Filter(conditions=(Condition.parse(key + relation + value),), tags=("grid",))
        assert len(queries.list_runs(trained[0], where)) in (0, 3, 6) or key == "accuracy"
    assert len(queries.list_runs(trained[0])) == 7


def test_tags_age_and_limit(project, runs):
    assert found(project, runs, "ls", "--tag", "seed=1", "--tag", "grid") == {(0.001, 1), (0.1, 1)}
    assert found(project, runs, "ls", "--tag", "seed") == set(runs) - {"sgd"}
    assert found(project, runs, "ls", "--tag", "see") == found(project, runs, "ls", "--tag", "%") == set()
    assert found(project, runs, "ls", "--where", "run/tags=seed=2 grid", "--task", "Toy") == {(0.001, 2), (0.1, 2)}
    assert found(project, runs, "ls", "--status", "finished", "--status", "crashed") == set(runs)
    assert found(project, runs, "ls", "-n", 1) == {"sgd"}
    path = project.root / runs["sgd"]["id"] / "run.json"
    record = json.loads(path.read_text())
    path.write_text(json.dumps(record | {"created": record["created"] - 3 * 86400}))
    assert found(project, runs, "ls", "--older-than", "2 days") == {"sgd"}
    assert found(project, runs, "ls", "--newer-than", "2d") == set(runs) - {"sgd"}
    assert "write an age" in project.refuses("ls", "--newer-than", "3 steps")


def test_tables_show_only_the_settings_that_differ(project, runs):
    def settings(*arguments):
        return [word for word in project(*arguments).stdout.splitlines()[0].split() if "/" in word]

    assert settings("ls", "--tag", "grid") == ["train/seed", "optim/lr"]
    assert settings("best", "--top", 2, "--tag", "seed=1") == ["optim/lr"]
    assert settings("ls", "-n", 1) == []
    assert "The best of 2." in (result := project("best", "--tag", "seed=1")).stderr
    assert "optim/lr 0.001 -> 0.1" in result.stderr


@pytest.mark.parametrize("width", [50, 80, 300])
def test_ls_fits_the_terminal_and_keeps_what_a_sweep_varied(project, runs, width):
    for dropout in (0.1, 0.2):
        project.train("run/sweep=drop", f"task/dropout={dropout}", flags=["-r", f"{'猫' * 40}-{dropout}"])
    result = project("ls", COLUMNS=str(width))
    header, *lines = result.stdout.splitlines()
    assert max(map(cell_len, [header, *lines])) <= width
    assert [line.split()[0] for line in lines] == [run["id"] for run in project.json("ls")]
    settings = [word for word in header.split() if "/" in word]
    assert settings[0] == "task/dropout"
    assert ("optim/momentum" in settings) == ("No room for" not in result.stderr) == (width == 300)


@pytest.mark.parametrize("metric", ["error", "status"])
def test_a_score_with_a_columns_name_is_still_shown(project, metric):
    Path("named.py").write_text(
        f"import toys\nclass Named(toys.Toy):\n    def score(self, records): return {{{metric!r}: 0.375}}"
    )
    project.train("task/name=named.py:Named", f"eval/metric={metric}", "eval/mode=min", "train/steps=1")
    for words in ["best"], ["ls", "--metric", metric]:
        headings, row = (re.split(r"  +", line) for line in project(*words).stdout.splitlines())
        cells = dict(zip(headings, row, strict=True))
        assert (cells[f"val/{metric}"], cells["status"]) == ("0.375", "finished")


def test_best_names_each_set_of_data(project, runs):
    headings = [line for line in project("best").stdout.splitlines() if line.startswith("By ")]
    assert headings == [f"By accuracy on Toy's data ({count} samples):" for count in (7, 21)]
    assert "accuracy on Toy's data (7 samples)" in project.refuses("best", "--path")


def test_csv_keeps_text_as_text_and_numbers_as_numbers(project, runs):
    project("tag", runs[0.1, 0]["id"], "--name", "695e0514", "--note", "1-2")
    rows = {row["id"].lstrip("'"): row for row in csv.DictReader(io.StringIO(project("ls", "--csv").stdout))}
    assert rows[runs["sgd"]["id"]]["name"] == f"'{FORMULA}"
    row = rows[runs[0.1, 0]["id"]]
    assert (row["name"], row["note"], row["optim/lr"], row["optim/momentum"]) == ("'695e0514", "'1-2", "0.1", "")
    assert float(row["value"]) == runs[0.1, 0]["best"]["value"]
    ranked = csv.DictReader(io.StringIO(project("best", "--csv", "--metric", "hump").stdout))
    assert [float(row["value"]) <= 0 for row in ranked] == [True, True]
    assert project("ls", "--csv", "--tag", "none").stdout.split() == ["id"]


def test_across_seeds(project, runs):
    alone, *groups = project.json("best", "--across-seeds")
    assert (alone["runs"], alone["count"], alone["std"]) == ([runs["sgd"]["id"]], 1, None)
    for group, lr in zip(groups, (0.1, 0.001), strict=True):
        values = [runs[lr, seed]["best"]["value"] for seed in (0, 1, 2)]
        assert (group["config"]["optim"]["lr"], sorted(group["seeds"]), group["count"]) == (lr, [0, 1, 2], 3)
        assert (group["mean"], group["std"]) == pytest.approx((statistics.mean(values), statistics.stdev(values)))
    table = project("best", "--across-seeds", "--tag", "grid").stdout
    assert "optim/lr" in table
    assert "train/seed" not in table


def test_diff(project, runs):
    before = runs[0.1, 0]["id"]
    Path("toys.py").write_text(Path("toys.py").read_text().replace("size * 0.01", "size * 0.02"))
    after = project.train("optim/lr=0.2", "data/val=9")
    listing = Path(after["dir"], "artifacts/packages.txt")
    listing.write_text(listing.read_text().replace("\nnumpy==", "\nnumpy==9"))
    difference = project.json("diff", before, after["id"])
    assert difference["config"] == {"optim/lr": [0.1, 0.2], "data/val": [21, 9], "run/tags": [["seed=0", "grid"], []]}
    assert [list(difference[part]) for part in ("code", "packages", "hardware")] == [["toys.py"], ["numpy"], []]
    assert [side["samples"] for side in difference["data"]["val"]] == [21, 9]
    assert (difference["scores"]["val/count"], difference["comparable"]) == ([21, 9], False)
    result = project("diff", before, after["id"])
    assert '+        return {"class": F.cross_entropy(logits, y), "size": size * 0.02}' in result.stdout
    assert "not scored on the same" in result.stderr
    assert project("diff", before, before).stdout.startswith("The same: config, code, packages, hardware, data.")


@pytest.mark.slow
def test_plot(project, runs):
    ids = [runs[0.1, 0]["id"], runs["sgd"]["id"]]
    points = project.json("plot", *ids)
    assert list(points) == ["train/loss", "val/accuracy"]
    assert dict(points["train/loss"][ids[0]]) == curve(runs[0.1, 0], "train/loss")
    text = project("plot", *ids, "--metric", "loss", "--log").stdout
    highest = max(value for run in points["train/loss"].values() for _, value in run)
    assert f"{highest:.4g} |" in text
    assert any("⠁" <= char <= "⣿" for char in text)
    assert all(id_ in text for id_ in ids)
    project("plot", *ids, "--metric", "val/*", "-o", "curves.png")
    colours = {colour for _, colour in Image.open("curves.png").getcolors(1 << 24)}
    assert {(31, 119, 180), (255, 127, 14)} <= colours
    assert "Did you mean val/accuracy" in project.refuses("plot", ids[0], "--metric", "val/acuracy")
    assert "--log" in project.refuses("plot", ids[0], "--metric", "hump", "--log")


def test_a_long_curve_is_thinned_and_keeps_its_spikes():
    thinned = curves.Curve()
    for step in range(1, 50_001):
        thinned.add(step, {777: 99.0, 31_000: -99.0}.get(step, math.sin(step)))
    points = dict(thinned.points())
    assert curves.MAX_BUCKETS <= len(points) <= 2 * curves.MAX_BUCKETS + 2
    assert (points[777], points[31_000], min(points), max(points)) == (99, -99, 1, 50_000)


def test_an_index_of_the_first_revision_is_migrated(project, runs):
    expected, path = project.json("ls", "--tag", "grid"), project.root / "index.db"
    path.unlink()
    engine = sa.create_engine(f"sqlite:///{path}")
    with engine.begin() as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(SHIPPED / "migrations"))
        command.upgrade(config, "0001")
        columns = "directory, stamp, id, status, step, task, experiment, created, record"
        connection.exec_driver_sql(
            f"INSERT INTO runs ({columns}) VALUES ('a', 's', 'a', 'paused', 1, 't', 'e', 0, '{{}}')"
        )
    engine.dispose()
    result = project("ls", "--tag", "grid", "--json")
    assert (json.loads(result.stdout), result.stderr) == (expected, "")
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("SELECT count(*) FROM runs").fetchone() == (7,)


@pytest.mark.slow
def test_bash_completes_commands_and_runs(project, runs):
    def complete(*words):
        script = f"""eval "$(runner completion bash)"; COMP_WORDS=("$@"); COMP_CWORD={len(words)}
        _runner_completion runner; printf '%s\\n' "${{COMPREPLY[@]}}" """
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        done = subprocess.run(
            ["bash", "-c", script, "-", "runner", *words],
            capture_output=True,
            text=True,
            env=os.environ | {"PATH": path},
        )
        return done.stdout.split()

    shutil.move(project.root, "other")
    assert complete("sw") == ["sweep"]
    assert complete("diff", "--root", "other", "x", runs["sgd"]["id"][:5]) == [runs["sgd"]["id"]]
    assert set(complete("show", "--root", "other", "")) == {run["id"] for run in runs.values()}
