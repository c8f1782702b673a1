"""Real MLflow: the root's own store, and a server on loopback that fails."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest
from checks import assert_mirrored, metrics_log, mlflow_client, snapshot, wait_until
from hypothesis import given
from hypothesis import strategies as st
from mlflow.utils.validation import _validate_metric_name

from runner.store.mlflow import mirror
from runner.store.mlflow.fields import key_for

pytestmark = pytest.mark.slow

ON = "tracking/mlflow="


@pytest.fixture(scope="module")
def tracked(module_project):
    """A root whose store was created by a run that was killed while it did so, then paused, then finished."""
    aside = module_project.root / "mlflow" / ".mlflow.db.partial"
    process = module_project.spawn("train", "-m", ON, TOY_STEP_SECONDS=1)
    wait_until(lambda: aside.exists() and aside.stat().st_size)
    process.kill()
    process.wait()
    paused = module_project.train(ON, "run/tags=quick, owner=zoë", flags=["--until", "10 steps", "-r", "first"])
    assert_mirrored(paused, mlflow_client(module_project.root), status="KILLED")
    return module_project.train(ON, "save/keep=2")


@pytest.fixture
def moved(project, tracked):
    shutil.copytree(Path(tracked["dir"]).parent, project.root)
    return project.json("show", tracked["id"])


def test_one_run_is_one_mlflow_run(module_project, tracked):
    client = mlflow_client(module_project.root)
    copy = assert_mirrored(tracked, client)
    assert copy.data.params.items() >= {"optim/lr": "0.05", "task/width": "16", "train/precision": "auto"}.items()
    assert copy.data.tags.items() >= {"mlflow.runName": "first", "save/keep": "2", "owner": "zoë"}.items()
    assert {"config.yaml", "train.log", "best.pt", "packages.txt"} <= {
        f.path for f in client.list_artifacts(copy.info.run_id)
    }
    assert not (module_project.path / "mlruns").exists()
    before = snapshot(module_project.root)
    assert module_project.train(ON) == tracked
    assert snapshot(module_project.root) == before


def test_a_moved_root_and_a_run_from_another_machine(project, moved, tracked):
    shutil.rmtree(project.root / "mlflow/artifacts" / next((project.root / "mlflow/artifacts").iterdir()).name)
    foreign = project.train("train/seed=1", flags=["--root", "cluster"])
    Path(foreign["dir"], "mlflow.json").write_text(json.dumps({"target": None, "run_id": "f" * 32, "files": {}}))
    shutil.move(foreign["dir"], project.root)
    project("reindex")
    project("sync")
    runs = project.json("ls")
    assert len(runs) == 2
    for run in runs:
        copy = assert_mirrored(run, mlflow_client(project.root))
        assert copy.info.artifact_uri.startswith(project.root.as_uri())
    assert runs[1]["mlflow_run_id"] == tracked["mlflow_run_id"]


@pytest.mark.parametrize("what", ["run", "experiment"])
def test_what_was_deleted_in_mlflow_comes_back(project, moved, what):
    client = mlflow_client(project.root)
    if what == "run":
        client.delete_run(moved["mlflow_run_id"])
    else:
        client.delete_experiment(client.get_run(moved["mlflow_run_id"]).info.experiment_id)
    project("sync", moved["id"])
    assert_mirrored(moved, client)


def test_points_that_are_sent_again_stay_single(project, moved):
    client = mlflow_client(project.root)
    client.delete_tag(moved["mlflow_run_id"], "runner.journal")
    Path(moved["dir"], "mlflow.json").unlink()
    project("sync")
    assert_mirrored(moved, client)


def test_delete_retires_the_mlflow_run(project, moved):
    again = project.train(ON, flags=["--delete"])
    client = mlflow_client(project.root)
    assert_mirrored(again, client)
    assert client.get_run(moved["mlflow_run_id"]).info.lifecycle_stage == "deleted"


@given(st.text(max_size=300) | st.text("a./ +", max_size=8))
def test_any_name_becomes_a_key_that_mlflow_accepts(name):
    _validate_metric_name(key_for(f"val/{name}"))
    assert key_for(f"val/{name}") != key_for(f"val/{name}+")


class Server:
    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.folder, self.uri, self.process = folder, f"http://127.0.0.1:{self.port}", None

    def start(self):
        options = f"--backend-store-uri sqlite:///mlflow.db --host 127.0.0.1 --port {self.port} --workers 1"
        self.process = subprocess.Popen(
            [sys.executable, "-m", "mlflow", "server", *options.split()],
            cwd=self.folder,
            env=os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        wait_until(self.answers)

    def answers(self):
        with suppress(OSError), urllib.request.urlopen(f"{self.uri}/health", timeout=1):
            return True
        return False

    def send(self, number):
        os.killpg(self.process.pid, number)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    made = Server(tmp_path_factory.mktemp("server"))
    made.start()
    yield made
    made.send(signal.SIGKILL)
    made.process.wait()


def test_a_server_that_is_killed_midway(project, server):
    secret = server.uri.replace("//", "//me:hunter2@")
    process = project.spawn_held("train", "-m", f"{ON}{secret}", "--json", at="forward:6")
    client = mlflow_client(server.uri)
    run_id = wait_until(lambda: project.json("ls")[0]["mlflow_run_id"])
    wait_until(lambda: len(client.get_metric_history(run_id, "train/loss")) == 6)  # it is copied while it trains
    assert client.get_run(run_id).info.status == "RUNNING"
    server.send(signal.SIGKILL)
    server.process.wait()
    project.release()
    output, errors = process.communicate(timeout=60)
    assert (process.returncode, json.loads(output)["status"]) == (0, "finished")
    assert "runner sync" in errors
    assert "did not reach MLflow" in project("sync", code=1).stderr

    server.start()
    synced = project("sync", "--to", secret)
    copy = assert_mirrored(project.json("ls")[0], client)
    written = [data for _, data in snapshot(project.root).values()]
    assert not any(
        b"hunter2" in data for data in [*written, (output + errors + synced.output + str(copy.data)).encode()]
    )


def test_a_server_that_hangs(project, server, monkeypatch):
    monkeypatch.setattr(mirror, "STALL_SECONDS", 1.5)
    server.send(signal.SIGSTOP)
    try:
        result = project("train", "-m", ON, "train/seed=1", "--json", MLFLOW_TRACKING_URI=server.uri)
    finally:
        server.send(signal.SIGCONT)
    assert "no answer" in result.stderr
    assert "runner sync" in result.stderr
    assert len(metrics_log(json.loads(result.stdout))) > 100
    project("sync")  # to the server that the run remembers
    assert_mirrored(project.json("ls")[0], mlflow_client(server.uri))
