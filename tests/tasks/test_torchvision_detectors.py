import copy
import io

import pytest
import torch
from built_in import batch_of, overfit
from pydantic import ValidationError

from runner import InputError
from runner.data.augment import Augment
from runner.data.section import DetectionData
from runner.tasks.detector import detection_errors
from runner.tasks.torchvision_detector.task import FAMILIES, TorchvisionDetector, TorchvisionModel

TINY = {"backbone": "small", "neck_width": 32}
LIGHTEST = ["fasterrcnn_mobilenet_v3_large_320_fpn", "retinanet", "fcos", "ssdlite"]
each_family = pytest.mark.parametrize("name", FAMILIES)


def detector(name, root="generated:shapes", classes=None, **model):
    data = DetectionData(root=root, size=64)
    info = {"classes": classes} if classes else TorchvisionDetector.describe(data)
    return TorchvisionDetector(data, TorchvisionModel(name=name, **model), Augment(), info)


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch):
    def offline(*arguments, **options):
        raise OSError("no network")

    monkeypatch.setattr("torchvision.models.WeightsEnum.get_state_dict", offline)
    torch.manual_seed(0)


@pytest.mark.slow
@each_family
@pytest.mark.long
def test_it_overfits_a_few_images(name):
    task = detector(name, **TINY)
    assert overfit(task, images=3, lr=0.002, steps=70)["map50"] > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(("name", "model"), [(name, {}) for name in LIGHTEST] + [(name, TINY) for name in FAMILIES])
def test_every_parameter_has_a_gradient_from_a_lone_image_with_no_objects(pets, name, model):
    task = detector(name, pets.root, **model)
    sum(task(batch_of(task, "train", [1])).values()).backward()
    assert all(weight.grad is not None and weight.grad.isfinite().all() for weight in task.parameters())
    assert set(task.parameters()) == set(task.net.parameters())


@each_family
def test_only_the_head_depends_on_the_classes(name):
    few, many = (detector(name, classes=list(names), **TINY).state_dict() for names in ("a", "abcde"))
    assert {key.split(".")[0] for key in few if few[key].shape != many[key].shape} == {"head"}


@each_family
def test_the_validation_loss_leaves_batchnorm_and_detection_alone(name):
    task = detector(name, threshold=0, max_detections=5, **TINY).eval()
    batch, before = batch_of(task, "val", range(2)), copy.deepcopy(task.state_dict())
    found = task.detect(batch["images"])
    assert sum(task(batch).values()) > 0
    torch.testing.assert_close(task.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close(task.detect(batch["images"]), found, rtol=0, atol=0)
    assert [len(image.boxes) for image in found] == [5, 5]


@each_family
def test_losses_and_boxes_are_float32_under_autocast(name):
    task = detector(name, threshold=0, **TINY)
    batch = batch_of(task, "val", range(2))
    with torch.autocast("cpu", torch.bfloat16):
        results = [*task(batch).values(), task.eval().detect(batch["images"])[0].boxes]
    assert {result.dtype for result in results} == {torch.float32}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_traced_faster_rcnn_takes_any_number_of_regions():
    onnxruntime = pytest.importorskip("onnxruntime")
    task, traced = detector("fasterrcnn", **TINY), io.BytesIO()
    task.net.roi_heads.box_roi_pool.inner.canonical_scale = 32  # so that small regions are spread over the levels
    graph, image = task.eval().graph(), batch_of(task, "val", [0])["images"]
    torch.onnx.export(graph.module.eval(), (graph.example["image"],), traced, input_names=["image"], dynamo=False)
    outputs = onnxruntime.InferenceSession(traced.getvalue()).run(None, {"image": image.numpy()})
    assert detection_errors(task.detect(image)[0], list(map(torch.tensor, outputs))).median() < 1e-5


@pytest.mark.slow
def test_a_published_model_finds_what_torchvisions_own_finds():
    from torchvision.models import get_model

    task = detector("ssdlite", classes=["a", "b"], max_detections=5)
    theirs = get_model(task.settings.full_name, weights_backbone=None, num_classes=3, detections_per_img=5)
    for module in task.modules():  # with their first statistics, all outputs would be alike
        module.momentum = 1
    images = torch.randint(255, (2, 3, 320, 320), dtype=torch.uint8)
    task.detect(images)
    theirs.load_state_dict(task.net.state_dict())
    (found,), (wanted,) = task.eval().detect(images[:1]), theirs.eval()(images[:1] / 255)
    torch.testing.assert_close(
        tuple(found), (wanted["boxes"], wanted["scores"], wanted["labels"] - 1), atol=0.05, rtol=0
    )


@pytest.mark.slow
@pytest.mark.parametrize(("name", "fresh"), [(LIGHTEST[0], "head."), ("ssdlite", "head.classification_head.")])
def test_published_weights_fill_all_but_the_class_layers(name, fresh, monkeypatch):
    from torchvision.models import get_model

    task = detector(name, classes=["a"], pretrained=True)
    with pytest.raises(InputError, match=r"no network.*model/pretrained=false"):
        task.load_pretrained()
    coco = get_model(task.settings.full_name, weights_backbone=None).state_dict()
    coco = {key: torch.full_like(value, 7) for key, value in coco.items()}
    monkeypatch.setattr("torchvision.models.WeightsEnum.get_state_dict", lambda *arguments, **options: coco)
    task.load_pretrained()
    assert all((weight == 7).all() != key.startswith(fresh) for key, weight in task.named_parameters())


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"name": "retinanet_resnet50"}, "Did you mean retinanet_resnet50_fpn"),
        ({"name": "fcos_resnet50_fpn", "backbone": "small"}, "set model/name=fcos"),
        ({"backbone": "small", "pretrained": True}, "no pretrained weights"),
        ({"neck_width": 64}, "fixed widths"),
    ],
)
def test_wrong_settings_are_explained(model, message):
    with pytest.raises(ValidationError, match=message):
        TorchvisionModel(**model)
