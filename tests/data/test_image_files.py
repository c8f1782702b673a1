"""Image modes, EXIF rotation and size limits."""

import struct

import numpy as np
import pytest
from label_files import boxes_of, opened, voc, write_image
from PIL import ExifTags, Image

from runner import InputError
from runner.data.images import read_header, read_image


def exif(orientation):
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = orientation
    return tags


def stated(width, height):
    return f"<size><width>{width}</width><height>{height}</height></size>"


def read(folder):
    return opened(folder, splits="test=all").labels("test")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("mode", "fill", "kind"),
    [
        ("L", 90, "PNG"),
        ("LA", (90, 255), "PNG"),
        ("P", (66, 66, 66), "PNG"),
        ("RGBA", (90, 90, 90, 255), "PNG"),
        ("CMYK", (165, 165, 165, 0), "JPEG"),
        ("I;16", 90 * 257, "PNG"),
        ("I;16B", 90 * 257, "TIFF"),
        ("I", 90 * 257, "TIFF"),
    ],
)
def test_images_of_any_mode_become_rgb_whatever_their_suffix(tmp_path, mode, fill, kind):
    options = {"transparency": b"\x80"} if mode == "P" else {}
    Image.new(mode, (4, 3), fill).save(tmp_path / "image.JPG", kind, **options)
    assert np.array_equal(read_image(tmp_path / "image.JPG"), np.full((3, 4, 3), 90))


@pytest.mark.parametrize("ink", [0, 255])
@pytest.mark.parametrize(
    ("mode", "kind"), [("RGBA", "PNG"), ("RGBA", "WEBP"), ("LA", "PNG"), ("P", "PNG"), ("P", "GIF")]
)
def test_a_drawing_stands_out_from_its_transparent_background(tmp_path, mode, kind, ink):
    if mode == "P":  # two entries of one colour, of which the first is transparent
        image = Image.fromarray(np.array([[0, 1]], np.uint8))
        image.putpalette([ink] * 6)
    else:
        image = Image.fromarray(np.array([[[ink, 0], [ink, 255]]], np.uint8)).convert(mode)
    image.save(tmp_path / "a.png", kind, lossless=True, optimize=False, **({"transparency": 0} if mode == "P" else {}))
    assert read_image(tmp_path / "a.png").tolist() == [[[114] * 3, [ink] * 3]]


def test_an_alpha_channel_that_hides_everything_is_not_believed(tmp_path):
    Image.new("RGBA", (1, 1), (1, 2, 3, 0)).save(tmp_path / "a.png")
    assert read_image(tmp_path / "a.png").tolist() == [[[1, 2, 3]]]


@pytest.mark.parametrize("reduction", [1, 2])
@pytest.mark.parametrize("tag", [(282, 2, 4, b"abc\0"), (296, 2, 2, b"x\0\0\0"), (271, 11, 1, b"\0\0\x80?")])
def test_a_malformed_exif_tag_does_not_keep_an_image_from_turning(tmp_path, tag, reduction):
    entries = struct.pack("<HHI4s", 274, 3, 1, b"\6\0\0\0") + struct.pack("<HHI4s", *tag)  # id, type, count, value
    stored = Image.new("L", (32, 16))
    stored.paste(255, (0, 0, 8, 8))
    stored.save(tmp_path / "bad.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0\2\0" + entries + bytes(4))
    stored.save(tmp_path / "good.jpg", exif=exif(6))
    assert np.array_equal(read_image(tmp_path / "bad.jpg", reduction), read_image(tmp_path / "good.jpg", reduction))


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
def test_the_header_knows_the_upright_size(tmp_path, suffix):
    stored = Image.new("L", (32, 16))
    stored.paste(255, (0, 0, 8, 8))
    stored.save(tmp_path / f"a{suffix}", exif=exif(6))
    pixels = read_image(tmp_path / f"a{suffix}")
    assert (read_header(tmp_path / f"a{suffix}").size, pixels.shape) == ((16, 32), (32, 16, 3))
    assert pixels[3, 12, 0] > 200


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_drawn_on_the_stored_image_turn_with_it(tmp_path, orientation):
    stored = Image.new("L", (100, 80))
    stored.paste(255, (10, 20, 90, 30))
    stored.save(tmp_path / "a.png", exif=exif(orientation))
    voc(tmp_path, {"a": [("dog", (10, 20, 90, 30))]}, stated(100, 80))
    labels = read(tmp_path)
    assert boxes_of(labels) == [("dog", Image.fromarray(read_image(tmp_path / "a.png")).getbbox())]
    assert "states 100x80 for an image of 80x100" in labels.problems[0] and "turned" in labels.problems[0]


@pytest.mark.parametrize(("size", "problems"), [((80, 100), 0), ((0, 0), 0), ((100, 80), 1), ((640, 480), 1)])
def test_the_image_outranks_the_stated_size(tmp_path, size, problems):
    write_image(tmp_path / "a.jpg", exif=exif(6))
    voc(tmp_path, {"a": [("dog", (10, 20, 30, 95))]}, stated(*size))
    labels = read(tmp_path)
    assert (boxes_of(labels), labels.sizes.tolist()) == ([("dog", (10, 20, 30, 95))], [[80, 100]])
    assert len(labels.problems) == problems


def test_only_a_box_far_outside_is_reported(tmp_path):
    write_image(tmp_path / "a.jpg")
    voc(tmp_path, {"a": [("near", (-1, 0, 103, 81)), ("far", (50, 40, 200, 80))]})
    labels = read(tmp_path)
    assert boxes_of(labels) == [("near", (0, 0, 100, 80)), ("far", (50, 40, 100, 80))]
    assert labels.problems == ("a.xml: clipped the far box (50, 40, 200, 80), which lies far outside a.jpg (100x80)",)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [9000, 10_000, 60_000])
def test_an_oversized_image_is_refused_from_its_header(tmp_path, side):
    write_image(tmp_path / "a.bmp")
    small = (tmp_path / "a.bmp").read_bytes()
    (tmp_path / "a.bmp").write_bytes(small[:18] + side.to_bytes(4, "little") * 2 + small[26:])
    with pytest.raises(InputError, match="limit of 80 megapixels"):
        read_image(tmp_path / "a.bmp")
    write_image(tmp_path / "b.jpg")
    voc(tmp_path, {"a": [], "b": []})
    assert read(tmp_path).problems == ("a.bmp: left out, as it cannot be read (it is over the limit of 80 megapixels)",)


@pytest.mark.parametrize(("mode", "fill", "message"), [("F", 0.5, "floats"), ("I", 10**6, "16 bits")])
def test_pixels_of_no_known_range_are_refused(tmp_path, mode, fill, message):
    Image.new(mode, (4, 3), fill).save(tmp_path / "a.tif")
    with pytest.raises(InputError, match=message):
        read_image(tmp_path / "a.tif")
