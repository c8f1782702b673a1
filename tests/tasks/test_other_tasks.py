"""`classify`, `siamese` and `keypoints`, from training to predictions."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from drawn_sets import QUICK, disc, discs, faces, logged_images
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import runner
from runner.data.section import FolderData
from runner.data.views import ViewAugment
from runner.tasks.classify import Classify, ClassifyModel
from runner.vision import keypoint_maps
from runner.vision.metrics.classes import classification_scores, confusion
from runner.vision.metrics.keypoints import keypoint_scores
from runner.vision.metrics.pairs import auc


def train(project, task, root, *more):
    return project.train(f"task/name={task}", f"data/root={root}", *QUICK, *more)


def batch_of(task, dataset, indices):
    return task.collate([dataset[i] for i in indices], None)


def assert_keeps_the_contract(task):
    """The loss is a mean over samples, each image has its name and its row, and the groups hold every weight once."""
    val = task.dataset("val")
    whole, first, rest = (sum(task(batch_of(task, val, part)).values()) for part in (range(4), [0], [1, 2, 3]))
    torch.testing.assert_close(whole, (first + 3 * rest) / 4)
    assert task(batch_of(task, val, [0])).keys() == task.loss_weights.keys()
    images = task.embedding_dataset("train")
    once, again = (task.embed(batch_of(task, images, range(3))) for _ in range(2))
    assert len(once) == 3
    assert torch.equal(once, again)
    assert len(set(task.sample_names("train"))) == len(images)
    grouped = [id(weight) for group in task.parameter_groups().values() for weight in group]
    assert sorted(grouped) == sorted(map(id, task.parameters()))


@pytest.mark.slow
def test_classify(project):
    more = ["train/steps=45", "model/class_weights=balanced", "model/label_smoothing=0.1", "model/mirror=true"]
    run = train(
        project,
        "classify",
        discs(Path("set")),
        *more,
        "train/drop_last=true",
        "schedule/name=cosine",
        "log/images=30 steps",
    )
    scores = project.json("eval", run["id"], "--split", "test")["metrics"]
    assert {key: scores[key] for key in ("accuracy", "top5", "recall/red")} == {
        "accuracy": 1,
        "top5": 1,
        "recall/red": 1,
    }
    assert logged_images(run) >= {"predictions", "confusion"}
    task = runner.load(run["dir"])
    assert_keeps_the_contract(task)
    records = task.predict(batch_of(task, task.dataset("val"), [0]))
    assert "worst" in task.draw_scores([records[0] | {"truth": "red"}])

    shutil.rmtree("set")
    (record,) = project.json("predict", run["best"]["path"], disc(Path("new.png"), "green"))
    assert (record["label"], sum(record["scores"]), "truth" in record) == ("green", pytest.approx(1), False)
    assert not np.array_equal(Image.open("predictions/new.png"), Image.open("new.png"))


def test_class_weights(project):
    def weights(*entries):
        model, info = ClassifyModel(width=4, class_weights=entries), {"classes": ["a", "b c"], "counts": [30, 10]}
        return Classify(FolderData(root=Path("absent")), model, ViewAugment(), info).class_weights.tolist()

    assert weights() == [1, 1]
    assert weights("Balanced") == pytest.approx([2 / 3, 2])
    assert weights("b c", "=", "3") == [1, 3]
    start = ["train", "-m", "task/name=classify", f"data/root={discs(Path('set'), (2, 2))}"]
    assert "Did you mean red" in project.refuses(*start, "model/class_weights=redd=2")
    assert "CLASS=WEIGHT" in project.refuses(*start, "model/class_weights=red=-1")
    assert "no pretrained weights" in project.refuses(*start, "model/pretrained=true")


@pytest.mark.slow
def test_siamese(project):
    run = train(project, "siamese", discs(Path("set")), "train/steps=40", "model/mirror=true", "log/images=40 steps")
    scores = run["best"]["scores"]
    assert scores["auc"] > 0.95
    assert scores["positive_distance"] < 0.5 < scores["negative_distance"]
    assert logged_images(run) >= {"pairs", "distances"}
    task = runner.load(run["dir"])
    assert_keeps_the_contract(task)
    val = task.dataset("val")
    batch = batch_of(task, val, range(len(val)))
    assert sorted(batch["names"]) == sorted(task.sample_names("val"))
    assert not set(batch["names"]) & set(task.sample_names("train"))
    record = task.predict(batch)[0]
    assert "worst" in task.draw_scores([record | {"truth": not record["same"]}])

    files = [disc(Path(f"{colour}.png"), colour) for colour in ("blue", "red")]
    alone = project.json("predict", run["id"], *files)
    compared = project.json("predict", run["id"], *files, "-m", "data/reference=red.png")
    assert [record["same"] for record in compared] == [False, True]
    apart = np.linalg.norm(np.subtract(*(record["embedding"] for record in alone)))
    assert compared[0]["distance"] == pytest.approx(apart, abs=1e-4)


def test_siamese_from_a_pairs_file(project):
    lines = ["first,second,same,split"]
    for split in ("train", "val"):
        pairs = itertools.combinations(sorted(discs(Path(split), (3, 3)).glob("*/*")), 2)
        lines += [f"{a},{b},{a.parent == b.parent},{split}" for a, b in pairs]
    Path("pairs.csv").write_text("\n".join(lines))
    assert train(project, "siamese", "pairs.csv", "train/steps=20", "log/images=off")["best"]["value"] > 0.95


@pytest.mark.slow
def test_keypoints(project):
    faces(Path("set"), "train", 32)
    content = faces(Path("set"), "val", 6)
    more = ["train/steps=60", "model/neck_width=16", "model/mirror=true", "schedule/name=cosine", "log/images=60 steps"]
    run = train(project, "keypoints", "set", *more, "data/size=34")
    assert run["best"]["scores"]["pck"] > 0.9
    assert run["best"]["scores"]["pixel_error"] < 2
    assert logged_images(run) == {"heatmaps", "pck", "worst"}
    assert_keeps_the_contract(runner.load(run["dir"]))

    annotation = content["annotations"][0]
    left, top, width, height = annotation["bbox"]
    Image.open("set/val/val0.png").crop((left, top, left + width, top + height)).resize((120, 120)).save("face.png")
    (record,) = project.json("predict", run["id"], "face.png")
    expected = 3 * (np.reshape(annotation["keypoints"], (3, 3))[:, :2] - [left, top])
    assert record["points"] == pytest.approx(expected, abs=12)
    assert not np.array_equal(Image.open("predictions/face.png"), Image.open("face.png"))


def test_class_scores():
    rows = [("a", "abcde"), ("a", "bcdea"), ("a", "abcde"), ("b", "acdef")]
    records = [{"truth": ground_truth, "label": labels[0], "labels": list(labels)} for ground_truth, labels in rows]
    expected = {"accuracy": 0.5, "top5": 0.75, "mean_recall": 1 / 3, "recall/a": 2 / 3, "recall/b": 0}
    assert classification_scores(records, "abcdef") == pytest.approx(expected)
    assert confusion(records, "ab")[0].tolist() == [[2, 1], [1, 0]]


@given(*[st.lists(st.integers(0, 5), min_size=1, max_size=8)] * 2)
def test_auc_is_the_share_of_rightly_ordered_pairs(same, different):
    expected = np.mean([(a < b) + (a == b) / 2 for a in same for b in different])
    assert auc(np.array(same, float), np.array(different, float)) == pytest.approx(expected)


def test_pck_counts_hidden_points_and_no_unlabelled_ones():
    record = {"box": [0, 0, 20, 50], "truth": [[0, 0, 2], [0, 0, 1], [0, 0, 0]], "points": [[3, 4], [0, 6], [90, 9]]}
    assert keypoint_scores([record], "abc", 0.1) == {"pck": 0.5, "pixel_error": 5.5, "pck/a": 1, "pck/b": 0}


@given(st.floats(3, 13), st.floats(3, 9))
def test_a_target_heatmap_has_no_loss_and_decodes_to_its_point(x, y):
    points = torch.tensor([[[x, y], [1.0, 1.0]]])
    maps = keypoint_maps.gaussians(points, 12, 16, sigma=1)
    assert keypoint_maps.decode(maps, 1)[0][0, 0].tolist() == pytest.approx([x, y], abs=0.02)
    logits = maps.clamp(min=1e-30).log()[:, [0, 0]]
    assert keypoint_maps.loss(logits, points, torch.tensor([[True, False]]), 1).item() == pytest.approx(0, abs=1e-4)
    assert keypoint_maps.loss(logits, points, torch.tensor([[True, True]]), 1) > 1
