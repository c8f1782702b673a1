"""Write small data sets in each label format from one description, so that the readers can be compared.

The description, `images`, maps each image's stem to its boxes, as in `TRAIN`.
"""

import json
from xml.sax.saxutils import escape

from PIL import Image

from runner.data.detection.source import open_source
from runner.data.section import DetectionData

CLASSES = ["dog", "cat"]
TRAIN = {"a": [("dog", (10, 20, 50, 60)), ("cat", (60, 10, 90, 40))], "b": [], "c": [("cat", (25, 20, 75, 60))]}
VAL = {"d": [("cat", (5, 5, 45, 35))], "e": [("dog", (50, 40, 100, 80))]}


def opened(root, **keys):
    """The source of the data set at `root`, with other `keys` of the data section."""
    return open_source(DetectionData(root=root, **keys))


def boxes_of(labels, index=0):
    """The class name and corners of each box of one image."""
    rows = labels.rows(index)
    pairs = zip(labels.class_ids[rows], labels.corners[rows].astype(float).round(3).tolist(), strict=True)
    return [(labels.classes[i], tuple(corners)) for i, corners in pairs]


def boxes_by_image(labels):
    """`labels` in the form of `TRAIN`."""
    return {name.rpartition("/")[2].rpartition(".")[0]: boxes_of(labels, i) for i, name in enumerate(labels.names)}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def write_image(path, size=(100, 80), **options):
    """Write a plain image, whose bytes differ from those of an image with another name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, "navy").save(path, comment=path.name.encode(), **options)


def write_images(folder, images):
    for name in images:
        write_image(folder / f"{name}.jpg")


def voc(folder, images, more=""):
    for name, boxes in images.items():
        objects = "".join(
            f"<object><name>{escape(label)}</name><bndbox><xmin>{left}</xmin><ymin>{top}</ymin>"
            f"<xmax>{right}</xmax><ymax>{bottom}</ymax></bndbox></object>"
            for label, (left, top, right, bottom) in boxes
        )
        write(folder / f"{name}.xml", f"<annotation><filename>{name}.jpg</filename>{more}{objects}</annotation>")


def devkit(folder, **lists):
    """Write the VOCdevkit layout, with a split list for each keyword."""
    for name, images in lists.items():
        voc(folder / "Annotations", images)
        write_images(folder / "JPEGImages", images)
        write(folder / "ImageSets" / "Main" / f"{name}.txt", "\n".join(images))


def yolo(folder, images, classes=CLASSES):
    for name, boxes in images.items():
        rows = (
            f"{classes.index(label)} {(x0 + x1) / 200} {(y0 + y1) / 160} {(x1 - x0) / 100} {(y1 - y0) / 80}\n"
            for label, (x0, y0, x1, y1) in boxes
        )
        write(folder / f"{name}.txt", "".join(rows))


def coco(path, images, classes=CLASSES, prefix="", first_id=0):
    rows = [(image, *box) for image, boxes in enumerate(images.values(), first_id) for box in boxes]
    content = {
        "images": [{"id": i, "file_name": f"{prefix}{name}.jpg"} for i, name in enumerate(images, first_id)],
        "annotations": [
            {"id": i, "image_id": image, "category_id": 3 * classes.index(label), "bbox": [x0, y0, x1 - x0, y1 - y0]}
            for i, (image, label, (x0, y0, x1, y1)) in enumerate(rows)
        ],
        "categories": [{"id": 3 * i, "name": name} for i, name in enumerate(classes)],
    }
    return write(path, json.dumps(content))


def edit(path, old, new):
    """Replace the first `old` in a file, which must be there."""
    assert old in path.read_text(encoding="utf-8")
    write(path, path.read_text(encoding="utf-8").replace(old, new, 1))
