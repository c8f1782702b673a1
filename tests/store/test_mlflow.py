"""Real MLflow: the root's own store, and a server on loopback behind a proxy that injects faults."""

import json
import os
import shutil
import signal
import sqlite3
import subprocess
import time
from contextlib import closing
from pathlib import Path

import pytest
import torch
from checks import assert_mirrored, metrics_log, mlflow_client, snapshot, wait_until
from hypothesis import given
from hypothesis import strategies as st
from mlflow.entities import ViewType
from mlflow.utils.validation import _validate_metric_name
from mlflow_rig import FORKING, Copied, Proxy, Server, as_databricks
from PIL import Image

import runner
from runner.engine.checkpoint.format import save_checkpoint
from runner.store.directory import RunDirectory
from runner.store.mlflow import mirror, mirror_main, traffic
from runner.store.mlflow.fields import key_for
from runner.store.mlflow.target import Target, choose_sync_target

pytestmark = pytest.mark.slow

ON = "tracking/mlflow="


@pytest.fixture(autouse=True, scope="module")
def quick_mirrors():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mirror, "subprocess", FORKING)
        patch.setattr(mirror_main, "PUSH_SECONDS", 0.1)
        patch.setattr(mirror_main, "PAUSES", (0.1,))
        patch.setattr(mirror_main, "BACKGROUND_NICENESS", 0)
        patch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "0.01")
        yield


@pytest.fixture(scope="module")
def tracked(module_project):
    """A root whose store was created by a run that was killed while it did so, then paused, then finished."""
    aside = module_project.root / "mlflow" / ".mlflow.db.partial"
    process = module_project.spawn("train", "-m", ON, TOY_STEP_SECONDS=10)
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


@pytest.mark.parametrize("how", ["moved", "removed"])
def test_a_root_that_vanishes_is_not_made_again(project, moved, how, caplog):
    directory = RunDirectory(Path(moved["dir"]))
    with mirror.following(directory, Target(project.root, None)):
        wait_until(lambda: "stamp" not in directory.mlflow_state())
        for step in range(100, 130):  # so that it is in the middle of its uploads
            shutil.copy(directory.images()[0][2], directory.image_file("weights", step))
        wait_until(lambda: any(project.root.glob("mlflow/artifacts/**/*step+10*")))
        project.root.rename("elsewhere")
        if how == "removed":
            shutil.rmtree("elsewhere", ignore_errors=True)
    assert not project.root.exists()
    assert "its directory was removed or moved" in caplog.text


@pytest.fixture(scope="module")
def server(tmp_path_factory, tracked):
    folder = tmp_path_factory.mktemp("server")
    shutil.copy(Path(tracked["dir"]).parent / "mlflow/mlflow.db", folder)  # creating one takes seconds
    with closing(sqlite3.connect(folder / "mlflow.db")) as database, database:
        database.execute("UPDATE runs SET lifecycle_stage = 'deleted'")
        database.execute("UPDATE experiments SET name = 'earlier' WHERE name = 'runner'")
    made = Server(folder)
    yield made
    made.send(signal.SIGKILL)
    made.process.wait()


@pytest.fixture(scope="module")
def client(server):
    return mlflow_client(server.uri)


@pytest.fixture
def proxy(server):
    made = Proxy(server)
    yield made
    made.closed.set()
    made.stop()


@pytest.fixture
def run(project, tracked, proxy, client):
    return Copied(project, tracked, proxy, client)


@pytest.mark.long
def test_a_server_that_goes_away_midway(project, proxy, client):
    secret = proxy.uri.replace("//", "//me:hunter2@")
    process = project.spawn_held("train", "-m", f"{ON}{secret}", "train/seed=2", "--json", at="forward:6")
    run_id = wait_until(lambda: time.sleep(0.2) or project.json("ls")[0]["mlflow_run_id"])
    wait_until(lambda: time.sleep(0.2) or len(client.get_metric_history(run_id, "train/loss")) == 6)
    assert client.get_run(run_id).info.status == "RUNNING"  # it is copied while it trains
    proxy.stop()
    project.release()
    output, errors = process.communicate(timeout=60)
    assert (process.returncode, json.loads(output)["status"]) == (0, "finished")
    assert "Connection refused. Run `runner sync` when it is back" in errors
    assert "did not reach MLflow" in project("sync", code=1).stderr

    proxy.start()
    synced = project("sync", "--to", secret)
    copy = assert_mirrored(project.json("ls")[0], client)
    written = [data for _, data in snapshot(project.root).values()]
    assert not any(
        b"hunter2" in data for data in [*written, (output + errors + synced.output + str(copy.data)).encode()]
    )


def test_a_server_that_hangs(project, proxy, client, monkeypatch):
    monkeypatch.setattr(mirror, "STALL_SECONDS", 0.5)
    proxy.rule = lambda request: proxy.closed.wait() and (503,)
    result = project("train", "-m", ON, "train/seed=1", "--json", MLFLOW_TRACKING_URI=proxy.uri)
    assert "no answer" in result.stderr
    assert "runner sync" in result.stderr
    assert len(metrics_log(json.loads(result.stdout))) > 100
    proxy.rule = lambda request: None
    project("sync")  # to the server that the run remembers
    assert_mirrored(project.json("ls")[0], client)


def test_a_busy_server_is_asked_again(run, proxy):
    faults = {
        "runs/search": [(429, b"", {"Retry-After": "1"})],
        "log-batch": [(408,), (500,), (502,)],
        "best.pt": [(504,), *[(503,)] * 7],  # more than MLflow's client retries
        "runs/create": [(503,)],
    }

    def rule(request):
        if waiting := next((answers for word, answers in faults.items() if word in request.path), None):
            if request.has("runs/create"):
                proxy.forward(request)  # it is the answer that gets lost
            return waiting.pop(0)
        return None

    proxy.rule = rule
    run.sync()
    run.check()
    assert not any(faults.values())
    first, second, *_ = (request.time for request in proxy.requests if request.has("runs/search"))
    assert second - first >= 1


@pytest.mark.parametrize("status", [429, 503])
def test_a_server_that_asks_for_an_hour_is_not_waited_for(run, proxy, status, monkeypatch):
    monkeypatch.setattr(mirror, "RATE_LIMIT_SECONDS", 0.2)
    proxy.rule = lambda request: (status, b"", {"Retry-After": "3600"})
    monkeypatch.setattr(mirror, "STALL_SECONDS", 0.5)
    assert f"HTTP {status}" in mirror.retire(run.target, ["0"])
    assert len(proxy.requests) == 1


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ((401,), ["HTTP 401", "MLFLOW_TRACKING_TOKEN"]),
        ((401, {"message": "Unauthorized"}), ["HTTP 401", "MLFLOW_TRACKING_PASSWORD"]),  # as gateways answer
        ((403, {"error_code": "PERMISSION_DENIED", "message": "Not yours"}), ["HTTP 403", "Not yours", "permission"]),
    ],
)
def test_missing_rights_are_no_outage(run, proxy, answer, words):
    proxy.rule = lambda request: answer
    message = run.sync(code=1).stderr
    assert all(word in message for word in words)
    assert "is back" not in message


def test_a_user_who_may_only_read_is_told_so_once(run, proxy):
    run.sync()
    proxy.rule = lambda request: request.has("log-batch") and (403,)
    assert "HTTP 403" in run.project("tag", run.directory.path, "a=b").stderr
    message = run.sync(code=1).stderr
    assert "HTTP 403" in message
    assert "could not deliver" not in message


def test_a_slow_upload_is_progress_and_a_stalled_one_ends(run, proxy, monkeypatch):
    monkeypatch.setattr(traffic, "FORWARDED_BYTES_A_SECOND", 1e12)
    (run.directory.artifacts / "large.bin").write_bytes(bytes(3_000_000))

    def copy():
        return mirror.copy_runs(run.target, [run.directory], 2).failure(str(run.directory.path))

    proxy.pace = lambda request: request.has("large.bin") and len(request.body) > 500_000 and proxy.closed.wait()
    assert "no answer" in copy().reason
    assert "best.pt" in run.artifacts()
    proxy.pace = lambda request: request.has("large.bin") and time.sleep(0.08)  # 3.7 s, mostly from the socket's buffer
    assert copy() is None
    assert "large.bin" in run.artifacts()


def test_a_paused_job_does_not_spend_its_grace_on_an_upload(run, proxy, monkeypatch, caplog):
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.setattr(mirror, "REQUEUE_SECONDS", 0.5)
    monkeypatch.setattr(mirror, "STALL_SECONDS", 60)
    record = run.directory.read()
    record.status = "paused"
    run.directory.write(record)
    proxy.pace = lambda request: proxy.closed.wait()
    with mirror.following(run.directory, run.target):
        pass
    assert "the copy was interrupted" in caplog.text


@pytest.mark.long
def test_what_is_refused_is_named_and_blocks_nothing_else(run, proxy, client):
    for name in ("a.bin", "b.bin", "c#d.txt", "z.bin"):
        (run.directory.artifacts / name).write_bytes(b"x")
    Image.new("RGB", (4, 4)).save(run.directory.image_file("weights", 77))
    run.directory.image_file("weights", 78).write_bytes(b"no image")
    invalid = (400, {"error_code": "INVALID_PARAMETER_VALUE", "message": "Not here"})
    refusals = {
        ("PUT", "a.bin"): (413,),
        ("PUT", "b.bin"): (500,),
        ("PUT", "+step+77+"): (415,),
        ("log-batch", '"val/hump", "value": 0.0'): invalid,
        ("log-batch", '"owner"'): invalid,
        ("log-batch", '"optim/lr"'): (403,),
    }
    proxy.rule = lambda request: next((answer for words, answer in refusals.items() if request.has(*words)), None)
    (result,) = json.loads(run.sync("--json", code=1).stdout)
    named = ["a.bin (HTTP 413", "b.bin (HTTP 500", "c#d.txt", "77.png", "78.png", "val/hump", "owner", "optim/lr"]
    assert [name for name in named if name not in result["error"]] == []
    copy = client.get_run(run.id)
    assert copy.info.status == "FINISHED"
    assert run.artifacts() >= {"z.bin", "best.pt", "images"}
    assert ("save/keep" in copy.data.tags, "task/width" in copy.data.params) == (True, True)
    assert len(client.get_metric_history(run.id, "train/loss")) == 12
    steps = [step for key, step, value in metrics_log({"dir": run.directory.path}) if key == "val/hump" and value]
    assert sorted(point.step for point in client.get_metric_history(run.id, "val/hump")) == steps
    assert "stamp" not in run.directory.mlflow_state()  # which would call it delivered

    refusals.clear()
    (run.directory.artifacts / "c#d.txt").unlink()
    run.directory.image_file("weights", 78).unlink()
    run.sync()
    copy = run.check()
    assert (copy.data.tags["owner"], copy.data.params["optim/lr"]) == ("zoë", "0.05")
    assert run.artifacts() >= {"a.bin", "b.bin"}


def test_an_artifact_store_that_is_down_is_not_tried_for_each_file(run, proxy, client):
    proxy.rule = lambda request: request.method == "PUT" and (500,)
    assert "the artifacts (HTTP 500" in run.sync(code=1).stderr
    assert len({request.path for request in proxy.requests if request.method == "PUT"}) == 3
    assert client.get_run(run.id).info.status == "FINISHED"


@pytest.mark.long
def test_redone_steps_replace_the_mlflow_run_for_good(run, proxy, client):
    with mirror.following(run.directory, run.target):
        first = wait_until(lambda: run.directory.mlflow_state().get("files") and run.id)
        run.redo(5)
    second = run.check().info.run_id
    assert second != first

    # A mirror is killed after it has marked the run, and before it has deleted it.
    run.redo(3)
    state = run.directory.mlflow_state_file.read_bytes()
    doomed = mirror.Mirror(run.target, [run.directory], follow=False)
    proxy.rule = lambda request: request.has("runs/delete") and (os.kill(doomed._process.pid, signal.SIGKILL) or (500,))
    doomed.finish(60)
    assert (doomed.completed, client.get_run(second).info.lifecycle_stage) == (set(), "active")
    proxy.rule = lambda request: None
    run.sync()
    third = run.id
    client.delete_run(third)
    run.directory.mlflow_state_file.write_bytes(state)
    run.sync()
    assert run.check().info.run_id == third


@pytest.mark.long
def test_dropped_lines_that_were_never_sent_change_nothing(run, proxy, client):
    run.directory.metrics_file.write_text("".join(run.lines[:5]))
    run.sync()
    first = run.id
    run.directory.metrics_file.write_text("".join(run.lines))
    proxy.rule = lambda request: request.has("log-batch", '"metrics"') and (429,)
    run.sync(code=1)
    proxy.rule = lambda request: None
    run.redo(5)
    name, step, path = run.directory.images()[0]
    Image.new("RGB", (4, 4), "red").save(path)
    run.sync()
    assert run.check().info.run_id == first
    (drawn,) = [file.path for file in client.list_artifacts(first, "images") if file.path.endswith(".png")]
    assert drawn.startswith(f"images/{name}+step+{step}+")
    assert Image.open(client.download_artifacts(first, drawn)).getpixel((0, 0)) == (255, 0, 0)


@pytest.mark.long
def test_a_run_without_a_checksum_is_judged_by_its_points(run, client):
    run.directory.metrics_file.write_text("".join(run.lines[:8]))
    run.sync()
    first = run.id
    client.delete_tag(first, "runner.sent")
    client.log_metric(first, "theirs", 1.0)
    run.directory.metrics_file.write_text("".join(run.lines))
    run.sync()
    assert (run.id, len(client.get_metric_history(first, "train/loss"))) == (first, 12)
    client.delete_tag(first, "runner.sent")
    run.redo(8)
    run.sync()
    assert run.check().info.run_id != first


def test_databricks_gets_an_absolute_experiment_name(run, proxy, client):
    record = run.directory.read()
    record.config["run"]["experiment"] = "pets"
    run.directory.write(record)
    proxy.rule = as_databricks
    run.sync()
    assert client.get_experiment(run.check().info.experiment_id).name == "/Shared/pets"


def test_every_experiment_is_searched_but_default_is_not_needed(run, proxy, server, client):
    def rule(request):
        if request.has("=Default") or (
            request.has("runs/search") and "0" in json.loads(request.body)["experiment_ids"]
        ):
            return (403,)
        if request.has("runs/search") and "page_token" not in (asked := json.loads(request.body)):
            return as_databricks(request) or (200, {"next_page_token": "more"})  # an empty page need not be the last
        if request.has("runs/search"):
            request.body = json.dumps(asked | {"page_token": None}).encode()
        return None

    proxy.rule = rule
    run.sync()
    run_id = run.id
    with closing(sqlite3.connect(server.folder / "mlflow.db")) as database:
        with database:
            database.executemany(
                "INSERT INTO experiments (name, artifact_location, lifecycle_stage, creation_time, last_update_time) "
                "VALUES (?, '', 'active', 9e12, 9e12)",
                [(f"filler {number}",) for number in range(1000)],
            )
        try:
            assert client.get_run(run_id).info.experiment_id not in {
                found.experiment_id for found in client.search_experiments(ViewType.ALL)
            }
            assert "still lists" not in run.project("rm", run.directory.path, "--yes").stderr
        finally:
            with database:
                database.execute("DELETE FROM experiments WHERE name LIKE 'filler %'")
    assert client.get_run(run_id).info.lifecycle_stage == "deleted"


PLUGIN = """
from mlflow.store.tracking.rest_store import RestStore
from mlflow.utils.rest_utils import MlflowHostCreds

def store(store_uri, artifact_uri):
    return RestStore(lambda: MlflowHostCreds("http://127.0.0.1:" + store_uri.rpartition(":")[2]))
"""


def test_a_plugins_scheme_is_taken_once_it_is_installed(run, proxy, client, tmp_path, monkeypatch):
    uri = f"arn:test:mlflow:{proxy.port}"
    assert "plugin" in run.sync("--to", uri, code=2).stderr
    (metadata := tmp_path / "site/loopback_store-1.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: loopback-store\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[mlflow.tracking_store]\narn = loopback_store:store\n")
    (metadata.parent / "loopback_store.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(metadata.parent)
    monkeypatch.setenv("PYTHONPATH", str(metadata.parent), prepend=os.pathsep)
    monkeypatch.setattr(mirror, "subprocess", subprocess)  # MLflow looks for plugins as it is imported
    record = run.directory.read()
    record.config["run"]["experiment"] = "plugged"
    run.directory.write(record)
    client.create_experiment("plugged", (tmp_path / "bucket").as_uri())
    run.sync("--to", uri)
    run.check()


def test_a_database_with_options_is_remembered(project, tracked):
    shutil.copy(Path(tracked["dir"]).parent / "mlflow/mlflow.db", "team.db")
    uri = f"sqlite:///{project.path}/team.db?timeout=1234&isolation_level=DEFERRED"
    client = mlflow_client(uri.partition("?")[0])  # under the same URI, a forked mirror would share its connection
    client.create_experiment("team", (project.path / "bucket").as_uri())
    paused = project.train(ON + uri, "train/seed=3", "run/experiment=team", flags=["--until", "2 steps"])
    finished = project.json("resume", paused["id"])
    assert project.json("sync")[0]["to"] == uri
    assert_mirrored(finished, client)


@pytest.mark.parametrize(
    ("given", "without_secrets"),
    [
        ("postgresql://db.invalid/runs?sslmode=require", "postgresql://db.invalid/runs?sslmode=require"),
        (
            "postgresql://db.invalid/runs?password=hunter2&sslmode=require",
            "postgresql://db.invalid/runs?sslmode=require",
        ),
        ("https://me:hunter2@mlflow.invalid/team", "https://mlflow.invalid/team"),
    ],
)
def test_a_remembered_uri_keeps_all_but_its_secrets(tracked, given, without_secrets, monkeypatch):
    directory = RunDirectory(Path(tracked["dir"]))
    record = directory.read()
    record.tracking = Target(directory.root, given).public_uri
    assert choose_sync_target(directory, record).uri == without_secrets
    record.config["tracking"]["mlflow"] = record.tracking
    monkeypatch.setenv("MLFLOW_TRACKING_URI", given)
    assert choose_sync_target(directory, record).uri == given


@pytest.fixture
def exportable(monkeypatch):
    def graph(task):
        return runner.Graph(task.head, {"x": torch.ones(1, 16)}, ["logits"], varying={"x": "batch", "logits": "batch"})

    monkeypatch.setattr(runner.Task, "graph", graph)


def assert_registered(uri, model, checkpoint):
    import mlflow

    mlflow.set_tracking_uri(uri)
    try:
        loaded = mlflow.pyfunc.load_model(model["uri"])
    finally:
        mlflow.set_tracking_uri(None)
    x, weights = torch.linspace(-1, 1, 48).view(3, 16), torch.load(checkpoint)["model"]
    expected = x @ weights["head.weight"].T + weights["head.bias"]
    assert loaded.predict({"x": x.numpy()})["logits"] == pytest.approx(expected.numpy(), abs=1e-5)


def test_a_model_is_registered_once_and_moves_with_its_root(project, moved, exportable):
    def register(*arguments):
        return project.json("export", moved["id"], "--register", "Zoë's 100% toy", *arguments)[0]["registered"]

    first = register()
    assert (first["version"], first["is_new"]) == (1, True)
    assert register("--format", "mlflow") == first | {"is_new": False}
    other = min(RunDirectory(Path(moved["dir"])).checkpoints().keys() - {moved["best"]["step"]})
    assert register("--at", other)["version"] == 2
    version = mlflow_client(project.root).get_model_version(first["name"], "1")
    assert (version.run_id, version.tags["runner.id"]) == (moved["mlflow_run_id"], moved["id"])
    root = project.root.rename("elsewhere").absolute()
    project("sync", moved["id"], "--root", root)
    assert_registered(f"sqlite:///{root}/mlflow/mlflow.db", first, root / moved["id"] / "best.pt")


def test_a_server_registers_a_run_that_it_lacks_and_a_dead_one_is_named(project, run, proxy, server, exportable):
    command = ["export", run.directory.path, "--register", "toy"]
    best = torch.load(run.directory.best_file)
    save_checkpoint(run.directory.best_file, best | {"id": run.directory.path.name})  # the copy has an id of its own
    (result,) = project.json(*command)
    assert_registered(server.uri, result["registered"], run.directory.best_file)
    proxy.stop()
    message = project(*command, "-m", f"{ON}{proxy.uri.replace('//', '//me:hunter2@')}", code=1).stderr
    assert "did not register it" in message and "Run the command again" in message and "hunter2" not in message
