"""Names in any script are drawn so that they can be told apart."""

import unicodedata

import numpy as np
import pytest
from PIL import Image

from runner import charts
from runner.vision.draw.boxes import with_detections
from runner.vision.draw.charts import confusion_matrix
from runner.vision.draw.grid import with_caption, with_text
from runner.vision.draw.keypoints import with_keypoints

BLANK = Image.new("RGB", (200, 60))
RECORD = {"boxes": [[5, 20, 50, 50]], "points": [[20, 30]], "scores": [1.0]}
UNASSIGNED = "\U0003fff0", "\U0003fff1"  # no font has these
DRAWINGS = {
    "text": lambda name: with_text(BLANK, [name]),
    "caption": lambda name: with_caption(BLANK, name),
    "box": lambda name: with_detections(BLANK, RECORD | {"labels": [name]}, [name], 0),
    "keypoint": lambda name: with_keypoints(BLANK, RECORD, [name], [], 0),
}


@pytest.mark.parametrize("names", [("кошка", "лампа"), ("é", "ü"), ("猫", "犬"), UNASSIGNED])
@pytest.mark.parametrize("draw", DRAWINGS.values(), ids=DRAWINGS)
def test_different_names_give_different_images(draw, names):
    assert not np.array_equal(*map(draw, names))


@pytest.mark.filterwarnings("error")  # matplotlib warns of each glyph that it lacks
def test_a_chart_lacks_no_glyph():
    names = ["猫", UNASSIGNED[0], "\N{MATHEMATICAL BOLD CAPITAL A}"]
    assert confusion_matrix(np.eye(3, dtype=int), names, names, "犬").size == (610, 510)


def test_a_character_that_no_font_has_is_spelled_out_and_reported_once(caplog):
    charts._warn_of_missing_glyphs.cache_clear()
    assert charts.with_font(unicodedata.normalize("NFD", "café кот")) == ("café кот", charts.DEJAVU)
    assert not caplog.records
    assert [charts.with_font(f"é{name}")[0] for name in UNASSIGNED] == ["é[U+3FFF0]", "é[U+3FFF1]"]
    assert ["font" in message for message in caplog.messages] == [True]
