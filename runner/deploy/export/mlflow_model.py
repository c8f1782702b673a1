"""Write a checked graph as an MLflow model, whose code is a script and not a pickle, and register it."""

import hashlib
import inspect
import os
import re
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from runner.deploy.export.card import model_card
from runner.deploy.export.onnx_graph import CheckedGraph
from runner.deploy.export.script import Process, mlflow_script
from runner.deploy.export.usage import mlflow_usage
from runner.engine.trained import Trained
from runner.errors import InputError, RunnerError
from runner.store.directory import resolve_root
from runner.store.mlflow import mirror
from runner.store.mlflow.target import MLFLOW_ENVIRONMENT, Target, choose_sync_target, choose_target
from runner.system import atomic

CODE_FILE = "runner_model.py"
INDEX_FILE = "MLmodel"


def check_folder(folder: Path) -> None:
    """Refuse a `folder` that holds anything but an earlier export, as a root's own `mlflow` folder does."""
    is_empty = not folder.exists() or (folder.is_dir() and not any(folder.glob("[!.]*")))
    if not (is_empty or (folder / CODE_FILE).exists()):
        raise InputError(f"{folder} exists, and is no exported MLflow model. Choose another --output.")


def choose_registry(trained: Trained, name: str, root: Path | None) -> Target:
    """The MLflow store in which the `trained` task is to be registered as `name`: by default, that of its run.

    A lone checkpoint goes to the store of `root`. It may be a stranger's, so the server that it names is ignored.
    """
    if not name.strip() or not name.isprintable() or len(name) > 256 or {"/", ":"} & set(name):
        raise InputError(f"--register {name!r}: a model's name has 1 to 256 characters, and neither / nor : in it.")
    given = trained.config.tracking.mlflow if "tracking/mlflow" in trained.settings else None
    if trained.run and not given:
        return choose_sync_target(trained.run, trained.run.read())
    if (target := choose_target(trained.run.root if trained.run else resolve_root(root), given)) is None:
        raise InputError("MLflow is off, so there is no registry. Name one with -m tracking/mlflow=URI.")
    return target


def to_mlflow(
    trained: Trained, graph: CheckedGraph, process: Process | None, folder: Path, register: tuple[str, Target] | None
) -> dict[str, Any]:
    """Write an MLflow model, and return a summary.

    Args:
        trained: The task.
        graph: Its ONNX graph.
        process: The graph's pre- and post-processing, if it has any.
        folder: Where the model goes.
        register: The name under which it enters a registry, and that registry.
    """
    os.environ.update(MLFLOW_ENVIRONMENT | {"MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false"} | dict(os.environ))
    with tempfile.TemporaryDirectory() as temporary:
        built = Path(temporary, "model")
        with _without_advice():
            script = mlflow_script(process)
            _save(trained, graph, process, script, built)
        atomic.write_text(
            built / "MODEL_CARD.md", model_card(trained, mlflow_usage(graph, bool(process)), graph.settings)
        )
        # The index comes last, so that a kill leaves no model that loads with parts of two exports.
        (folder / INDEX_FILE).unlink(missing_ok=True)
        files = [path.relative_to(built) for path in built.rglob("*") if path.is_file() and path.suffix != ".pyc"]
        for file in sorted(files, key=lambda path: (path.name != CODE_FILE, path.name == INDEX_FILE)):
            with atomic.replacing(folder / file) as copy:
                copy.write((built / file).read_bytes())
        result = {"format": "mlflow", "path": folder} | graph.summary
        if register:
            digest = hashlib.sha256(graph.content + script.encode()).hexdigest()[:16]
            result["registered"] = _register(trained, built, digest, *register)
    return result


@contextmanager
def _without_advice() -> Iterator[None]:
    """Drop MLflow's advice of type hints and an example, from which to infer a schema. It overrules any filter."""
    with warnings.catch_warnings(record=True) as caught:
        yield
    for one in caught:
        if not re.search("Add type hints|input example", str(one.message)):
            warnings.warn_explicit(one.message, one.category, one.filename, one.lineno)


def _save(trained: Trained, graph: CheckedGraph, process: Process | None, script: str, folder: Path) -> None:
    import mlflow.pyfunc
    import numpy as np
    from mlflow.models import ModelSignature
    from mlflow.types import ParamSchema, ParamSpec, Schema, TensorSpec

    def schema(values: dict[str, tuple[str, list[Any]]]) -> Schema:
        return Schema(
            [
                TensorSpec(np.dtype(kind), [side if isinstance(side, int) else -1 for side in shape], name)
                for name, (kind, shape) in values.items()
            ]
        )

    # An input schema would admit only one way to give an image, so a model of images has none.
    signature = None if process else ModelSignature(schema(graph.inputs), schema(graph.outputs))
    has_one = (
        "threshold" in graph.settings and "class_thresholds" not in graph.settings
    )  # its default would overrule those
    if process and has_one and "threshold" in inspect.signature(process).parameters:
        threshold = ParamSpec("threshold", "double", float(graph.settings["threshold"]))
        signature = ModelSignature(params=ParamSchema([threshold]))
    folder.with_name(CODE_FILE).write_text(script, encoding="utf-8")
    folder.with_name("model.onnx").write_bytes(graph.content)
    mlflow.pyfunc.save_model(
        folder,
        python_model=str(folder.with_name(CODE_FILE)),
        artifacts={"model": str(folder.with_name("model.onnx"))},
        signature=signature or False,
        pip_requirements=[f"{name}=={version(name)}" for name in ("mlflow", "numpy", "pillow")] + [_onnxruntime()],
        metadata={"run": trained.state["id"], "step": trained.state["step"]},
    )


def _onnxruntime() -> str:
    """Its requirement. The installed package may be another build, such as onnxruntime-gpu."""
    import onnxruntime

    return f"onnxruntime=={onnxruntime.__version__}"


def _register(trained: Trained, folder: Path, digest: str, name: str, target: Target) -> dict[str, Any]:
    copied = trained.run.mlflow_state() if trained.run else {}
    request = {
        "name": name,
        "folder": str(folder),
        "digest": digest,
        "run_id": copied.get("run_id") if copied.get("target") == target.public_uri else None,
        "tags": {"runner.id": trained.state["id"], "runner.step": str(trained.state["step"])},
    }
    found = mirror.register_model(target, request)
    if isinstance(found, mirror.Failure):
        remedy = found.remedy.replace("`runner sync`", "the command again")
        raise RunnerError(
            f"The model was written, but MLflow at {target} did not register it: {found.reason}. {remedy}"
        )
    return {"name": name, "uri": f"models:/{name}/{found['version']}", "registry": str(target)} | found
