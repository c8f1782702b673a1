"""Queries over many runs beside MLflow's `search_runs`, the growth of `reindex`, and a run with a million points.

One run is trained for real. The others are its record with other settings and scores, and MLflow's rows for it are
multiplied in the same way, because logging 10,000 runs through its client would take most of an hour.
"""

import argparse
import json
import random
import shutil
import sqlite3
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from timing import RUNNER, interleaved, machine, peak_megabytes, report, run, seconds

CONFIG = Path(__file__).parents[1] / "configs/quickstart.ini"
SEARCH = """
import sys
from mlflow import MlflowClient
client = MlflowClient(sys.argv[1])
ids = [experiment.experiment_id for experiment in client.search_experiments()]
found = client.search_runs(ids, sys.argv[2], max_results=int(sys.argv[3]), order_by=["metrics.`val/map` DESC"])
print(*(run.data.tags["runner.id"] for run in found))
"""
LOG_BATCH = """
import sys
from mlflow import MlflowClient
from mlflow.entities import Metric
client = MlflowClient(sys.argv[1])
for start in range(3, int(sys.argv[3]) + 3, 1000):
    client.log_batch(sys.argv[2], [Metric("train/loss", 1 / n, 10**12 + n, n) for n in range(start, start + 1000)])
"""


def multiply(first, root, count):
    """Returns each copy's id, learning rate and score."""
    rng, text, made = random.Random(0), (first / "run.json").read_text(), []
    for number in range(count):
        record, id_ = json.loads(text), f"{rng.getrandbits(48):012x}"
        lr, score = round(10 ** (-5 + number % 100 / 25), 8), rng.random()
        for config in (record["config"], record["identity"]):
            config["optim"]["lr"], config["train"]["seed"] = lr, number // 100
        record["best"]["value"] = record["best"]["scores"]["map"] = score
        (root / id_).mkdir(parents=True)
        (root / id_ / "run.json").write_text(json.dumps(record | {"id": id_, "created": record["created"] + number}))
        (root / id_ / "mlflow.json").write_text(json.dumps({"run_id": id_}))
        made.append((id_, lr, score))
    return made


def multiply_in_mlflow(database, made):
    with closing(sqlite3.connect(database)) as connection, connection:
        for table in ("runs", "params", "tags", "latest_metrics"):
            rows = connection.execute(f"SELECT * FROM {table}")
            columns, originals = [column[0] for column in rows.description], rows.fetchall()
            connection.execute(f"DELETE FROM {table}")
            for id_, lr, score in made:
                own = {"optim/lr": str(lr), "val/map": score, "runner.id": id_}
                copies = [dict(zip(columns, row, strict=True)) | {"run_uuid": id_} for row in originals]
                copies = [row | {"value": own[row["key"]]} if row.get("key") in own else row for row in copies]
                marks = ", ".join("?" * len(columns))
                connection.executemany(f"INSERT INTO {table} VALUES ({marks})", [list(row.values()) for row in copies])


def queries(scratch, first, count, rounds):
    root, database = scratch / "many", scratch / "many.db"
    made = multiply(first, root, count)
    shutil.copy(first.parent / "mlflow/mlflow.db", database)
    multiply_in_mlflow(database, made)
    search = [sys.executable, "-c", SEARCH, f"sqlite:///{database}"]
    questions = {
        "the best run": (["best"], [*search, "", 1]),
        "the runs with one learning rate": (
            ["ls", "--where", "optim/lr=0.001"],
            [*search, "params.`optim/lr` = '0.001'", 1000],
        ),
    }
    for title, (words, theirs) in questions.items():
        ours = [*RUNNER, *words, "--root", root]
        answer = {found["id"] for found in json.loads(run(*ours, "--json"))}
        assert answer == set(run(*theirs).split()), "the answers differ"
        contenders = {
            f"runner {' '.join(words)}": lambda c=ours: seconds(*c),
            "search_runs": lambda c=theirs: seconds(*c),
        }
        report(
            f"Of {count:,} runs, {title} ({len(answer)} found), from a fresh process",
            interleaved(contenders, rounds),
            "s",
        )

    roots = {count: root}
    for part in (count // 4, count // 2):
        multiply(first, roots.setdefault(part, scratch / str(part)), part)
    contenders = {f"{n:,} runs": lambda n=n: seconds(*RUNNER, "reindex", "--root", roots[n]) for n in sorted(roots)}
    report("runner reindex", interleaved(contenders, 3), "s")


def growth(scratch, first, count, rounds):
    roots = {size: scratch / f"growth-{size}" for size in (count, 10 * count)}
    for size, root in roots.items():
        if (root / "index.db").exists():
            continue
        multiply(first, root, size)
        print(f"Indexing {size:,} runs took {seconds(*RUNNER, 'reindex', '--root', root):.0f} s.", flush=True)
    filtered = ["ls", "--where", "optim/lr=0.001"]
    for words in ["best"], [*filtered, "--limit", 100], filtered:
        contenders = {f"{n:,} runs": lambda n=n, w=words: seconds(*RUNNER, *w, "--root", roots[n]) for n in roots}
        report(f"runner {' '.join(map(str, words))}", interleaved(contenders, rounds), "s")

    def best():
        return Path(json.loads(run(*RUNNER, "best", "--json", "--root", root))[0]["dir"])

    winner = best()
    aside = winner.rename(scratch / "aside")
    assert best() != winner, "a run that went was not noticed"
    aside.rename(winner)
    assert best() == winner, "a run that came was not noticed"


def sync(scratch, first, points, rounds):
    """Both sides start a process, import MLflow, and write to a store that exists."""

    def timed(ours):
        shutil.rmtree(root := scratch / "sync", ignore_errors=True)
        directory = shutil.copytree(first.parent, root) / first.name
        if not ours:
            run_id = json.loads((directory / "mlflow.json").read_text())["run_id"]
            return seconds(sys.executable, "-c", LOG_BATCH, f"sqlite:///{root}/mlflow/mlflow.db", run_id, points)
        with (directory / "metrics.jsonl").open("a") as file:
            for step in range(3, points + 3):
                print(json.dumps({"step": step, "time": 1.7e9 + step, "train/loss": 1 / step}), file=file)
        return seconds(*RUNNER, "sync", directory, "--root", root)

    contenders = {"MLflow's log_batch alone": lambda: timed(False), "runner sync": lambda: timed(True)}
    report(f"{points:,} points", interleaved(contenders, rounds), "s")


def long_run(scratch, first, points):
    print(f"\n{'A long metrics log':<28}{'seconds':>10}{'peak MB':>10}")
    for count in (points // 10, points):
        directory = shutil.copytree(first, scratch / f"long-{count}" / first.name)
        rng = random.Random(0)
        with (directory / "metrics.jsonl").open("w") as file:
            for step in range(1, count + 1):
                print(json.dumps({"step": step, "time": 1.7e9 + step, "train/loss": rng.random() / step}), file=file)
        for words in (["plot"], ["plot", "-o", scratch / "plot.png"], ["sync"]):
            began, peak = time.perf_counter(), peak_megabytes(*RUNNER, *words, directory, "--root", directory.parent)
            print(
                f"  {count:>9,} {' '.join(words[:2]):<16}{time.perf_counter() - began:>10.1f}{peak:>10.0f}", flush=True
            )
        with closing(sqlite3.connect(directory.parent / "mlflow/mlflow.db")) as connection:
            assert connection.execute("SELECT count(*) FROM metrics").fetchone() == (count,)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["queries", "growth", "sync", "points"])
    parser.add_argument("--runs", type=int, default=10_000)
    parser.add_argument("--points", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--keep", type=Path, help="a folder in which the roots of `growth` stay for the next time")
    options = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        train = [*RUNNER, "train", "-c", CONFIG, "-m", "train/steps=2", "--root", scratch / "first", "--json"]
        first = Path(json.loads(run(*train))["dir"])
        if options.only in (None, "queries"):
            queries(scratch, first, options.runs, options.rounds)
        if options.only in (None, "growth"):
            growth(options.keep or scratch, first, options.runs, options.rounds)
        if options.only in (None, "sync"):
            sync(scratch, first, options.points // 10, 3)
        if options.only in (None, "points"):
            long_run(scratch, first, options.points)


if __name__ == "__main__":
    main()
