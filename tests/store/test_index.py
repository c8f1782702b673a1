"""ls, best and show, and the index behind them."""

import json
import os
import random
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

from runner.resources import SHIPPED
from runner.store.index import queries, tables

HOSTILE = "x'); DROP TABLE runs; -- [bold]%_\x1b[2J"


@pytest.fixture(scope="module")
def trained(module_project):
    hump = ["eval/metric=hump", "eval/every=off"]
    return module_project.root, {
        "far": module_project.train(*hump, "train/steps=3", "run/name=twin"),
        "near": module_project.train(*hump, "train/steps=7", "run/name=twin"),
        "middle": module_project.train(*hump, "train/steps=10", flags=["-r", HOSTILE]),
        "other": module_project.train(*hump, "train/steps=8", "data/val=5", "run/experiment=small"),
        "unscored": module_project.train(*hump, flags=["--until", "1 step"]),
    }


@pytest.fixture
def ids(project, trained):
    """A copy of the root, which is also a root that has moved."""
    shutil.copytree(trained[0], project.root)
    return {label: run["id"] for label, run in trained[1].items()}


def listed(project, *arguments):
    return [run["id"] for run in project.json(*arguments)]


@pytest.mark.slow
def test_best_ranks_only_comparable_runs(project, ids):
    assert listed(project, "best") == [ids["other"], ids["near"]]
    assert listed(project, "best", "--top", 5) == [ids[label] for label in ("other", "near", "middle", "far")]
    by_accuracy = project.json("best", "--metric", "accuracy", "--top", 5, "--experiment", "runner")
    scores = [run["best"]["scores"]["accuracy"] for run in by_accuracy]
    assert scores == sorted(scores, reverse=True)
    assert "--experiment" in project.refuses("best", "--path")
    assert project("best", "--path", "--experiment", "runner").stdout == f"{project.root / ids['near']}/best.pt\n"
    assert listed(project, "best", "--like", ids["far"]) == [ids["near"]]
    assert "Did you mean accuracy" in project.refuses("best", "--metric", "acuracy")


@pytest.mark.parametrize("metric", [None, "accuracy"])
def test_sqlites_ranking_is_that_of_a_plain_sort(tmp_path, trained, metric):
    rng, text, sets = random.Random(0), Path(trained[1]["near"]["dir"], "run.json").read_text(), {}
    for number in range(60):
        record = json.loads(text) | {"id": f"{rng.getrandbits(48):012x}", "created": number}
        best, mode = record["best"], rng.choice(["min", "max"])
        best |= {"data": rng.choice("abc"), "mode": mode, "value": rng.randrange(4)}  # so that there are ties
        best["scores"] |= {"hump": best["value"], "accuracy": rng.randrange(4)}
        best["lower_is_better"] = ["hump", "accuracy"] if mode == "min" else []
        (tmp_path / record["id"]).mkdir()
        (tmp_path / record["id"] / "run.json").write_text(json.dumps(record))
        value = best["scores"][metric or "hump"]
        sets[best["data"], mode] = [
            *sets.pop((best["data"], mode), []),
            (value if mode == "min" else -value, number, record["id"]),
        ]
    expected = [([id_ for _, _, id_ in sorted(rows)[:4]], len(rows)) for rows in reversed(sets.values())]
    found = queries.rank(tmp_path, metric, top=3)
    assert [([run.id for run in (*one.runs, one.next_best)], one.count) for one in found] == expected


def test_ls_and_show_agree(project, ids):
    runs = project.json("ls")
    assert [run["id"] for run in runs] == list(reversed(ids.values()))
    assert all(run.items() <= project.json("show", run["id"]).items() for run in runs)
    assert listed(project, "ls", "--status", "paused") == [ids["unscored"]]


def test_a_run_is_an_id_a_prefix_a_name_or_a_directory(project, ids):
    for reference in (ids["middle"], ids["middle"][:6].upper(), HOSTILE, f"runs/{ids['middle']}/"):
        assert project.json("show", reference)["id"] == ids["middle"]
    assert ids["near"] in project.refuses("show", "twin")
    assert "Did you mean twin" in project.refuses("show", "twinn")
    assert "no run" in project.refuses("show", "%")
    assert "[bold]%_\\x1b[2J" in project("ls").stdout


def test_an_empty_root(project):
    assert project.json("ls") == project.json("best") == []
    assert "no best checkpoint" in project.refuses("best", "--path")
    assert not project.root.exists()


def test_queries_notice_runs_that_changed_came_or_went(project, ids):
    shutil.move(project.root / ids["near"], "aside")
    assert listed(project, "best") == [ids["other"], ids["middle"]]
    shutil.move("aside", project.root / ids["near"])
    assert listed(project, "best") == [ids["other"], ids["near"]]
    (project.root / ids["near"] / "run.json").write_text("{")
    result = project("ls")
    assert "damaged" in result.stderr
    assert ids["near"] not in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("harm", ["deleted", "garbage", "truncated", "locked", "newer"])
def test_a_broken_index_stops_neither_training_nor_queries(project, ids, harm, monkeypatch):
    monkeypatch.setattr("runner.store.index.database.BUSY_SECONDS", 0.05)
    before, path = project.json("ls"), project.root / "index.db"
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        if harm == "deleted":
            path.unlink()
        elif harm in ("garbage", "truncated"):
            path.write_bytes(b"garbage" * 999 if harm == "garbage" else path.read_bytes()[:9000])
        else:
            connection.execute(
                "BEGIN EXCLUSIVE" if harm == "locked" else "UPDATE alembic_version SET version_num = 'z'"
            )
        result = project("train", "--json")
        assert ("runner reindex" in result.stderr) == (harm in ("locked", "newer"))
        expected = [json.loads(result.stdout), *before]
        assert project.json("ls") == expected
    assert project.json("reindex") == {"runs": 6}
    assert project("ls").stderr == ""
    assert project.json("ls") == expected


def test_the_migrations_make_the_tables(project, ids):
    assert ScriptDirectory(str(SHIPPED / "migrations")).get_current_head() == tables.REVISION
    engine = sa.create_engine(f"sqlite:///{project.root}/index.db")
    with engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), tables.metadata) == []
        assert connection.scalar(sa.select(sa.func.count()).select_from(tables.runs)) == 5
    engine.dispose()


@pytest.mark.slow
def test_looking_at_runs_loads_neither_torch_nor_mlflow(project, ids):
    Path("look.py").write_text(
        "import sys\nfrom runner.cli import main\n"
        f"for command in (['ls'], ['best'], ['show', '{ids['far']}'], ['reindex'], ['train', '--help']):\n"
        "    main(command, standalone_mode=False)\n"
        "sys.exit(' '.join({'torch', 'mlflow'} & set(sys.modules)) or 0)"
    )
    done = subprocess.run([sys.executable, "look.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_run_with_damaged_contents_is_named_and_hides_no_other(project, ids):
    (project.root / ids["far"] / "labels.json").write_text('{"texts": 3}')
    result = project("ls", "--json")
    assert {run["id"] for run in json.loads(result.stdout)} == set(ids.values()) - {ids["far"]}
    assert f"{ids['far']} is damaged" in result.stderr


def test_an_edit_is_seen_on_a_file_system_with_coarse_times(project, ids):
    folder = project.root / ids["far"]
    for name in ("one", "two"):
        (folder / "labels.json").write_text(json.dumps({"texts": {"name": ["twin", name]}}))
        os.utime(folder, (1e9, 1e9))
        assert name in [run["name"] for run in project.json("ls")]
