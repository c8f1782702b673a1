"""What the built-in tasks must do to keep a GPU busy, as far as it can be shown without one."""

import copy
from contextlib import nullcontext

import pytest
import torch
from built_in import batch_of, build, images_of, write_set
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from runner.engine.tensors import to_device

META = torch.device("meta")
OWN = [(name, {}) for name in ("centernet", "yolo2", "classify", "siamese", "keypoints")]
OWN += [("yolo2", {"backbone": "darknet19", "rescore": False}), ("classify", {"backbone": "test_resnet"})]
TORCHVISION = [(name, {"backbone": "small", "neck_width": 32}) for name in ("fasterrcnn", "retinanet", "fcos")]
TORCHVISION += [("ssdlite", {})]


class HostWaitsError(Exception):
    pass


class NoPythonData(TorchFunctionMode):
    """These copy from the host before the dispatcher hears of it."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        indexes = function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__)
        index = arguments[1] if indexes else ()
        if function in (
            torch.tensor,
            torch.as_tensor,
            torch.asarray,
            torch.Tensor.new_tensor,
            torch.Tensor.tolist,
        ) or any(isinstance(part, list) for part in (index if isinstance(index, tuple) else [index])):
            raise HostWaitsError(function)
        return function(*arguments, **options or {})


class OnlyTheDevice(TorchDispatchMode):
    """Refuses an operation whose result the host needs, or that takes data from it. It counts the rest, less views."""

    launches = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        tensors = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, torch.Tensor)]
        if "index" in function.__name__:
            waits = any(tensor.dtype == torch.bool for tensor in tensors[1:])
        else:
            waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags)
        leaves = (options or {}).get("device") not in (None, META)
        if waits or leaves or any(tensor.device != META for tensor in tensors):
            raise HostWaitsError(function)
        self.launches += not function.is_view
        return function(*arguments, **options or {})


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_set(tmp_path_factory.mktemp("set"))


def launches(task, batch):
    """Of a step's forward and backward pass on the meta device, which holds no values to wait for."""
    task, batch = task.to(META), to_device(batch, META)
    task.zero_grad()
    with pytest.MonkeyPatch.context() as patch, NoPythonData(), OnlyTheDevice() as counter:
        patch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # it refuses this device even when off
        sum(task(batch).values()).backward()
    assert task.head.weight.grad is not None
    return counter.launches


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: bool(x.any()),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x[[0, 1]],
        lambda x: x[torch.arange(2)],
        lambda x: x.new_tensor([1.0]),
        lambda x: torch.tensor([1.0], device=x.device),
        lambda x: torch.ones(2).to(x.device),
    ],
)
def test_each_kind_of_host_synchronisation_is_caught(wait):
    values = torch.ones(2, device=META)
    with NoPythonData(), OnlyTheDevice(), pytest.raises(HostWaitsError):
        wait(values)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "model"), OWN)
def test_a_step_never_waits_for_the_device_and_more_images_launch_no_more_kernels(root, name, model):
    task = build(name, root, **model)
    few, many = (batch_of(task, "train", range(count), 0) for count in (2, 7))
    if "boxes" in many:
        many["boxes"][0], many["labels"][0] = many["boxes"][0][:0], many["labels"][0][:0]
    assert launches(task, few) == launches(task, many)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "model"), OWN + TORCHVISION)
def test_images_are_bytes_and_channels_last_weights_change_nothing(root, name, model):
    torch.manual_seed(0)
    task = build(name, root, **model)
    train, val = batch_of(task, "train", range(4), 0), batch_of(task, "val", range(2))
    assert images_of(train).dtype == images_of(val).dtype == torch.uint8
    assert task.channels_last
    task.backbone.eval()  # BatchNorm over a few cells would magnify rounding
    results = []
    for twin in (copy.deepcopy(task), task.to(memory_format=torch.channels_last)):
        torch.manual_seed(0)
        terms = twin(train)
        sum(terms.values()).backward()
        records = twin.eval().predict(val)
        # Untrained boxes score nearly alike, so rounding may reorder them.
        results.append((terms, [record.get("scores", record.get("distance")) for record in records]))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


def test_torchvision_is_given_no_box_without_an_area(root):
    task = build("fcos", root, backbone="small", neck_width=32)
    boxed, metadata = task.dataset("val")[0]
    boxed.boxes[0, 2] = boxed.boxes[0, 0]
    batch = task.collate([(boxed, metadata)], None)
    assert torch.equal(batch["boxes"][0], boxed.boxes[1:]) and len(batch["labels"][0]) == 1
