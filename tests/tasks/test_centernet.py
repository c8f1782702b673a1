import json
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from built_in import batch_of, overfit
from pydantic import ValidationError

from runner import InputError
from runner.tasks.centernet.maps import Maps, decode, focal_loss, losses, targets
from runner.tasks.centernet.task import CenterNetModel
from runner.tasks.detector import Detections
from runner.vision.box_ops import giou


@pytest.mark.slow
def test_importing_the_detectors_loads_no_slow_library():
    tasks = ", ".join(f"runner.tasks.{name}" for name in ("centernet", "yolo2", "torchvision_detector"))
    code = f"import sys, {tasks}; print({{'torchvision', 'timm', 'matplotlib'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_it_is_built_and_detects_with_no_data(centernet, tmp_path):
    task = centernet(tmp_path / "nowhere", info={"classes": ["a"]}, max_detections=3).eval()
    (found,) = task.detect(torch.randint(255, (1, 3, 70, 90), dtype=torch.uint8))
    assert found.boxes.shape == (3, 4)


def test_only_the_head_depends_on_the_classes(centernet):
    few, many = (centernet(info={"classes": list(names)}).state_dict() for names in ("a", "abcde"))
    assert {name.split(".")[0] for name in few} == {"backbone", "neck", "head"}
    assert {name for name in few if few[name].shape != many[name].shape} == {"head.weight", "head.bias"}


def test_ideal_maps_have_no_loss_and_decode_to_the_ground_truth():
    boxes = torch.tensor([[0.2, 1, 5.1, 7.3], [9.5, 2.5, 10.1, 3.2], [4, 4, 12, 8]])  # the last centred on a border
    labels = torch.tensor([1, 0, 1])
    heatmap, wanted, weights = (part[0] for part in targets([8 * boxes], [labels], torch.Size((1, 2, 9, 12)), 8))
    assert (heatmap == 1).nonzero().tolist() == [[0, 2, 9], [1, 4, 2], [1, 6, 8]]
    assert weights.sum().item() == pytest.approx(3)
    starts, ends = wanted[None, ..., :2], wanted[None, ..., 2:]
    maps = Maps(torch.where(heatmap == 1, 20.0, -20.0)[None], (starts + ends) / 2, ends - starts)
    assert all(abs(term) < 1e-5 for term in losses(maps, [8 * boxes], [labels], 8).values())
    (found,) = decode(maps, stride=8, max_detections=100, threshold=0.01)
    order = found.boxes[:, 1].argsort()
    torch.testing.assert_close(found.boxes[order], boxes * 8)
    assert torch.equal(found.labels[order], labels)


def test_cells_near_a_peak_vote_if_they_agree_with_it():
    heatmap = torch.full((1, 1, 7, 7), 1e-6)
    centres, sides = torch.full((1, 7, 7, 2), 3.5), torch.full((1, 7, 7, 2), 4.0)
    heatmap[0, 0, 3, 2:5] = torch.tensor([0.4, 0.8, 0.4])
    sides[0, 3, 2], sides[0, 3, 4] = 5, 1
    (found,) = decode(Maps(heatmap.logit(), centres, sides), stride=1, max_detections=5, threshold=0.1)
    assert found.boxes.tolist() == [pytest.approx([1.4, 1.4, 5.6, 5.6])]


def test_each_class_has_a_confidence_map_that_peaks_at_its_best_score(centernet):
    task, images = centernet(info={"classes": ["a", "b"]}).eval(), torch.randint(255, (1, 3, 64, 96), dtype=torch.uint8)
    maps, (found,) = task.confidence_maps(images), task.detect(images)
    assert {name: heatmap.shape for name, heatmap in maps.items()} == {"a": (1, 8, 12), "b": (1, 8, 12)}
    assert maps[task.classes[found.labels[0]]].max().item() == pytest.approx(found.scores[0].item())


@pytest.mark.parametrize(("mirror", "axis"), [("horizontal", 0), ("both", 0), ("both", 1)])
def test_with_mirroring_a_mirrored_image_has_mirrored_maps(centernet, mirror, axis):
    task, images = centernet(mirror=mirror), torch.randint(255, (2, 3, 64, 96), dtype=torch.uint8)
    plain, mirrored = task.maps(images), task.maps(images.flip(3 - axis))
    torch.testing.assert_close(mirrored.logits.flip(3 - axis), plain.logits)
    centres = mirrored.centres.flip(2 - axis)[..., axis]
    torch.testing.assert_close(images.shape[3 - axis] / 8 - centres, plain.centres[..., axis])


def test_mirroring_allows_for_a_last_cell_that_overhangs_the_image(centernet):
    task = centernet(mirror="horizontal")
    task.head.weight.data.zero_()  # each view then puts a centre in the middle of its own cells
    centres = task.maps(torch.zeros(1, 3, 64, 68, dtype=torch.uint8)).centres * 8
    assert centres[0, 0, 1].tolist() == [(12 + 8) / 2, 4]


def test_the_focal_loss_is_the_papers():
    wanted = -(0.2**2 * math.log(0.8) + 0.5**4 * 0.6**2 * math.log(0.4) + 0.1**2 * math.log(0.9))
    assert focal_loss(torch.tensor([0.8, 0.6, 0.1]).logit(), torch.tensor([1, 0.5, 0])).item() == pytest.approx(wanted)


def test_giou_equals_torchvisions():
    from torchvision.ops import generalized_box_iou

    a, b = torch.rand(2, 50, 2, 2, generator=torch.Generator().manual_seed(0)).add(0.1).cumsum(2).flatten(2)
    torch.testing.assert_close(giou(a, b), generalized_box_iou(a, b).diagonal())


@pytest.mark.slow
@pytest.mark.parametrize(("backbone", "stride"), [("small", 4), ("small", 16), ("resnet10t", 4), ("test_vit", 8)])
def test_every_parameter_has_a_gradient_with_no_objects(pets, centernet, backbone, stride):
    task = centernet(pets.root, size="96x64", backbone=backbone, stride=stride)
    terms = task(batch_of(task, "train", [1, 1]))
    assert terms.keys() == task.loss_weights.keys()
    sum(terms.values()).backward()
    assert all(p.grad is not None and p.grad.isfinite().all() for p in task.parameters() if p.requires_grad)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_losses_are_float32_under_autocast(centernet, dtype):
    torch.manual_seed(0)
    task = centernet()
    batch = batch_of(task, "val", range(4))
    exact = task(batch)
    with torch.autocast("cpu", dtype):
        torch.testing.assert_close(task(batch), exact, rtol=0.02, atol=0)


@pytest.mark.parametrize("cells", [1, 2 * 5 * 9 * 12, 2**18])
def test_an_images_targets_do_not_depend_on_the_rest_of_its_batch(monkeypatch, cells):
    monkeypatch.setattr("runner.tasks.centernet.maps.CPU_CELLS", cells)
    rng = torch.Generator().manual_seed(0)
    boxes = [(16 * torch.rand(count, 2, 2, generator=rng)).cumsum(1).flatten(1) for count in (1, 5, 0, 0, 3)]
    labels = [torch.randint(3, (len(image),), generator=rng) for image in boxes]
    together = targets(boxes, labels, torch.Size((5, 3, 9, 12)), 4)
    alone = [targets([b], [c], torch.Size((1, 3, 9, 12)), 4) for b, c in zip(boxes, labels, strict=True)]
    torch.testing.assert_close(tuple(together), tuple(map(torch.cat, zip(*alone, strict=True))))
    assert not together.heatmap[2:4].any() and not together.weights[2:4].any()


@pytest.mark.slow
def test_it_overfits_a_few_images(centernet):
    torch.manual_seed(0)
    task = centernet()
    assert overfit(task, images=4, lr=0.01, steps=100)["map50"] > 0.95


@pytest.fixture
def perfect_detector(pets, centernet):
    """A task that finds exactly the boxes of its input, and that batch."""
    task = centernet(pets.root, size="200x64")
    batch = batch_of(task, "val", [0])
    task.detect = lambda images: [Detections(batch["boxes"][0], torch.tensor([0.75, 0.25]), batch["labels"][0])]
    return task, batch


def test_records_are_plain_data_in_the_original_pixels(perfect_detector):
    task, batch = perfect_detector
    (record,) = json.loads(json.dumps(task.predict(batch)))
    boxes = [[5, 5, 45, 35], [50, 40, 100, 80]]
    assert record == {
        "image": "JPEGImages/b.jpg",
        "width": 100,
        "height": 80,
        "boxes": [pytest.approx(box) for box in boxes],
        "scores": [0.75, 0.25],
        "labels": ["cat", "dog"],
        "image_id": 1,
        "truth": {
            "boxes": boxes,
            "labels": ["cat", "dog"],
            "difficult": [False, True],
            "crowd": [False, False],
            "areas": [1200, 2000],
        },
    }
    scores = task.score([record])
    assert [scores[name] for name in ("map", "map50", "map75", "ap/cat")] == pytest.approx([1] * 4)


def test_draw_shows_the_ground_truth_beside_confident_predictions(perfect_detector):
    task, batch = perfect_detector
    drawn = np.asarray(task.draw(batch)["detections"])
    ground_truth, predicted = drawn[22:, :480], drawn[22:, -480:]  # the 100x80 image at 4.8 times its size
    background, cat_edge, dog_edge = tuple(ground_truth[300, 100]), (100, 24), (300, 240)
    assert tuple(ground_truth[cat_edge]) == tuple(predicted[cat_edge]) != background
    assert tuple(ground_truth[dog_edge]) != tuple(predicted[dog_edge]) == background


@pytest.mark.parametrize(
    ("backbone", "message"),
    [
        ("resnet18x", "Did you mean resnet18"),
        ("smal", "Did you mean small"),
        ("resnet18.a1_in1", r"Did you mean resnet18\.a1_in1k"),
        ("test_vit", "cannot take data/size 70x70.*made for 160x160"),
    ],
)
def test_a_wrong_backbone_is_explained(centernet, backbone, message):
    with pytest.raises(InputError, match=message):
        centernet(backbone=backbone, size=70)


def test_a_backbone_with_no_feature_maps_is_explained(centernet, monkeypatch):
    def refuse(name, **options):
        raise RuntimeError("features_only not implemented")

    monkeypatch.setattr("timm.create_model", refuse)
    with pytest.raises(InputError, match="test_resnet gives no feature maps"):
        centernet(backbone="test_resnet")


def test_the_small_backbone_cannot_be_pretrained():
    with pytest.raises(ValidationError, match="no pretrained weights"):
        CenterNetModel(pretrained=True)


def test_published_weights_are_fetched_only_when_asked_for(centernet, monkeypatch):
    import timm

    create, fetched = timm.create_model, []

    def offline(name, pretrained, **options):
        net = create(name, pretrained=False, **options)
        if pretrained:
            fetched.append(net.state_dict())
        return net

    monkeypatch.setattr(timm, "create_model", offline)
    centernet(backbone="test_resnet").load_pretrained()
    task = centernet(backbone="test_resnet", pretrained=True)
    assert not fetched
    task.load_pretrained()
    torch.testing.assert_close(task.backbone.net.state_dict(), fetched[0])


@pytest.mark.parametrize(("backbone", "mean", "std"), [("resnet10t", 0.485, 0.229), ("test_resnet", 0.5, 0.5)])
def test_a_backbone_gets_its_own_normalisation(centernet, backbone, mean, std):
    white = torch.full((1, 3, 1, 1), 255, dtype=torch.uint8)
    red = centernet(backbone=backbone).backbone.normalise(white)[0, 0].item()
    assert red == pytest.approx((1 - mean) / std)
