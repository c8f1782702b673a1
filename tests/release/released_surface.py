"""How to observe the public surface: commands, Python names, weight names, and the fields of JSON and of files."""

import dataclasses
import inspect
import json
import pkgutil
from pathlib import Path

import click
import torch
from released_ids import BUILT_IN
from released_project import command, project, report, stand_in_slurm

import runner
from runner.cli import main

SECTIONS = [
    "runner.tasks.centernet:CenterNetModel",
    "runner.tasks.yolo2:Yolo2Model",
    "runner.tasks.yolo2:Multiscale",
    "runner.tasks.torchvision_detector:TorchvisionModel",
    "runner.tasks.classify:ClassifyModel",
    "runner.tasks.siamese:SiameseModel",
    "runner.tasks.keypoints:KeypointsModel",
    "runner.data.section:DetectionData",
    "runner.data.augment:Augment",
    "runner.data.image_section:FolderData",
    "runner.data.views:ViewAugment",
    "runner.data.pairs:PairData",
    "runner.data.poses:PoseData",
]
PICKLED = [
    "runner.sweep.slurm_job:Work",
    "runner.engine.options:Options",
    "runner.logs:Logging",
    "runner.config.intervals:Interval",
    "runner.store.directory:RunDirectory",
]
IMPORT_PATHS = [
    *BUILT_IN.values(),
    *SECTIONS,
    *PICKLED,
    "runner.tasks.detector:Detector",
    "runner.tasks.detector:Detections",
    "runner.data.detection:Batch",
    "runner.logs:ConsoleFormatter",
    "runner.logs:ConsoleHandler",
]
DETECTOR_HOOKS = ("detect", "confidence_maps", "greatest_size")
# Keys inside these are pinned with the ids or the weights, or are torch's own, or depend on the machine.
OPAQUE = (".config", ".identity", ".origins", ".bases", ".model", ".param_groups[]", ".packages")

MODELS = {
    "centernet": ("centernet", {}),
    "centernet on timm": ("centernet", {"backbone": "resnet10t"}),
    "yolo2 darknet19": ("yolo2", {"width": 0.05}),
    "yolo2 tiny": ("yolo2", {"backbone": "tiny", "width": 0.05, "stride": 16, "anchors": "8x8 20x30"}),
    "yolo2 on timm": ("yolo2", {"backbone": "resnet10t", "width": 0.05}),
    **{
        f"torchvision {name}": ("torchvision", {"name": name, "backbone": "small", "neck_width": 32})
        for name in ("fasterrcnn", "retinanet", "fcos", "ssdlite")
    },
    "torchvision's own ssdlite": ("torchvision", {"name": "ssdlite"}),
    "torchvision on timm": ("torchvision", {"name": "fcos", "backbone": "resnet10t", "neck_width": 32}),
    **{name: (name, {}) for name in ("classify", "siamese", "keypoints")},
    **{f"{name} on timm": (name, {"backbone": "resnet10t"}) for name in ("classify", "siamese", "keypoints")},
}


def commands():
    """Each command's arguments by position, and its options by each of their spellings."""
    top = click.Context(main, **main.context_settings)
    found = {name: click.Context(main.get_command(top, name), parent=top) for name in main.list_commands(top)}
    return {name: _parameters(context) for name, context in ({"runner": top} | found).items()}


def _parameters(context):
    found, position = {}, 0
    for parameter in context.command.get_params(context):
        # Only what is allowed is written down, so that allowing more is an addition.
        facts = {"optional": not parameter.required, "repeats": parameter.multiple or parameter.nargs == -1}
        facts = {key: True for key, holds in facts.items() if holds}
        facts |= {f"accepts {choice}": True for choice in getattr(parameter.type, "choices", ())}
        if isinstance(parameter.default, str | int | float | Path) and parameter.default is not False:
            facts["default"] = str(parameter.default)
        if isinstance(parameter, click.Argument):
            position += 1
            found[f"argument {position}"] = facts
            continue
        facts |= {"takes a value": not parameter.is_flag, "same as": max(parameter.opts, key=len)}
        found |= dict.fromkeys([*parameter.opts, *parameter.secondary_opts], facts)
    return found


def python_names():
    """What each name in `runner.__all__` and each kept import path offers."""
    found = {name: _offers(getattr(runner, name)) for name in runner.__all__}
    return found | {path: _offers(pkgutil.resolve_name(path)) for path in IMPORT_PATHS}


def _offers(thing):
    if not isinstance(thing, type):
        return _signature(thing) if callable(thing) else {}
    public = [runner.Task, runner.Section, runner.RunnerError, pkgutil.resolve_name("runner.tasks.detector:Detector")]
    bases = [base for base in thing.__mro__[1:] if base in public or not base.__module__.startswith("runner")]
    found = {f"is a {base.__name__}": True for base in bases if base is not object}
    if issubclass(thing, runner.Section):
        return found | {"keys": dict.fromkeys(thing.model_fields, True)}
    if issubclass(thing, runner.RunnerError):
        return found | {"exit_code": thing.exit_code}
    if issubclass(thing, dict):
        return found | {"keys": dict.fromkeys(thing.__annotations__, True)}
    if dataclasses.is_dataclass(thing) or issubclass(thing, tuple):
        return found | {"fields": {name: i for i, name in enumerate(inspect.signature(thing).parameters)}}
    if thing in (runner.Task, runner.Callback):
        names = [name for name in vars(thing) if not name.startswith("_")]
    elif issubclass(thing, runner.Task):
        names = ["__init__", "metric", "mode", "loss_weights", *(n for n in DETECTOR_HOOKS if hasattr(thing, n))]
    else:
        names = []
    members = {name: getattr(thing, name) for name in names}
    return found | {
        name: _signature(member) if callable(member) else _plain(member) for name, member in members.items()
    }


def _signature(function):
    parameters = inspect.signature(function).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    found = {"required": " ".join(p.name for p in named if p.default is p.empty)}
    found |= {p.kind.description: True for p in parameters if p not in named}
    found |= {f"position of {p.name}": i for i, p in enumerate(named) if p.kind is not p.KEYWORD_ONLY}
    return found | {f"default of {p.name}": repr(p.default) for p in named if p.default is not p.empty}


def _plain(value):
    return json.loads(json.dumps(value, default=lambda v: dataclasses.asdict(v) if dataclasses.is_dataclass(v) else ""))


def weights(name):
    """The names and shapes of the weights of one of `MODELS`, built by hand, in order."""
    task_name, model = MODELS[name]
    task_class = pkgutil.resolve_name(BUILT_IN[task_name])
    by_name = {path.partition(":")[2]: pkgutil.resolve_name(path) for path in SECTIONS}
    data = {"classify": "FolderData", "siamese": "PairData", "keypoints": "PoseData"}.get(task_name, "DetectionData")
    with project() as folder:
        root = folder / ("things/photos" if task_name in ("classify", "siamese") else "things")
        arguments = {
            "data": by_name[data](root=root, size=128),
            "model": by_name[f"{task_class.__name__.removesuffix('Detector')}Model"](**model),
            "augment": by_name["Augment" if data == "DetectionData" else "ViewAugment"](),
        }
        if task_name == "yolo2":
            info = task_class.describe(arguments["data"], arguments["model"])
            arguments |= {"multiscale": by_name["Multiscale"](), "info": info}
        elif task_name != "siamese":
            arguments["info"] = task_class.describe(arguments["data"])
        task = task_class(**arguments)
    parameters = dict(task.named_parameters())
    return {
        "weights": [
            f"{key} {'x'.join(map(str, value.shape))}{'' if key in parameters else ' buffer'}"
            for key, value in task.state_dict().items()
        ],
        "groups": {group: len(list(members)) for group, members in task.parameter_groups().items()},
    }


def fields(value, path=""):
    """Every path into a nested value with the kinds of value found there, as in `best.scores.map: number`.

    Null counts as no kind, since a field may gain a value.
    """
    found = {path: True} if path else {}
    kinds = {bool: "boolean", int: "number", float: "number", str: "text", torch.Tensor: "tensor"}
    if isinstance(value, dict) and not path.endswith(OPAQUE):
        for key, item in value.items():
            found |= fields(item, f"{path}.{key}")
    elif isinstance(value, list | tuple):
        for item in value:
            found |= fields(item, f"{path}[]")
    elif type(value) in kinds:
        found[f"{path}: {kinds[type(value)]}"] = True
    return found


def reports():
    """The fields of each command's JSON, of the files in a run that is made anew, and of `runner.train`'s result."""
    found = {}

    def note(label, *arguments):
        found[label] = report(*arguments)
        return found[label]

    quiet = ["-c", "base.ini"]
    with project(stored_runs=True):
        note("id", "id", "-c", "regression.ini")
        note("config", "config", "-c", "regression.ini")
        run = note("train", "train", "-c", "regression.ini", "-r", "new", "-m", "train/seed=4", "--until", "5 steps")
        note("resume", "resume", "new")
        note("finetune", "finetune", "-f", "new", "-i", "head", *quiet, "-r", "tuned", "-m", "train/steps=2")
        note("fork", "fork", "new", *quiet, "-r", "forked", "-m", "train/steps=14")
        note("eval", "eval", "detector")
        note("show", "show", "detector")
        note("show of a finetune", "show", "tuned")
        note("show of a fork", "show", "forked")
        note("ls", "ls")
        note("best", "best")
        note("best across seeds", "best", "--across-seeds")
        note("diff", "diff", "new", "forked")
        found["plot"] = {metric: list(runs.values()) for metric, runs in report("plot", "new").items()}
        note("tag", "tag", "new", "a=b", "--note", "text")
        note("sweep", "sweep", "-c", "regression.ini", "-g", "train/seed=4,5", "--dry-run")
        note("lr-find", "lr-find", "-c", "regression.ini", "--steps", "20")
        note("data", "data", "things")
        image = min(Path("things/photos/red").iterdir())
        note("predict of a detector", "predict", "detector", image)
        note("predict of a classifier", "predict", "classifier", image)
        note("export", "export", "detector")
        note("extract", "extract", "classifier")
        command("train", "-c", "regression.ini", "-r", "failed", "-m", "task/gain=1e38", code=1)
        note("replay", "replay", "failed")
        with stand_in_slurm():
            note("train on SLURM", "train", "-c", "regression.ini", "-r", "queued", "-m", "train/seed=6", "--slurm")
            note("gc", "gc", "--dry-run")
            note("rm", "rm", "forked", "--yes")
        note("reindex", "reindex")

        folder = Path(run["dir"])
        found["run.json"] = json.loads((folder / "run.json").read_text())
        lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        found["metrics.jsonl"] = [{k: v for k, v in line.items() if not k.startswith("system/")} for line in lines]
        found["checkpoint"] = torch.load(run["checkpoint"], weights_only=True)
        found["best.pt"] = torch.load(folder / "best.pt", weights_only=True)
        found["files"] = dict.fromkeys(sorted(file.name for file in folder.glob("[!.]*")))
        found["best.pt of a classifier"] = torch.load(
            report("train", "-c", "classifier.ini", "-m", "train/steps=1")["best"]["path"], weights_only=True
        )
        result = runner.train("regression.ini", modify={"train/seed": 4}, quiet=True)
        found["runner.train"] = {name: getattr(result, name, None) for name in dir(result) if name in run}
        found["runner.train"]["to_json"] = result.to_json()
        # A store that cannot be made gives the same fields, without the ten seconds that making one takes.
        refused = command("sync", "tuned", "--to", "sqlite:///base.ini/mlflow.db", "--json", code=1)
        found["sync"] = json.loads(refused.stdout)
    return {label: fields(value) for label, value in found.items()}
