"""How large the network sees the images: the input's size, the stride and the tiles.

All follow from one number, the `side`: that of the square with the area at which a typical image is seen.
"""

import math

from runner.autoconfig.draft import Draft
from runner.autoconfig.recipes import Method
from runner.autoconfig.survey import BOXES, CLASSES, KEYPOINTS, Survey
from runner.data.detection.report import USUAL_DETECTIONS

CELL = 16  # an input's sides are multiples of this, the coarsest stride of a ViT
LARGEST = 640  # the greatest side of an input: a ViT's cost grows with its fourth power
TILED_ABOVE = 800
TILE_INPUT = 384
CLEAR_PIXELS, LEAST_PIXELS = 32, 12  # the sides of small objects that are enough, and that time may not go under
FINE_BELOW = 16  # pixels: smaller objects need a stride of 4
MOST_ASPECT = 3
SIDES = {  # the least side, and the one that is enough where objects are large
    (BOXES, True): (224, 448),
    (BOXES, False): (192, 288),
    (CLASSES, True): (140, 280),
    (CLASSES, False): (64, 96),
    (KEYPOINTS, True): (128, 224),
    (KEYPOINTS, False): (64, 96),
}


def side_range(found: Survey, method: Method) -> tuple[float, float]:
    """Return the least side that suits the data set `found` under this `method`, and the one to use if time allows."""
    least, enough = SIDES[found.task, method is not Method.FROM_SCRATCH]
    if found.small is None:
        return least, enough
    # Enlarging an image gives a ViT more patches, but no more detail.
    needed = min(LEAST_PIXELS / found.small, found.side)
    wanted = min(CLEAR_PIXELS / found.small, max(found.side, enough))
    return max(least, needed), max(enough, wanted)


def choose_resolution(draft: Draft, found: Survey, side: float, is_limited: bool) -> None:
    """Choose in `draft` how the images of `found` are seen at this `side`, which `is_limited` by time or memory."""
    limit = " More time or memory would allow more." if is_limited else ""
    if found.small is None:
        size = _size(side, found.aspect, 14 if found.task == CLASSES and side > 100 else CELL)
        what = "images" if found.task == CLASSES else "objects' boxes"
        draft.choose(f"The shape of the {what}, at a size that shows enough detail.{limit}", {"data/size": size})
        return
    most, reason_for_most = found.most_objects, f"One image has {found.most_objects:,} objects."
    if side > TILED_ABOVE and found.head != "interactions" and not draft.is_given("data/size"):
        tile = max(round(TILE_INPUT * found.side / side), TILE_INPUT)
        pixels = found.small * found.side * TILE_INPUT / tile
        reason = (
            f"In a whole image at {LARGEST} pixels, the smaller objects would be {found.small * LARGEST:.0f} pixels "
            "across. So images are cut into tiles."
        )
        draft.choose(reason, {"data/tile": tile})
        most = min(round(2 * most * (tile / found.side) ** 2), most)  # objects may crowd into some tiles
        reason_for_most += f" The limit is for each tile, which may have {most:,}."
        draft.choose(f"In a tile they are {pixels:.0f} pixels across.{limit}", {"data/size": TILE_INPUT})
    else:
        pixels = found.small * min(side, LARGEST)
        reason = f"The shape of the images, at a size where the smaller objects are {pixels:.0f} pixels across.{limit}"
        draft.choose(reason, {"data/tile": None, "data/size": _size(min(side, LARGEST), found.aspect, CELL)})
    detections = min(round(1.5 * most), 10_000)
    draft.choose(reason_for_most, {"model/max_detections": detections if detections > USUAL_DETECTIONS else None})
    stride = 4 if pixels < FINE_BELOW else 8
    draft.choose(f"The smaller objects span {pixels / stride:.1f} cells of the heatmap.", {"model/stride": stride})


def _size(side: float, aspect: float, cell: int) -> str:
    stretch = math.sqrt(min(max(aspect, 1 / MOST_ASPECT), MOST_ASPECT))
    width, height = (max(round(length / cell) * cell, 64) for length in (side * stretch, side / stretch))
    return str(width) if width == height else f"{width}x{height}"
