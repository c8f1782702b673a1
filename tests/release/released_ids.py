"""The configs whose ids and keys are pinned, and how to observe them."""

from released_project import command, project, report

BUILT_IN = {
    "centernet": "runner.tasks.centernet:CenterNet",
    "yolo2": "runner.tasks.yolo2:Yolo2",
    "torchvision": "runner.tasks.torchvision_detector:TorchvisionDetector",
    "classify": "runner.tasks.classify:Classify",
    "siamese": "runner.tasks.siamese:Siamese",
    "keypoints": "runner.tasks.keypoints:Keypoints",
}
OWN = ["task/name=regression_task.py:Regression"]
CONFIGS = {
    **{name: [f"task/name={name}", "data/root=things"] for name in (*BUILT_IN, *BUILT_IN.values())},
    "own task": OWN,
    "own task as a module": ["task/name=regression_task:Regression"],
    "own task with an added option": [*OWN, "task/gain=2", "task/version=b", "data/noise=1e-3"],
    "subclass": ["task/name=watched_tasks.py:CenterNet", "data/root=$DATA/./things/"],
    "added data keys": [
        "task/name=centernet",
        "data/root=https://example.org/things.zip",
        "data/size=320x240",
        "data/classes=b a",
        "data/fit=letterbox",
        "data/format=coco",
        "data/splits=val=b, train=a+c",
        f"data/sha256={'AB' * 32}",
    ],
    "averages": [*OWN, "train/swa=75%", "train/freeze=backbone", "train/drop_last=true", "train/nonfinite=skip"],
    "patience": [*OWN, "eval/patience=3", "eval/every=2 epochs", "eval/limit=10", "eval/metric=loss"],
    "groups": [*OWN, "optim/name=SGD", "optim/momentum=0.9", "optim.head/match=head", "optim.head/name=adam"],
    "loss weight": [*OWN, "loss/squares=2"],
    "callback": [*OWN, "callbacks/counter=regression_task.py:Counter", "callbacks.counter/every=1 epoch"],
    "finetune": [*OWN, f"finetune/source={'ab' * 32}", "finetune/ignore=head.*", "finetune/rename=model.="],
    "fork": [*OWN, f"fork/source={'ab' * 32}", "fork/step=4"],
    **{name: [*OWN, f"schedule/name={name}"] for name in ("cosine", "linear", "exponential")},
    "step": [*OWN, "schedule/name=step", "schedule/every=3 epochs", "schedule/warmup=10 steps"],
    "multistep": [*OWN, "schedule/name=multistep", "schedule/milestones=3 epochs, 6 epochs"],
}


def merged(name):
    """The id of one of `CONFIGS`, and every key with its value."""
    with project():
        found = report("config", "-m", *CONFIGS[name])
    return {"id": found["id"], "config": found["config"]}


def file_id(path):
    with project():
        return report("id", "-c", path)["id"]


def recipe_id(*recipe):
    """The id of the config that `runner init` writes."""
    with project():
        command("init", *recipe)
        return command("id").stdout.strip()
