"""A trained detector from the command line: eval, pictures, predict and export."""

import json
import os
import shutil
import sys
from pathlib import Path

import av
import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from safetensors import safe_open

import runner
from runner.data import video
from runner.data.detection.shapes import Shapes
from runner.deploy.export.onnx_graph import _trace
from runner.deploy.inputs import gather
from runner.tasks.detector import Detector, detection_errors

QUICKSTART = Path(__file__).parents[2] / "configs" / "quickstart.ini"
SHORT = ["data/size=64", "train/steps=130", "schedule/warmup=10 steps", "eval/every=off", "log/images=100 steps"]


@pytest.fixture(scope="module")
def run(module_project):
    trained = module_project.json("train", "-c", QUICKSTART, "-m", *SHORT, "tracking/mlflow=off")
    assert trained["best"]["scores"]["map50"] > 0.3
    return trained


def shape(index, size=None):
    image = Image.fromarray(Shapes().pixels(f"test/{index:04}"))
    return image.resize(size) if size else image


@pytest.mark.slow
def test_pictures_over_time(run):
    found = {
        path.name: [int(file.stem) for file in sorted(path.iterdir())]
        for path in Path(run["dir"]).glob("artifacts/images/*")
    }
    of_scores = {name: [130] for name in ("precision_recall", "confusion", "worst")}
    assert found == {"detections": [0, 100, 130], "confidence": [0, 100, 130], **of_scores}


@pytest.mark.slow
def test_long_work_shows_signs_of_life_without_a_terminal(project, run, monkeypatch):
    monkeypatch.setattr("runner.system.heartbeat.SECONDS", 0)
    shape(0).save("one.png")
    assert "Scoring val: 1/" in project("eval", run["dir"], "-m", "model/threshold=0.5").stderr
    assert "Extracting val: " in project("extract", run["dir"], "--split", "val", "-o", "features.npy").stderr
    assert "Predicting: 1 done" in project("predict", run["dir"], "one.png").stderr


@pytest.mark.slow
def test_an_evaluation_is_recorded_and_pycocotools_confirms_it(project, run):
    result = project.json("eval", run["dir"], "--split", "test", "--predictions", "out/results.json")
    project("data", "generated:shapes", "--export-coco", "coco")
    truth = COCO("coco/test.json")
    evaluation = COCOeval(truth, truth.loadRes("out/results.json"), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    assert [result["metrics"][key] for key in ("map", "map50", "map75")] == pytest.approx(
        evaluation.stats[:3], abs=1e-6
    )

    project("eval", run["dir"], "--split", "test")
    assert "not recorded" in project("eval", run["dir"], "--split", "test", "-m", "model/threshold=0.9").stderr
    assert project.json("show", run["dir"])["evaluations"] == [result]
    lines = map(json.loads, Path(run["dir"], "metrics.jsonl").read_text().splitlines())
    assert [(line["step"], line["test/map"]) for line in lines if "test/map" in line] == [
        (130, result["metrics"]["map"])
    ]
    assert Path(run["dir"], "artifacts/images/test_confusion/00000130.png").exists()


@pytest.mark.slow
def test_classes_can_be_narrowed_and_padding_holds_no_boxes(project, run):
    scores = project.json("eval", run["dir"], "-m", "data/classes=square")["metrics"]
    assert scores["map"] == scores["ap/square"] == pytest.approx(run["best"]["scores"]["ap/square"])
    assert "ap/circle" not in scores
    assert "Did you mean square" in project.refuses("eval", run["dir"], "-m", "data/classes=sqare")
    shape(0, (400, 30)).save("strip.png")
    (record,) = project.json("predict", run["dir"], "strip.png", "--threshold", "0", "-m", "data/fit=letterbox")
    assert record["boxes"]
    assert all(right > left and bottom > top for left, top, right, bottom in record["boxes"])


@pytest.mark.slow
def test_predict_on_images_and_folders(project, run):
    shutil.copy(run["best"]["path"], "lone.pt")
    Path("in/deep").mkdir(parents=True)
    shape(0).save("in/a.png")
    shape(0, (512, 256)).save("in/deep/a.JPG", quality=95)
    shape(0).save("a.bmp")
    sideways = Image.Exif()
    sideways[274] = 6
    shape(0).rotate(90).save("in/turned.png", exif=sideways)
    Path("in/notes.txt").write_text("no image")
    records = {record["file"]: record for record in project.json("predict", "lone.pt", "in", "a.bmp")}
    assert list(records.values()) == json.loads(Path("predictions/predictions.json").read_text())
    assert sorted(records) == ["a.bmp", "in/a.png", "in/deep/a.JPG", "in/turned.png"]

    task = runner.load("lone.pt")
    (expected,) = task.predict(task.collate([task.dataset("test")[0]], None))
    (read,) = task.predict(task.collate([task.read(Path("in/turned.png"))], None))
    for record in (records["in/a.png"], records["in/turned.png"], read):
        assert "truth" not in record
        assert record["boxes"][0] == pytest.approx(expected["boxes"][0], abs=1e-3)
    assert np.abs(np.array(records["in/deep/a.JPG"]["boxes"]) / [4, 2, 4, 2] - expected["boxes"][0]).max(1).min() < 2
    copies = {
        str(path.relative_to("predictions")): Image.open(path) for path in Path("predictions").rglob("*.[pJ][nP][gG]")
    }
    assert {name: copy.size for name, copy in copies.items()} == {
        "a.png": (128, 128),
        "a-2.png": (128, 128),
        "turned.png": (128, 128),
        "deep/a.JPG": (512, 256),
    }
    assert not np.array_equal(copies["a.png"], shape(0))
    (strict,) = project.json("predict", "lone.pt", "a.bmp", "--threshold", "0.2", "--no-annotate", "-o", "other")
    assert strict["scores"] == pytest.approx([score for score in expected["scores"] if score > 0.2], abs=1e-5)
    assert [path.name for path in Path("other").iterdir()] == ["predictions.json"]


@pytest.mark.slow
def test_predict_loses_nothing_to_bad_input(project, run):
    shape(0).save("good.png")
    Path("bad.jpg").write_text("no image")
    Path("bad.mp4").write_text("no video")
    Path("empty").mkdir()
    message = project.refuses("predict", run["dir"], "bad.jpg", "good.png", "bad.mp4")
    assert "bad.jpg, bad.mp4" in message
    assert sorted(path.name for path in Path("predictions").iterdir()) == ["good.png", "predictions.json"]
    assert "bad.jpg" in project.refuses("predict", run["dir"], "bad.jpg")
    assert len(json.loads(Path("predictions/predictions.json").read_text())) == 1
    assert "--output" in project.refuses("predict", run["dir"], "good.png", "-o", ".")
    assert np.array_equal(Image.open("good.png"), shape(0))
    assert "does not exist" in project.refuses("predict", run["dir"], "gone.png")
    assert "holds no file" in project.refuses("predict", run["dir"], "empty")


@pytest.mark.slow
def test_predict_takes_or_names_all_that_a_folder_holds(project, run):
    for folder in ("in/real", "disk"):
        Path(folder).mkdir(parents=True)
    for link, target in {"in/linked": "../disk", "in/alias": "real", "disk/loop": "../in", "in/b.png": "a.ppm"}.items():
        Path(link).symlink_to(target)
    for name in ("in/a.ppm", "in/real/c.png", "disk/d.gif", "in/.hidden.png"):
        shape(0).save(name)
    shape(0).save("in/pages.tif", save_all=True, append_images=[shape(1, (64, 32))])
    Path("in/notes.txt").touch()
    os.mkfifo("in/pipe.jpg")
    result = project("predict", run["dir"], "in", "--json")
    assert [(record["file"], record.get("frame"), record["width"]) for record in json.loads(result.stdout)] == [
        *((f"in/{name}", None, 128) for name in ("a.ppm", "b.png", "linked/d.gif")),
        ("in/pages.tif", 0, 128),
        ("in/pages.tif", 1, 64),
        ("in/real/c.png", None, 128),
    ]
    for name in ("alias", "linked/loop", ".hidden.png", "notes.txt", "pipe.jpg"):
        assert f"Left out in/{name}: " in result.stderr
    assert "Records: 6; annotated copies: 6; left out: 5." in result.stderr
    assert Image.open("predictions/pages-frame-1.png").size == (64, 32)

    Path("in/unmounted").symlink_to("../gone")
    Path("in/phone.heic").touch()
    shape(0).save("in/cut.gif", save_all=True, append_images=[shape(1)])
    Path("in/cut.gif").write_bytes(Path("in/cut.gif").read_bytes()[:-200])
    for number in range(30):
        Path(f"in/{number}.txt").touch()
    message = project.refuses("predict", run["dir"], "in", "--no-annotate")
    assert "frame 1 of the image in/cut.gif" in message
    assert "passed over: in/phone.heic, in/unmounted. The results of these files are incomplete: in/cut.gif." in message
    assert len(json.loads(Path("predictions/predictions.json").read_text())) == 7
    assert len(Path("predictions/left-out.txt").read_text().splitlines()) == 35


@pytest.mark.slow
def test_a_long_name_costs_no_record(project, run):
    Path("photos").mkdir()
    image = Image.new("RGB", (64, 64))
    image.save(f"photos/{'x' * 250}.png")
    image.save(f"photos/{'y' * 250}.tif", save_all=True, append_images=[image])  # its second copy's name is longer
    assert "gets no annotated copy" in project("predict", run["dir"], "photos", "-o", "out", code=2).stderr
    assert len(json.loads(Path("out/predictions.json").read_text())) == 3
    assert Path(f"out/{'x' * 250}.png").exists()


def test_a_folder_that_cannot_be_listed_is_named(tmp_path, monkeypatch):
    def iterdir(folder, real=Path.iterdir):  # permissions do not bind root
        if folder.name == "locked":
            raise PermissionError(13, "Permission denied")
        return real(folder)

    (tmp_path / "locked").mkdir()
    (tmp_path / "a.png").touch()
    monkeypatch.setattr(Path, "iterdir", iterdir)
    inputs = gather([tmp_path], [".png"], tmp_path / "out")
    assert (list(inputs.files), list(inputs.unreadable)) == ([tmp_path / "a.png"], [tmp_path / "locked"])


@pytest.mark.slow
def test_predict_on_a_video(project, run):
    with av.open("clip.mkv", "w") as container:
        stream = container.add_stream("ffv1", rate=10, width=129, height=129, pix_fmt="bgr0")
        for index in range(11):
            container.mux(stream.encode(av.VideoFrame.from_image(shape(index, (129, 129)))))
        container.mux(stream.encode())
    shape(10, (129, 129)).save("last.png")
    still, *frames = project.json("predict", run["dir"], "clip.mkv", "last.png")
    assert [(record["frame"], record["seconds"]) for record in frames] == [
        (n, pytest.approx(n / 10)) for n in range(11)
    ]
    assert frames[-1]["boxes"][0] == pytest.approx(still["boxes"][0], abs=1e-3)
    copy = list(video.frames(Path("predictions/clip.mp4")))
    assert [frame.seconds for frame in copy] == pytest.approx([n / 10 for n in range(11)])

    Path("clip.mkv").write_bytes(Path("clip.mkv").read_bytes()[: Path("clip.mkv").stat().st_size // 3])
    assert "incomplete: clip.mkv" in project.refuses("predict", run["dir"], "clip.mkv")
    records = json.loads(Path("predictions/predictions.json").read_text())
    assert len(records) == len(list(video.frames(Path("predictions/clip.mp4")))) == 3


@pytest.mark.slow
def test_predict_without_the_video_extra(project, run, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    Path("clip.mp4").touch()
    (line,) = project.refuses("predict", run["dir"], "clip.mp4").splitlines()
    assert "`video` extra" in line and not Path("predictions").exists()
    shape(0).save("good.png")
    assert "The video clip.mp4 needs the `video` extra" in project.refuses(
        "predict", run["dir"], "clip.mp4", "good.png"
    )
    assert [record["file"] for record in json.loads(Path("predictions/predictions.json").read_text())] == ["good.png"]


@pytest.mark.slow
def test_export(project, run):
    _, checked = project.json("export", run["dir"])
    assert checked["values_compared"] > 20
    task = runner.load(run["dir"])
    with safe_open("export/model.safetensors", "pt") as file:
        assert json.loads(file.metadata()["classes"]) == task.classes
        torch.testing.assert_close({key: file.get_tensor(key) for key in task.state_dict()}, dict(task.state_dict()))
    image = task.collate([task.dataset("test")[7]], None)["images"]
    boxes, scores, labels = onnxruntime.InferenceSession("export/model.onnx").run(None, {"image": image.numpy()})
    (expected,) = task.detect(image)
    assert (len(scores), labels[0]) == (len(expected.scores), expected.labels[0])
    assert boxes[:3] == pytest.approx(expected.boxes[:3].numpy(), abs=1e-2)


@pytest.mark.slow
def test_a_graph_that_disagrees_is_not_written(project, run, monkeypatch):
    trace = _trace

    def drift_and_trace(graph):
        graph.module.detector.head.bias.data += 0.05
        return trace(graph)

    monkeypatch.setattr("runner.deploy.export.onnx_graph._trace", drift_and_trace)
    assert "differs from torch" in project("export", run["dir"], "-o", "a.onnx", code=1).stderr
    assert not Path("a.onnx").exists()


def test_detections_are_compared_in_any_order():
    boxes, scores, labels = (
        torch.tensor([[0.0, 0, 9, 9], [20, 20, 40, 40], [1, 1, 2, 2]]),
        torch.tensor([0.9, 0.9, 0.1]),
        torch.tensor([0, 1, 0]),
    )
    ours = boxes, scores, labels
    assert detection_errors(ours, [part[[1, 0, 2]] for part in ours]).max() == 0
    assert detection_errors(ours, [part[1:] for part in ours]).max() > 1
    assert detection_errors(ours, [part[:0] for part in ours]).max() == 1


@pytest.mark.slow
def test_a_users_task_predicts_and_exports(project):
    project.train()
    (mine,) = project.json("ls")
    assert "read(path)" in project.refuses("predict", mine["id"], "config.ini")
    assert "--format safetensors" in project.refuses("export", mine["id"], "--format", "onnx")
    parts = (
        "    def read(self, path):\n"
        "        return torch.tensor([float(x) for x in path.read_text().split()]), 0, 0\n"
        "    def graph(self):\n"
        "        return runner.Graph(self.head, {'x': torch.ones(1, 16)}, ['logits'])\n"
    )
    Path("toys.py").write_text(Path("toys.py").read_text().replace("    def draw(", parts + "    def draw("))
    Path("point.txt").write_text("-9 0 0 0 0 0 0 0")
    assert project.json("predict", mine["id"], "point.txt") == [{"file": "point.txt", "right": True, "index": 0}]
    assert project.json("export", mine["id"], "-o", "toy.onnx")[0]["values_compared"] == 2
    shutil.copy(mine["best"]["path"], "lone.pt")
    for command in (["predict", "lone.pt", "point.txt"], ["export", "lone.pt"]):
        assert "--trust" in project.refuses(*command)
        project(*command, "--trust")

    Path("words.txt").write_text("no numbers")
    message = project("predict", mine["id"], "words.txt", "point.txt", code=2).stderr
    assert "words.txt: ValueError" in message and "toys.py" in message
    assert [record["file"] for record in json.loads(Path("predictions/predictions.json").read_text())] == ["point.txt"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("operation", "says"), [(torch.special.i0, "aten::i0"), (lambda x: x.short().relu(), "onnxruntime cannot")]
)
def test_an_operator_that_onnx_lacks_is_named(project, run, monkeypatch, capfd, operation, says):
    class Odd(torch.nn.Module):
        def forward(self, x):
            return operation(x)

    monkeypatch.setattr(Detector, "graph", lambda task: runner.Graph(Odd(), {"x": torch.ones(2)}, ["y"]))
    assert says in project.refuses("export", run["dir"], "-o", "a.onnx")
    assert not Path("a.onnx").exists()
    assert not capfd.readouterr().out
