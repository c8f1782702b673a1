"""Write a trained task as an ONNX graph that onnxruntime is seen to run alike."""

import dataclasses
import io
import json
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from runner import logs
from runner.deploy import thresholds
from runner.deploy.export.weights import metadata
from runner.deploy.overrides import measured_scores
from runner.engine.loading.datasets import open_split
from runner.engine.serialization import as_json
from runner.engine.task import Graph
from runner.engine.trained import Trained
from runner.errors import InputError, RunnerError
from runner.system import atomic, extras

log = logging.getLogger(__name__)

OPSET = 18
TOLERANCE = 1e-3
CHECKED_SAMPLES = 4


@dataclass(frozen=True)
class CheckedGraph:
    """An ONNX graph that onnxruntime runs as torch runs its `source`."""

    source: Graph
    content: bytes
    settings: dict[str, Any]
    """What its pre- and post-processing needs, as the metadata has it."""
    inputs: dict[str, tuple[str, list[Any]]]
    """The NumPy type and the shape of each, by name."""
    outputs: dict[str, tuple[str, list[Any]]]
    summary: dict[str, Any]
    """How it was checked."""

    def write(self, path: Path) -> dict[str, Any]:
        """Write the graph to `path`, and return a summary."""
        with atomic.replacing(path) as file:
            file.write(self.content)
        return {"format": "onnx", "path": path} | self.summary


def to_onnx(trained: Trained, path: Path) -> dict[str, Any]:
    """Write the graph of the `trained` task to `path`, and return a summary. Nothing is written unless onnxruntime
    agrees with torch.
    """
    return checked_graph(trained, path).write(path)


def checked_graph(trained: Trained, path: Path, single_sample: bool = False) -> CheckedGraph:
    """Trace the graph of the `trained` task and check it. An error names `path` as the file that is not written.

    A graph with `padding` gets a loop over its batch, unless it is to take a `single_sample`.
    """
    try:
        import onnx
        import onnxruntime
    except ImportError:
        raise extras.missing("onnx", "ONNX") from None
    if (graph := trained.task.graph()) is None:
        raise InputError(f"{type(trained.task).__name__} has no `graph` method, so only --format safetensors works.")
    if single_sample and not graph.padding:
        raise InputError("--single-image takes the loop out of a detector's graph, and this has none. Leave it out.")
    probes = [(inputs, _in_torch(graph, inputs)) for inputs in _probes(trained, graph)]
    is_looped = bool(graph.padding) and not single_sample
    try:
        model = _looped(graph, probes[0][1]) if is_looped else onnx.load_from_string(_trace(graph))
    except torch.onnx.OnnxExporterError as error:
        raise _not_exportable("ONNX cannot express this model", error) from None
    settings = _settings(trained, graph)
    described = {"threshold": json.dumps(settings["threshold"])} if "threshold" in settings else {}
    onnx.helper.set_model_props(model, metadata(trained) | described | {"settings": json.dumps(settings)})
    content = model.SerializeToString()

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    with _runtime_errors_explained():
        session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])

    def run(inputs: Sequence[Tensor]) -> list[Tensor]:
        feed = {name: value.numpy() for name, value in zip(graph.example, inputs, strict=True)}
        with _runtime_errors_explained():
            return list(map(torch.tensor, session.run(None, feed)))

    found = torch.cat([graph.errors(expected, run(inputs)) for inputs, expected in probes])
    worst = float(found.max()) if len(found) else None
    if worst is None:
        log.warning("onnxruntime runs the graph, but it is unchecked: neither it nor torch gave any output to compare.")
    elif not worst <= TOLERANCE:
        raise RunnerError(
            f"onnxruntime differs from torch by {worst:.3g}, over the limit of {TOLERANCE}. {path} was not written."
        )
    summary = {"inputs_checked": len(probes), "values_compared": len(found), "largest_error": worst}
    inputs = _signature(session.get_inputs(), probes[0][0])
    return CheckedGraph(graph, content, settings, inputs, _signature(session.get_outputs(), probes[0][1]), summary)


def _settings(trained: Trained, graph: Graph) -> dict[str, Any]:
    """The graph's settings, with the threshold that `runner predict` would draw with."""
    settings = dict(graph.settings)
    if "threshold" in settings:
        if (given := trained.settings.get("model/threshold")) and not given.removes:
            settings["threshold"] = trained.config.values["model"]["threshold"]
        elif chosen := thresholds.stored(trained):
            by_class = {key.partition("/")[2]: value for key, value in chosen["thresholds"].items()}
            settings |= {"threshold": by_class.pop("")} | ({"class_thresholds": by_class} if by_class else {})
        else:
            settings["threshold"] = measured_scores(trained).get("threshold", settings["threshold"])
    return dict(as_json(settings))


def _signature(arguments: Sequence[Any], examples: Sequence[Tensor]) -> dict[str, tuple[str, list[Any]]]:
    """Only a first side may vary. A trace often does not know the others, so they are taken from the `examples`."""
    return {
        argument.name: (str(example.numpy().dtype), [*argument.shape[:1], *example.shape[1:]])
        for argument, example in zip(arguments, examples, strict=True)
    }


def _in_torch(graph: Graph, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    with torch.no_grad():
        outputs = graph.module.eval()(*inputs)
    return [outputs] if isinstance(outputs, Tensor) else list(outputs)


def _looped(graph: Graph, outputs: Sequence[Tensor]) -> Any:
    """Trace a graph of one sample, and put it into a loop over a batch. `outputs` are those of its example."""
    import onnx

    from runner.deploy.export.batching import INNER, loop_over_batch

    renamed = dataclasses.replace(
        graph,
        example={INNER + name: value for name, value in graph.example.items()},
        outputs=[INNER + name for name in graph.outputs],
        varying={INNER + name: graph.varying.get(name, "rows") for name in graph.outputs},
    )
    model = onnx.load_from_string(_trace(renamed))
    rows = {name: output.shape[1:] for name, output in zip(graph.outputs, outputs, strict=True)}
    loop_over_batch(model, graph.padding, rows)
    return model


@contextmanager
def _runtime_errors_explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's errors have no common base
        raise _not_exportable("onnxruntime cannot run this model", error) from None


def _not_exportable(summary: str, error: Exception) -> InputError:
    reason = str(error).strip().partition("\n")[0].partition("[Caused by")[0].partition(" Please feel free")[0]
    return InputError(
        f"{summary}: {reason[:400].rstrip('. ')}. Replace that operation, or export with --format safetensors."
    )


@contextmanager
def _stdout_discarded() -> Iterator[None]:
    """When an export fails, torch's C++ prints the whole graph to the file descriptor of stdout."""
    sys.stdout.flush()
    saved = os.dup(1)
    try:
        with Path(os.devnull).open("wb") as null:
            os.dup2(null.fileno(), 1)
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def _trace(graph: Graph) -> bytes:
    buffer = io.BytesIO()
    # The tracing exporter, because torchvision's detectors and NMS are written for it.
    with warnings.catch_warnings(), _stdout_discarded(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            graph.module.eval(),
            tuple(graph.example.values()),
            buffer,  # type: ignore[arg-type]
            input_names=list(graph.example),
            output_names=list(graph.outputs),
            dynamic_axes={name: {0: axis} for name, axis in graph.varying.items()},
            opset_version=OPSET,
            dynamo=False,
        )
    return buffer.getvalue()


def _probes(trained: Trained, graph: Graph) -> Iterator[Sequence[Tensor]]:
    """The traced input and, where the data is at hand, others: a trace can freeze what should depend on the input."""
    yield list(graph.example.values())
    if all(name in graph.varying for name in graph.example) and graph.process:  # another size of batch
        yield [torch.cat([value[-1:], value]) for value in graph.example.values()]
    if graph.from_batch is None:
        return
    try:
        with logs.muted(logging.WARNING):
            split = open_split(trained.task, "val", trained.config.train.seed)
    except (InputError, OSError) as error:
        log.warning("The graph is checked on a generated input only, for lack of validation data: %s", error)
        return
    if split:
        for index in range(min(split.size, CHECKED_SAMPLES)):
            yield graph.from_batch(trained.task.collate([split.dataset[index]], None))
