import colorsys
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from runner.data.augment import Augment, augment
from runner.data.detection.dataset import DetectionSet, unlabelled
from runner.data.labels import Box, LabelledImage, Labels
from runner.data.section import DetectionData
from runner.data.transforms import (
    PADDING,
    ImageWithBoxes,
    adjust_colour,
    blur,
    crop,
    fit_into,
    rotate,
    shift_hue,
    stretch,
)

OFF = {"horizontal_flip": 0, "scale": (1, 1), "shift": 0, "colour": 0}


def white_box(label=0, channels=slice(None)):
    image = torch.zeros(3, 80, 100, dtype=torch.uint8)
    image[channels, 10:40, 20:70] = 255
    return ImageWithBoxes(image, torch.tensor([[20.0, 10, 70, 40]]), torch.tensor([label]))


def painted(channel):
    """The corners of what is brighter than the padding."""
    rows, columns = torch.where(channel > 127)
    return [int(edge) for edge in (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)]


@pytest.mark.parametrize("fit", ["stretch", "letterbox"])
@pytest.mark.parametrize("seed", range(10))
def test_a_box_follows_its_pixels_through_augmentation(seed, fit):
    random.seed(seed)
    settings = Augment(vertical_flip=0.5, transpose=0.5, scale=(0.5, 1.4), min_visible=0, colour=0)
    sample = augment(white_box(), (96, 64), fit, settings, white_box)
    assert (sample.image.shape, sample.image.dtype) == ((3, 64, 96), torch.uint8)
    assert sample.boxes.tolist() == [pytest.approx(painted(sample.image[0]), abs=1)]


@pytest.mark.parametrize("degrees", [-170, -90, -30, 0, 12, 45, 90, 180])
def test_a_rotated_box_fits_the_outline_that_filled_it(degrees):
    y, x = torch.meshgrid(torch.arange(80) + 0.5, torch.arange(100) + 0.5, indexing="ij")
    box = white_box()
    ellipse = replace(box, image=box.image * (((x - 45) / 25) ** 2 + ((y - 25) / 15) ** 2 <= 1))
    for sample in (rotate(box, degrees, "rectangle"), rotate(ellipse, degrees, "ellipse")):
        assert sample.boxes.tolist() == [pytest.approx(painted(sample.image[0]), abs=1.3)]


@pytest.mark.slow
def test_rotation_keeps_the_middle_of_the_image_in_the_middle():
    random.seed(0)
    sample = replace(white_box(), boxes=torch.tensor([[30.0, 35, 70, 45]]))
    boxes = torch.cat(
        [augment(sample, (100, 80), "stretch", Augment(**OFF, rotation=60), white_box).boxes for _ in range(9)]
    )
    torch.testing.assert_close((boxes[:, :2] + boxes[:, 2:]) / 2, torch.tensor([[50.0, 40]] * 9), atol=1, rtol=0)
    assert (boxes[:, 3] - boxes[:, 1]).max() > 20


@pytest.mark.parametrize("size", [(1, 1), (900, 3), (2, 500)])
def test_the_strongest_settings_give_whole_inputs_from_any_image(size):
    random.seed(0)
    sample = ImageWithBoxes(
        torch.zeros(3, *size[::-1], dtype=torch.uint8), torch.tensor([[0.0, 0, *size]]), torch.tensor([0])
    )
    settings = Augment(scale=(0.1, 4), shift=0.5, rotation=180, transpose=0.5, mosaic=0.5, blur=0.2, blur_sigma=16)
    for _ in range(25):
        view = augment(sample, (96, 64), "letterbox", settings, lambda: sample)
        assert view.image.shape == (3, 64, 96)
        assert ((view.boxes >= 0) & (view.boxes <= torch.tensor([96, 64] * 2))).all()


def test_a_mosaic_keeps_the_boxes_of_its_four_images_on_their_pixels():
    counts = set()
    for seed in range(20):
        random.seed(seed)
        others = [
            white_box(1, 1),
            white_box(2, 2),
            ImageWithBoxes(white_box().image * 0, torch.zeros(0, 4), torch.arange(0)),
        ]
        settings = Augment(mosaic=1, min_visible=0, colour=0)
        sample = augment(white_box(0, 0), (128, 96), "letterbox", settings, others.pop)
        assert sample.image.shape == (3, 96, 128)
        assert not others
        for box, label in zip(sample.boxes.tolist(), sample.labels, strict=True):
            assert box == pytest.approx(painted(sample.image[label]), abs=1)
        counts.add(len(sample.labels))
    assert max(counts) == 3


@pytest.mark.parametrize("fit", ["stretch", "letterbox"])
def test_augmentation_can_be_turned_off(fit):
    plain = fit_into(white_box(), (80, 64), fit)
    sample = augment(white_box(), (80, 64), fit, Augment(**OFF), white_box)
    assert torch.equal(sample.image, plain.image)
    assert torch.equal(sample.boxes, plain.boxes)


def test_options_that_are_off_draw_no_random_numbers():
    random.seed(0)
    following = [random.random() for _ in range(9)][-1]  # after a zoom, a crop's x and y, two flips and three gains
    random.seed(0)
    augment(white_box(), (96, 64), "stretch", Augment(), white_box)
    assert random.random() == following


@pytest.mark.parametrize("option", [{"hue": 0.5}, {"blur": 1, "blur_sigma": 8}, {"colour": 0.5}])
def test_colour_jitter_and_blur_change_pixels_and_no_box(option):
    random.seed(0)
    plain = white_box(channels=0)
    sample = augment(plain, plain.size, "stretch", Augment(**OFF | option), white_box)
    assert not torch.equal(sample.image, plain.image)
    assert torch.equal(sample.boxes, plain.boxes)


def test_a_crop_drops_a_box_of_which_too_little_is_left():
    assert crop(white_box(), (50, 0), (64, 64), min_visible=0.25).boxes.tolist() == [[0, 10, 20, 40]]
    assert crop(white_box(), (60, 0), (64, 64), min_visible=0.25).labels.tolist() == []


def test_each_colour_gain_does_its_own_job():
    image = torch.tensor([[30, 90], [60, 120], [90, 150]], dtype=torch.uint8)[:, None]
    assert torch.equal(adjust_colour(image, 1, 1, 1), image)
    assert torch.equal(adjust_colour(image, 0.5, 1, 1), image // 2)
    assert adjust_colour(image, 1, 0, 1).unique().tolist() == [90]
    assert adjust_colour(image, 1, 1, 0).tolist() == [[[60, 120]]] * 3


@pytest.mark.parametrize("turns", [0, 0.1, 1 / 3, -0.25])
def test_a_shift_of_hue_agrees_with_hsv_and_spares_grey(turns):
    colour, grey = shift_hue(torch.tensor([[[160, 90]], [[120, 90]], [[80, 90]]], dtype=torch.uint8), turns)[:, 0].T
    assert colorsys.rgb_to_hsv(*colour.tolist())[0] == pytest.approx((1 / 12 + turns) % 1, abs=0.01)
    assert grey.tolist() == [90] * 3


def test_a_blur_spreads_a_line_by_sigma_and_does_not_move_it():
    image = torch.zeros(3, 21, 31, dtype=torch.uint8)
    image[:, :, 15] = 255
    profile, places = blur(image, 2)[0, 0] / 255, torch.arange(31) - 15
    assert [(profile * places**power).sum().item() for power in range(3)] == pytest.approx([1, 0, 4], abs=0.15)
    assert torch.equal(blur(image.mT, 2), blur(image, 2).mT)


def test_a_letterbox_keeps_the_aspect_ratio_and_centres_the_image():
    sample = fit_into(white_box(), (200, 200), "letterbox")
    assert sample.boxes.tolist() == [[40, 40, 140, 100]]
    assert torch.equal(sample.image[:, 20:180], stretch(white_box(), (200, 160)).image)
    assert sample.image[:, [*range(20), *range(180, 200)]].unique().tolist() == [PADDING]


def one_image(boxes, size=64, fit="stretch", settings=None):
    """A data set of `white_box`."""
    pixels = white_box().image.permute(1, 2, 0).contiguous().numpy()
    labels = Labels.pack([LabelledImage("a.jpg", 1, boxes, (100, 80))])
    data = DetectionData(root="x", size=size, fit=fit)
    return DetectionSet(SimpleNamespace(pixels=lambda *_: pixels), labels, data, settings)


@pytest.mark.parametrize("fit", ["stretch", "letterbox"])
@pytest.mark.parametrize("size", [(64, 64), (333, 71), (65, 301)])
def test_boxes_come_back_to_the_original_pixels(size, fit):
    dataset = one_image([Box("a", (20, 10, 70, 40))], size, fit)
    sample, metadata = dataset[0]
    assert sample.boxes.tolist() == [pytest.approx(painted(sample.image[0]), abs=1)]
    assert metadata.restore(sample.boxes, size).tolist() == [pytest.approx([20, 10, 70, 40], abs=1e-4)]
    assert metadata.restore(torch.tensor([[-5.0, -5, 400, 400]]), size).tolist() == [[0, 0, 100, 80]]

    bare, same = unlabelled(dataset.source.pixels("a.jpg"), "a.jpg", dataset.data)
    assert torch.equal(bare.image, sample.image)
    assert torch.equal(same.restore(sample.boxes, size), metadata.restore(sample.boxes, size))
    assert bare.boxes.shape == same.boxes.shape == (0, 4)


def test_a_crowd_is_scored_but_not_trained_on():
    boxes = [Box("a", (0, 0, 99, 79), crowd=True), Box("b", (20, 10, 70, 40))]
    sample, metadata = one_image(boxes, settings=Augment(**OFF))[0]
    assert sample.labels.tolist() == [1]
    assert metadata.crowd.tolist() == [True, False]
