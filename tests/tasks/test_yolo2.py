import itertools
import math
import random
from collections import Counter

import pytest
import torch
from built_in import batch_of, overfit
from pydantic import ValidationError
from torch import nn
from torch.nn import functional as F

import runner
from runner import InputError
from runner.data.augment import Augment
from runner.data.section import DetectionData
from runner.tasks.yolo2.maps import decode, losses, read_maps
from runner.tasks.yolo2.task import Multiscale, Yolo2, Yolo2Model
from runner.vision.box_ops import iou

ANCHORS = torch.tensor([[20.0, 20], [60, 30]])


def yolo2(root="generated:shapes", size=96, fit="stretch", scale=(1, 1), info=None, **model):
    data = DetectionData(root=root, size=size, fit=fit)
    model = Yolo2Model(**{"backbone": "tiny", "width": 0.06} | model)
    return Yolo2(data, model, Augment(), Multiscale(scale=scale, every=2), info or Yolo2.describe(data, model))


def maps_of(outputs):
    """One image's maps, from (rows, columns, anchors, 5 + classes)."""
    return read_maps(outputs.flatten(2).permute(2, 0, 1)[None], ANCHORS, 32)


def looped_losses(outputs, boxes, labels, ignore, rescore):
    """The loss of one image, one anchor position at a time."""
    terms, (rows, columns) = Counter(), outputs.shape[:2]
    owners = {}
    for box, label in zip(boxes.tolist(), labels.tolist(), strict=True):
        x, y, w, h = (box[0] + box[2]) / 64, (box[1] + box[3]) / 64, box[2] - box[0], box[3] - box[1]
        likeness = [(s := min(w, a) * min(h, b)) / (w * h + a * b - s) for a, b in ANCHORS.tolist()]
        owners[int(y), int(x), likeness.index(max(likeness))] = box, label, x % 1, y % 1, w, h
    for row, column, anchor in itertools.product(range(rows), range(columns), range(2)):
        raw = outputs[row, column, anchor]
        score, offset = raw[0].sigmoid().item(), raw[1:3].sigmoid()
        centre, half = (offset + torch.tensor([column, row])) * 32, ANCHORS[anchor] * raw[3:5].exp() / 2
        found = torch.cat([centre - half, centre + half])
        if (row, column, anchor) in owners:
            box, label, x, y, w, h = owners[row, column, anchor]
            fit, weight = iou(found, torch.tensor(box)).item() if rescore else 1, 2 - w * h / (rows * columns * 1024)
            terms["foreground"] -= fit * math.log(score) + (1 - fit) * math.log(1 - score)
            terms["center"] += weight * (offset - torch.tensor([x, y])).square().sum().item()
            terms["size"] += weight * (2 * half / torch.tensor([w, h])).log().square().sum().item()
            terms["cls"] += F.cross_entropy(raw[5:], torch.tensor(label)).item()
        elif all(iou(found, box) <= ignore for box in boxes):
            terms["background"] -= math.log(1 - score)
    return terms


@pytest.mark.parametrize(("ignore", "rescore"), [(0.15, True), (1, False)])
def test_the_losses_equal_a_loop_over_anchor_positions_and_are_means_over_images(ignore, rescore):
    outputs = torch.randn(2, 3, 4, 2, 8, generator=torch.Generator().manual_seed(0)) / 2
    # The first two share an anchor position, and the third has the same cell but the other anchor.
    crowded = torch.tensor([[5.0, 5, 25, 25], [2, 4, 24, 26], [0, 2, 55, 30], [60, 50, 128, 96]])
    boxes, labels = [crowded, torch.zeros(0, 4)], [torch.tensor([0, 1, 2, 1]), torch.arange(0)]
    terms = losses(
        read_maps(outputs.flatten(3).permute(0, 3, 1, 2), ANCHORS, 32), boxes, labels, ANCHORS, ignore, rescore
    )
    each = [looped_losses(*image, ignore, rescore) for image in zip(outputs, boxes, labels, strict=True)]
    wanted = {name: (each[0][name] + each[1][name]) / 2 for name in Yolo2.loss_weights}
    assert {name: term.item() for name, term in terms.items()} == pytest.approx(wanted, rel=1e-4)


def test_suppression_is_by_class_and_follows_its_thresholds():
    outputs = torch.zeros(2, 4, 2, 7)
    outputs[..., 0] = -20
    for column, score, label in ((0, 0.9, 0), (1, 0.8, 0), (2, 0.7, 1)):  # 60x30 boxes; neighbours have IoU 0.3
        outputs[1, column, 1, 0], outputs[1, column, 1, 5 + label] = torch.tensor(score).logit(), 20

    def scores(max_detections=100, threshold=0.1, nms_threshold=0.5):
        return [
            round(s, 3) for s in decode(maps_of(outputs), max_detections, threshold, nms_threshold)[0].scores.tolist()
        ]

    (found,) = decode(maps_of(outputs), 100, 0.1, 0.5)
    assert (found.boxes[2].tolist(), found.labels.tolist()) == ([50, 33, 110, 63], [0, 0, 1])
    assert scores(nms_threshold=0.25) == [0.9, 0.7]
    assert scores(threshold=0.75) == scores(max_detections=2) == [0.9, 0.8]
    outputs[1, 0, 1, 3] = math.nan
    assert 0.9 not in scores()


def test_losses_are_float32_under_autocast():
    torch.manual_seed(0)
    task = yolo2()
    batch = batch_of(task, "val", range(4))
    exact = task(batch)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(task(batch), exact, rtol=0.05, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("stride", [16, 32])
@pytest.mark.parametrize("backbone", ["tiny", "darknet19", "resnet10t", "test_vit"])
def test_every_parameter_has_a_gradient_with_no_objects(pets, backbone, stride):
    task = yolo2(pets.root, size="96x64", backbone=backbone, stride=stride)
    sum(task(batch_of(task, "train", [1, 1])).values()).backward()
    assert all(p.grad is not None and p.grad.isfinite().all() for p in task.parameters() if p.requires_grad)


@pytest.mark.slow
@pytest.mark.parametrize(("backbone", "stride"), [("tiny", 16), ("darknet19", 32)])
def test_it_overfits_a_few_images(backbone, stride):
    torch.manual_seed(0)
    task = yolo2(backbone=backbone, stride=stride)
    assert overfit(task, images=4, lr=0.004, steps=80)["map50"] > 0.9


@pytest.mark.parametrize(("backbone", "layers", "millions"), [("tiny", 9, 15.9), ("darknet19", 23, 50.7)])
def test_the_networks_are_the_size_of_darknets_for_voc(backbone, layers, millions):
    with torch.device("meta"):
        task = yolo2(backbone=backbone, width=1, info={"classes": range(20), "anchors": [[9, 9]] * 5})
    assert sum(isinstance(module, nn.Conv2d) for module in task.modules()) == layers
    assert round(sum(weight.numel() for weight in task.parameters()) / 1e6, 1) == millions


def test_only_the_head_depends_on_the_classes_and_anchors():
    few, many = (yolo2(info={"classes": "abc"[:n], "anchors": [[9, 9]] * n}).state_dict() for n in (1, 3))
    assert {name for name in few if few[name].shape != many[name].shape} == {"head.weight", "head.bias", "head.anchors"}


@pytest.mark.parametrize(
    ("fit", "anchors"), [("stretch", [[240, 480], [320, 640]]), ("letterbox", [[240, 240], [320, 320]])]
)
def test_anchors_are_clustered_from_the_training_boxes_in_input_pixels(pets, fit, anchors):
    task = yolo2(pets.root, size="800x1280", fit=fit, anchor_count=2)
    assert task.head.anchors.tolist() == anchors


@pytest.mark.parametrize("written", [["10x20", "30.5x40"], ["10", "20", "30.5", "40"], [[10, 20], [30.5, 40]]])
def test_given_anchors_are_used_and_no_checkpoint_overrides_them(written):
    task = yolo2(anchors=written)
    assert task.head.anchors.tolist() == [[10, 20], [30.5, 40]]
    assert "head.anchors" not in task.state_dict()


def test_each_anchor_has_a_confidence_map():
    maps = yolo2(anchors="10x20 30x40").eval().confidence_maps(torch.zeros(2, 3, 64, 96, dtype=torch.uint8))
    assert {name: heatmap.shape for name, heatmap in maps.items()} == {
        "anchor 1 10x20": (2, 2, 3),
        "anchor 2 30x40": (2, 2, 3),
    }
    assert all(((heatmap > 0) & (heatmap < 1)).all() for heatmap in maps.values())


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        ({"size": "320x240"}, InputError, "multiples of 32.*data/size=320x256"),
        ({"backbone": "darknet-19"}, InputError, "Did you mean darknet19"),
        ({"backbone": "test_vit", "scale": (1, 2)}, InputError, "only one input size"),
        ({"anchors": "10 20 30"}, ValidationError, "a width and a height"),
        ({"anchors": "10x0"}, ValidationError, "greater than 0"),
        ({"pretrained": True}, ValidationError, "no pretrained weights"),
        ({"scale": (2, 1)}, ValidationError, "smaller zoom first"),
    ],
)
def test_wrong_settings_are_explained(wrong, error, message):
    with pytest.raises(error, match=message):
        yolo2(**wrong)


def test_sizes_change_every_n_steps_and_are_used_evenly():
    multiscale = Multiscale(scale=(0.77, 1.46), every=10)
    sizes = [multiscale.size_at(step, (416, 416), 32) for step in range(2000)]
    assert [len(list(same)) for _, same in itertools.groupby(sizes)] == [10] * 200
    counts = Counter(sizes)
    assert sorted(counts) == [(side, side) for side in range(320, 609, 32)]
    assert all(180 <= count <= 220 for count in counts.values())


def test_a_batch_takes_the_size_of_its_step_and_its_boxes_follow():
    task, relative = yolo2(size="128x96", scale=(0.5, 1.5)), []
    for step in (None, *range(0, 16, 2)):
        random.seed(0)
        batch = batch_of(task, "train", [0], step)
        size = batch["images"].shape[:1:-1]
        assert size == ((128, 96) if step is None else task.multiscale.size_at(step, (128, 96), 32))
        relative.append(batch["boxes"][0] / torch.tensor(size * 2))
    torch.testing.assert_close(relative, relative[:1] * 9)
    assert task.dataset("train")[0][0].size == (192, 128)
    assert task.dataset("val")[0][0].size == (128, 96)


@pytest.mark.slow
def test_a_multiscale_run_with_every_augmentation_resumes_exactly(tmp_path):
    settings = "task/name=yolo2 data/root=generated:shapes data/size=96 model/backbone=tiny model/width=0.06"
    settings += " multiscale/scale=0.7,1.4 multiscale/every=2 data/fit=letterbox train/steps=6 train/batch_size=4"
    settings += " augment/mosaic=0.5 augment/rotation=20 augment/hue=0.1 augment/blur=0.5"
    settings += " eval/limit=4 log/images=off tracking/mlflow=off"
    unbroken = runner.train(modify=settings.split(), root=tmp_path / "a", quiet=True)
    assert runner.train(modify=settings.split(), root=tmp_path / "b", until="3 steps", quiet=True).step == 3
    resumed = runner.train(modify=settings.split(), root=tmp_path / "b", quiet=True)
    torch.testing.assert_close(*(runner.load(run).state_dict() for run in (unbroken, resumed)), rtol=0, atol=0)
