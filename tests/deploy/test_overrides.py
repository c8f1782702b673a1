"""Each `-m` on a trained model has its effect or is refused, and no score outlives the settings that it is of."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from built_in import build, write_set
from drawn_sets import disc, discs
from PIL import Image
from safetensors import safe_open

import runner
from runner.config.layers import read_layers
from runner.deploy.overrides import refuse_unused
from runner.engine.trained import open_trained
from runner.tasks.keypoints import Keypoints

pytestmark = pytest.mark.slow

TINY = ["data/size=64", "train/steps=1", "train/batch_size=2", "eval/limit=2", "log/images=off"]
MODELS = {
    "centernet": ["data/root=set", "model/width=4", "model/depth=1", "model/neck_width=8"],
    "yolo2": ["data/root=set", "model/backbone=tiny", "model/width=0.03", "model/anchor_count=1"],
    "classify": ["data/root=discs", "model/width=4"],
    "siamese": ["data/root=discs", "model/width=4", "model/dimensions=4", "data/partners=1", "eval/limit=9"],
    "keypoints": ["data/root=set", "model/width=4", "model/neck_width=8"],
}
USES = {"eval": ("data", "eval"), "predict": ("predict", "annotate"), "extract": ("data", "extract")}


@pytest.fixture(scope="module")
def runs(module_project):
    (module_project.path / "set").mkdir()
    write_set(module_project.path / "set")
    discs(module_project.path / "discs")
    return {name: module_project.train(f"task/name={name}", *TINY, *more)["dir"] for name, more in MODELS.items()}


@pytest.fixture(scope="module")
def shapes(module_project):
    """A detector of three classes, whose step 1 is saved but was never scored."""
    more = ["data/root=generated:shapes", "train/steps=2", "save/every=1 step", "eval/every=off"]
    return module_project.train("task/name=centernet", *TINY, *MODELS["centernet"], *more)


@pytest.mark.parametrize(
    ("task", "setting", "applied_by"),
    [
        ("centernet", "optim/lr=0.5", ""),
        ("centernet", "train/epochs=3", ""),
        ("centernet", "train/seed=3", ""),
        ("centernet", "task/version=2", ""),
        ("centernet", "eval/limit=2", ""),  # the run's own value, which only training applies
        ("centernet", "eval/metric=map50", ""),
        ("centernet", "loss/size=2", ""),
        ("centernet", "augment/scale=1 1", ""),
        ("centernet", "system/compile=true", ""),
        ("centernet", "system/processes=2", "extract"),
        ("centernet", "data/splits=val=train", "eval extract"),
        ("centernet", "system/workers=0", "eval predict extract"),
        ("centernet", "train/steps=1", "eval predict extract"),  # true as it is
        ("yolo2", "model/anchor_count=3", ""),
        ("yolo2", "multiscale/scale=1 2", ""),
        ("classify", "model/dropout=0.5", ""),
        ("classify", "model/label_smoothing=0.5", ""),
        ("classify", "model/mirror=true", "eval predict"),
        ("siamese", "data/partners=2", "eval"),
        ("siamese", "model/margin=0.3", "eval"),
        ("siamese", "data/reference=a.png", "predict"),
        ("keypoints", "data/flip_pairs=start=end", ""),
        ("keypoints", "model/tolerance=0.5", "eval"),
        ("keypoints", "model/threshold=0.5", "predict"),
    ],
)
def test_a_setting_is_refused_by_the_commands_that_would_ignore_it(runs, task, setting, applied_by):
    trained = open_trained(Path(), runs[task], None, read_layers((), [setting]))
    for command, uses in USES.items():
        if command in applied_by:
            refuse_unused(trained, command, uses)
        else:
            with pytest.raises(runner.InputError, match=setting.partition("=")[0]):
                refuse_unused(trained, command, uses)


def test_each_command_refuses_by_name(project, runs):
    disc(Path("a.png"), "red")
    for command in (["eval"], ["predict", "a.png"], ["export"], ["extract"]):
        message = project.refuses(command[0], runs["classify"], *command[1:], "-m", "optim/lr=1", "augment/hue=0.1")
        assert "optim/lr, augment/hue" in message
    assert "model/threshold" in project.refuses("predict", runs["keypoints"], "a.png", "--threshold=1", "--no-annotate")
    assert "needs a GPU" in project.refuses("eval", runs["classify"], "-m", "train/precision=fp16")
    assert "model/anchors" in project.refuses("eval", runs["yolo2"], "-m", "model/anchors=9x9")
    assert not Path("export").exists()


def test_load_refuses_what_the_task_cannot_apply(runs):
    assert runner.load(runs["yolo2"], modify=["augment/hue=0.1"]).augment.hue == 0.1
    with pytest.raises(runner.InputError, match="model/anchor_count, system/device"):
        runner.load(runs["yolo2"], modify=["model/anchor_count=2", "system/device=cuda"])


def test_training_names_the_settings_that_it_ignores(module_project, runs):
    settings = ["task/name=centernet", *TINY, *MODELS["centernet"], "augment/blur_sigma=3", "augment/hue=0.1"]
    assert "no effect but on the id: augment/blur_sigma." in module_project("train", "-q", "-m", *settings).stderr
    more = ["data/root=set/photos", "data/val_share=0.5"]
    assert "data/val_share has no effect" in module_project("train", "-m", "task/name=classify", *TINY, *more).stderr


def test_losses_that_are_defined_differently_are_not_ranked_together(module_project, runs):
    for setting in ("optim/lr=0.1", "optim/lr=0.2", "model/label_smoothing=0.1", "loss/class=2"):
        module_project.train("task/name=classify", *TINY, *MODELS["classify"], "eval/metric=loss", setting)
    assert sum(run["best"]["metric"] == "loss" for run in module_project.json("best")) == 3


def test_read_opens_an_image_as_predict_does(project, runs):
    image = Image.new("RGBA", (64, 64))
    image.paste("black", (0, 0, 32, 64))
    image.save("a.png")
    assert runner.load(runs["classify"]).read(Path("a.png"))["image"].unique().tolist() == [0, 114]


def test_the_settings_of_the_loss_apply_once_it_is_computed(project, runs):
    def loss(*settings):
        return project.json("eval", runs["classify"], "-m", "eval/metric=loss", *settings)["metrics"]["loss"]

    assert loss("loss/class=2", "model/class_weights=red=3 green=3 blue=3") == pytest.approx(6 * loss())


@pytest.mark.parametrize("name", [*MODELS, "fcos"])
def test_a_task_declares_only_keys_that_it_has(module_project, runs, name):
    task = build(
        name, module_project.path / "set", **({"backbone": "small", "neck_width": 32} if name == "fcos" else {})
    )
    sections = {"data": task.data, "model": task.settings, "augment": task.augment}
    sections |= {"multiscale": task.multiscale} if name == "yolo2" else {}
    keys = {f"{section}/{key}" for section, values in sections.items() for key, _ in values}
    assert set(task.configure_uses()) - keys == {"train/seed"}


def test_a_classifier_is_narrowed_to_some_classes(project, runs):
    narrowed = ["-m", "data/classes=red green"]
    disc(Path("a.png"), "blue")
    (whole,), (part,) = (project.json("predict", runs["classify"], "a.png", *more) for more in ([], narrowed))
    kept = {name: score for name, score in zip(whole["labels"], whole["scores"], strict=True) if name != "blue"}
    assert part["labels"] == list(kept)
    assert part["scores"] == pytest.approx(np.array(list(kept.values())) / sum(kept.values()))
    scores = project.json("eval", runs["classify"], *narrowed, "--predictions", "found.json")["metrics"]
    assert [name for name in scores if "/" in name] == ["recall/green", "recall/red"]
    assert all(record["image"].startswith(record["truth"]) for record in json.loads(Path("found.json").read_text()))
    assert "two or more" in project.refuses("eval", runs["classify"], "-m", "data/classes=red")
    for task in ("classify", "siamese", "keypoints"):
        assert "redd" in project.refuses("eval", runs[task], "-m", "data/classes=redd green")


def test_keypoints_are_narrowed_to_some_classes(tmp_path):
    write_set(tmp_path)
    for file in tmp_path.glob("annotations/*.json"):
        content = json.loads(file.read_text())
        content["categories"].append(content["categories"][0] | {"id": 2, "name": "lid"})
        content["annotations"][0]["category_id"] = 2
        file.write_text(json.dumps(content))
    task = build("keypoints", tmp_path)
    only_lids = task.data.model_copy(update={"classes": ("lid",)})
    narrowed = Keypoints(only_lids, task.settings, task.augment, Keypoints.describe(task.data))
    assert (len(task.dataset("val")), len(narrowed.dataset("val"))) == (16, 1)


def test_detections_that_the_data_has_no_id_for_are_named(tmp_path, caplog):
    record = {"image_id": 1, "boxes": [[0, 0, 1, 1]] * 2, "scores": [0.9, 0.8], "labels": ["box", "other"]}
    assert len(build("centernet", write_set(tmp_path)).results([record], "val")) == 1
    assert "detections of other are left out" in caplog.text


def test_runs_with_another_tolerance_are_not_ranked_together(module_project, runs):
    for setting in ("model/tolerance=0.5", "model/sigma=2"):
        module_project.train("task/name=keypoints", *TINY, *MODELS["keypoints"], setting)
    leaders = [run["config"]["model"] for run in module_project.json("best") if run["best"]["metric"] == "pck"]
    assert sorted(model["tolerance"] for model in leaders) == [0.1, 0.5]
    assert runner.load(runs["keypoints"]).configure_scoring() == {}  # so released runs keep their key


def test_an_export_has_only_the_classes_and_the_scores_of_its_settings(project, shapes):
    def scores(*arguments):
        project("export", shapes["dir"], "-o", "a.safetensors", *arguments)
        with safe_open("a.safetensors", "pt") as file:
            return json.loads(file.metadata()["scores"])

    assert scores() == shapes["best"]["scores"]
    assert scores("--at", "1") == scores("-m", "data/size=96") == {}
    result = project("export", shapes["dir"], "-o", "a.onnx", "-m", "data/classes=square", "model/max_detections=900")
    assert "no scores" in result.stderr
    session = onnxruntime.InferenceSession("a.onnx")
    metadata = session.get_modelmeta().custom_metadata_map
    (labels,) = session.run(["labels"], {"image": np.random.default_rng(0).integers(0, 255, (1, 3, 64, 64), np.uint8)})
    assert ({json.loads(metadata["classes"])[label] for label in labels}, metadata["scores"]) == ({"square"}, "{}")


def test_copies_are_drawn_with_a_threshold_only_if_it_was_measured_for_them(project, shapes):
    def has_boxes(*arguments):
        project("predict", shapes["dir"], "a.png", *arguments)
        return not np.array_equal(Image.open("predictions/a.png"), image)

    image = Image.fromarray(runner.load(shapes["dir"]).splits.source.pixels("val/0000"))
    image.save("a.png")
    assert shapes["best"]["scores"]["threshold"] < 0.1  # and so is every score, after two steps
    assert has_boxes()
    assert not has_boxes("--at", "1")
    assert not has_boxes("-m", "model/max_detections=99")
    assert has_boxes("--at", "1", "--threshold", "0.01")  # the run's own value
