"""Choose the formats and the files of an export, and write them."""

import logging
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from runner.deploy.export import mlflow_model
from runner.deploy.export.card import model_card
from runner.deploy.export.generated import free_path, write_generated
from runner.deploy.export.onnx_graph import CheckedGraph, checked_graph
from runner.deploy.export.script import standalone_script, usable_process
from runner.deploy.export.usage import onnx_usage, safetensors_usage
from runner.deploy.export.weights import to_safetensors
from runner.deploy.overrides import measured_scores, refuse_unused
from runner.engine.task import Use, defines
from runner.engine.trained import Trained
from runner.errors import InputError, abridge, suggest
from runner.system import extras

log = logging.getLogger(__name__)

FILE_FORMATS = ("safetensors", "onnx")
FORMATS = (*FILE_FORMATS, "mlflow")


def export_trained(
    trained: Trained,
    output: Path,
    formats: Sequence[str] = (),
    register: str | None = None,
    *,
    single_image: bool = False,
    root: Path | None = None,
) -> list[dict[str, Any]]:
    """Export a model, and return a summary of each format, with its `format` and `path`.

    In a folder, a summary also has the path of the model `card`, and that of ONNX has its `script`.

    Args:
        trained: The model.
        output: A folder, or a .safetensors or .onnx file.
        formats: Some of `FORMATS`. With none, they follow from the file's suffix, or else from what the task offers.
        register: The name under which the MLflow model enters the model registry.
        single_image: Keep a detector's graph to a batch of one, so that it has no loop.
        root: The root whose MLflow store registers a checkpoint that is outside any run.
    """
    paths = _paths(trained, output, formats, register)
    in_folder, has_graph = output not in paths.values(), paths.keys() != {"safetensors"}
    # The metadata carries the settings to predict with, and an ONNX graph is checked on the data.
    uses: tuple[Use, ...] = ("predict", "annotate", "data") if has_graph else ("predict", "annotate")
    refuse_unused(trained, "export" if register is None else "export --register", uses)
    if single_image and not has_graph:
        raise InputError("--single-image changes only an ONNX graph, and this export has none. Leave it out.")
    if "mlflow" in paths:
        mlflow_model.check_folder(paths["mlflow"])
    registry = None if register is None else (register, mlflow_model.choose_registry(trained, register, root))

    results: dict[str, dict[str, Any]] = {}
    usage: list[str] = []
    graph: CheckedGraph | None = None
    process = None
    if "safetensors" in paths:
        results["safetensors"] = to_safetensors(trained, paths["safetensors"])
    if has_graph:
        graph = checked_graph(trained, paths.get("onnx") or paths["mlflow"], single_image)
        process = usable_process(trained.task, graph.source) if in_folder else None
    if graph and "onnx" in paths:
        results["onnx"] = graph.write(paths["onnx"])
        if process:
            script = results["onnx"]["script"] = free_path(output / "predict.py")
            write_generated(script, standalone_script(process, script.stem))
        usage += onnx_usage(graph, results["onnx"].get("script"))
    if in_folder and results:
        usage += safetensors_usage() if "safetensors" in paths else ()
        card = free_path(output / "MODEL_CARD.md")
        write_generated(card, model_card(trained, usage, graph.settings if graph else {}))
        results = {name: result | {"card": card} for name, result in results.items()}
    if graph and "mlflow" in paths:
        results["mlflow"] = mlflow_model.to_mlflow(trained, graph, process, paths["mlflow"], registry)
    if not measured_scores(trained):
        what = f"with the given {abridge(sorted(trained.altered))}" if trained.altered else "for these weights and code"
        log.warning("The metadata has no scores and no best threshold, since none were measured %s.", what)
    return [results[name] for name in paths]


def _paths(trained: Trained, output: Path, formats: Sequence[str], register: str | None) -> dict[str, Path]:
    """Where each format of the export goes."""
    for name in formats:
        if name not in FORMATS:
            raise InputError(f"{name!r} is no format to export to. {suggest(name, FORMATS)}")
    if register is not None and "mlflow" not in (formats := formats or ["mlflow"]):
        raise InputError("Only an MLflow model can be registered. Add --format mlflow.")
    if (suffix := output.suffix.lower()[1:]) in FILE_FORMATS:
        if set(formats) - {suffix}:
            raise InputError(f"{output} cannot hold {abridge(set(formats) - {suffix})}. Give a folder as --output.")
        return {suffix: output}
    if not formats:
        formats = FILE_FORMATS if defines(type(trained.task), "graph") else ["safetensors"]
        # The lack of the extra is an error only where an earlier export's graph would stay beside the new weights.
        lacks_extra = "onnx" in formats and not all(map(find_spec, ("onnx", "onnxruntime")))
        if lacks_extra and not (output / "model.onnx").exists():
            log.warning("Only the weights are exported. %s", extras.missing("onnx", "ONNX"))
            formats = ["safetensors"]
    return {name: output / ("mlflow" if name == "mlflow" else f"model.{name}") for name in formats}
