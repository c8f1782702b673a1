"""The cache of decoded images, and JPEGs that are decoded at reduced size."""

import copy
import logging
import multiprocessing
import os
import signal
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from built_in import BOX, IMAGES, SIZE, batch_of, build, images_of, white_box, write_set
from PIL import Image, JpegImagePlugin

from runner.data import decoding
from runner.data.decoding import ImageCache, SharedImages
from runner.data.images import read_image
from runner.engine.loading.datasets import open_split
from runner.engine.loading.loader import Fetcher, load_batches
from runner.engine.loading.sampler import BatchIndices

each_task = pytest.mark.parametrize("name", ["centernet", "yolo2", "classify", "siamese", "pairs", "keypoints"])
FORK = multiprocessing.get_context("fork")
PIXELS = np.arange(4 * 5 * 3, dtype=np.uint8).reshape(4, 5, 3)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_set(tmp_path_factory.mktemp("set"))


@pytest.fixture
def decodes(tmp_path, monkeypatch):
    """Gives the name and the longer side of each JPEG that any process has decoded since the last call."""
    log_file, prepare = tmp_path / "decodes", JpegImagePlugin.JpegImageFile.load_prepare

    def noted(image):
        with log_file.open("a") as file:
            file.write(f"{Path(image.fp.name).name} {max(image.size)}\n")
        prepare(image)

    def since():
        rows = [line.split() for line in log_file.read_text().splitlines()]
        log_file.write_text("")
        return [(name, int(side)) for name, side in rows]

    log_file.touch()
    monkeypatch.setattr(JpegImagePlugin.JpegImageFile, "load_prepare", noted)
    return since


def an_epoch(task, split, workers):
    """The batches from freshly forked workers. The data set is asked for anew, too."""
    opened = open_split(task, split, 0)
    indices = [BatchIndices(0, 0, [(list(range(first, opened.size, 2)), 1.0)]) for first in (0, 1)]
    with load_batches(Fetcher(opened, task.collate, 0), indices, workers, False) as stream:
        batches = [micro_batches[0].batch for micro_batches in stream]
    return [[value for key, value in batch.items() if key not in ("name", "names", "originals")] for batch in batches]


@pytest.mark.slow
@each_task
def test_workers_decode_an_image_once_between_them_and_samples_stay_the_same(root, decodes, name):
    plain, cached = build(name, root), build(name, root)
    cached.cache_bytes = 10**7
    for split in ("train", "val"):
        wanted = an_epoch(plain, split, 0)
        assert len(decodes()) >= IMAGES
        torch.testing.assert_close(an_epoch(cached, split, 2), wanted, rtol=0, atol=0)
        counts = Counter(decodes())
        assert len(counts) == IMAGES and max(counts.values()) <= 2  # both workers may want an image at the same moment
        torch.testing.assert_close(an_epoch(cached, split, 1 if split == "val" else 0), wanted, rtol=0, atol=0)
        assert not decodes()


def test_splits_share_the_budget_and_each_says_once_whether_it_fits(root, decodes, caplog, monkeypatch):
    monkeypatch.setattr(decoding, "_logged", set())
    caplog.set_level(logging.INFO, decoding.__name__)
    task = build("centernet", root)
    task.cache_bytes = 2 * IMAGES * 3 * 151 * 131 - 1  # of images that are reduced by 4
    for split in ("train", "val") * 2:
        batch_of(task, split, range(IMAGES))
    assert Counter(name[:-5] for name, _ in decodes()) == {"train": IMAGES, "val": 2 * IMAGES}
    assert [record.message for record in caplog.records if record.name == decoding.__name__] == [
        "The 8 train images (474.7 kB) fit system/cache, and are decoded once",
        "The 8 val images (474.7 kB) do not fit the 474.7 kB left of system/cache, and are decoded at every use",
    ]
    assert copy.deepcopy(task).dataset("val").decoder.shared is not None


def test_reserved_space_that_is_not_filled_takes_no_memory():
    before = psutil.Process().memory_info().rss
    shared = ImageCache().reserve("images", np.full((100, 2), 1000), 10**9)
    shared.get(50, lambda: np.ones((1000, 1000, 3), np.uint8))
    assert psutil.Process().memory_info().rss - before < shared.nbytes / 5


def test_memory_that_the_system_refuses_means_no_cache():
    assert ImageCache().reserve("images", np.array([[2**29, 2**29]]), 2**62) is None


def test_an_image_is_decoded_again_after_a_worker_died_writing_it():
    class Fatal:
        shape = PIXELS.shape

        def __array__(self, *arguments, **options):
            shared._pixels[:30] = PIXELS.ravel()[:30]
            os.kill(os.getpid(), signal.SIGKILL)

    shared = SharedImages(np.array([[5, 4]]))
    worker = FORK.Process(target=shared.get, args=(0, Fatal))
    worker.start()
    worker.join()
    assert worker.exitcode == -signal.SIGKILL and shared._pixels.any()
    assert np.array_equal(shared.get(0, lambda: PIXELS), PIXELS)
    assert not shared.get(0, pytest.fail).flags.writeable


def test_two_workers_may_decode_an_image_at_the_same_time():
    def decode():
        both.wait(20)
        return PIXELS

    shared, both = SharedImages(np.array([[2, 2], [5, 4]])), FORK.Barrier(2)
    workers = [FORK.Process(target=shared.get, args=(1, decode)) for _ in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert np.array_equal(shared.get(1, pytest.fail), PIXELS)


def test_a_file_that_was_replaced_by_one_of_another_size_is_not_cached():
    shared = SharedImages(np.array([[4, 5]]))
    assert np.array_equal(shared.get(0, lambda: PIXELS), PIXELS)
    assert not shared._pixels.any()


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_reduced_image_covers_exactly_what_the_whole_one_does(tmp_path, orientation, kind):
    path = white_box(tmp_path / "a.jpg", orientation, kind=kind)
    for reduction, shape in {2: (262, 301), 4: (131, 151), 8: (66, 76)}.items():
        white = read_image(path, reduction)[..., 1] / 255
        assert white.shape == shape
        y, x = ((np.arange(count) + 0.5) / count for count in shape)
        centre = np.array([white.sum(0) @ x, white.sum(1) @ y]) / white.sum() * SIZE
        assert centre == pytest.approx(np.reshape(BOX, (2, 2)).mean(0), abs=0.25)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings", "reduction"),
    [
        ("centernet", {"scale": (0.5, 1)}, 8),
        ("centernet", {"scale": (1, 1.16)}, 8),
        ("centernet", {"scale": (1, 1.19)}, 4),
        ("centernet", {"scale": (1, 1.16), "fit": "stretch"}, 4),
        ("centernet", {"scale": (0.5, 0.5), "size": 320}, 1),  # evaluation does not zoom out
        ("yolo2", {"scale": (1, 1), "multiscale": (1, 2)}, 4),
        ("classify", {"scale": (1, 1.17)}, 8),
        ("classify", {"scale": (1, 1.17), "fit": "crop"}, 4),
        ("pairs", {"scale": (1, 2)}, 4),
        ("keypoints", {"scale": (1, 1.17)}, 8),
        ("keypoints", {"scale": (1, 1.19)}, 4),
    ],
)
def test_an_image_is_reduced_as_far_as_the_greatest_zoom_allows(root, decodes, name, settings, reduction):
    task = build(name, root, **settings)
    for split in ("train", "val"):
        task.dataset(split)[0]
    assert {side for _, side in decodes()} == {-(-SIZE[0] // reduction)}


def test_only_jpegs_are_reduced_and_only_even_sides_are_halved():
    names, sizes = np.array(["a.JPG", "b.jpg", "c.png"]), np.array([[640, 480], [640, 481], [640, 480]])
    decoder = decoding.Decoder.of(decoding.RequiredResolution(names, sizes, np.full(3, 2.0)), "train", ImageCache(), 0)
    assert decoder.reductions.tolist() == [2, 1, 1]


def test_the_smallest_object_of_an_image_decides_its_reduction(root, decodes):
    task = build("keypoints", root, scale=(1, 1))
    task.dataset("val").objects.boxes[1] = 0, 0, 260, 260
    batch_of(task, "val", range(3))
    assert [side for _, side in decodes()] == [151, 151, 76]


@pytest.mark.parametrize("name", ["centernet", "classify", "keypoints"])
def test_reduced_samples_have_the_labels_of_whole_ones_and_nearly_their_pixels(root, monkeypatch, name):
    def batches():
        return [batch for split in ("train", "val") for batch in an_epoch(build(name, root, size=96), split, 0)]

    reduced = batches()
    monkeypatch.setattr(decoding, "REDUCTIONS", ())
    for (images, *labels), (whole_images, *whole_labels) in zip(reduced, batches(), strict=True):
        torch.testing.assert_close(labels, whole_labels, rtol=0, atol=1e-4)
        assert 0 < (images.float() - whole_images).abs().mean() < 1.5


@pytest.mark.parametrize("size", [64, 66, 70])
def test_boxes_return_to_the_original_pixels_and_predict_sees_what_eval_does(root, size):
    task = build("centernet", root, size=size, scale=(1, 1))
    for boxed, metadata in (task.dataset("val")[i] for i in range(IMAGES)):
        assert metadata.size == SIZE
        assert metadata.restore(boxed.boxes, (size, size))[0].tolist() == pytest.approx(BOX, abs=1e-3)
        alone = task.collate([task.read_image(Image.fromarray(read_image(root / metadata.name)), "")], None)
        assert (images_of(alone)[0].float() - boxed.image).abs().mean() < 2
