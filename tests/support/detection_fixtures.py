"""Fixtures for detection tests: small Pascal VOC folders, the real data sets, and a narrow CenterNet."""

import pytest
from drawn_sets import SHARED
from PIL import Image

from runner.data.augment import Augment
from runner.data.section import DetectionData
from runner.tasks.centernet.task import CenterNet, CenterNetModel


class VocWriter:
    """Writes a Pascal VOC folder of 100x80 images at `root`."""

    def __init__(self, root):
        self.root = root
        for folder in ("Annotations", "JPEGImages", "ImageSets/Main"):
            (root / folder).mkdir(parents=True)

    def add(self, split, stem, *objects):
        """Add the image `stem` to `split`. Each object is (name, corners) or (name, corners, difficult)."""
        Image.new("RGB", (100, 80), "navy").save(self.root / "JPEGImages" / f"{stem}.jpg")
        body = "".join(self._object(*item) for item in objects)
        self.xml(stem).write_text(f"<annotation><filename>{stem}.jpg</filename>{body}</annotation>", encoding="utf-8")
        with self.listing(split).open("a", encoding="utf-8") as listing:
            listing.write(f"{stem}\n")

    def xml(self, stem):
        """Return the path of the annotation of the image `stem`."""
        return self.root / "Annotations" / f"{stem}.xml"

    def listing(self, split):
        """Return the path of the list of the images in `split`."""
        return self.root / "ImageSets" / "Main" / f"{split}.txt"

    @staticmethod
    def _object(name, corners, difficult=0):
        tags = zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True)
        box = "".join(f"<{tag}>{value}</{tag}>" for tag, value in tags)
        return f"<object><name>{name}</name><difficult>{difficult}</difficult><bndbox>{box}</bndbox></object>"


@pytest.fixture(autouse=True)
def user_cache(tmp_path_factory):
    """Give each test an empty cache: a folder from `tmp_path_factory`, set with `monkeypatch`."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:  # not the test's own, which would then be undone last of all
        patch.setenv("RUNNER_CACHE", str(folder))
        yield folder


@pytest.fixture(scope="session")
def real_data():
    """The folder of the real data sets. A test that uses it is skipped where that is missing."""
    if not SHARED.is_dir():
        pytest.skip("the real data sets are not in ../shared/data")
    return SHARED


@pytest.fixture(scope="session")
def new_voc(tmp_path_factory):
    """A function that returns a `VocWriter` in a new folder from `tmp_path_factory`."""
    return lambda: VocWriter(tmp_path_factory.mktemp("voc") / "set")


@pytest.fixture
def pets(new_voc):
    """Cats and dogs, from `new_voc`. One training image is empty, and one validation object is difficult."""
    voc = new_voc()
    voc.add("train", "a", ("dog", (10, 20, 50, 60)), ("cat", (60, 10, 90, 40)))
    voc.add("train", "empty")
    voc.add("val", "b", ("cat", (5, 5, 45, 35)), ("dog", (50, 40, 100, 80), 1))
    return voc


@pytest.fixture(scope="session")
def centernet():
    """Builds a narrow CenterNet as the runner would; keywords are keys of its `model` section."""

    def build(root="generated:shapes", size=64, classes=(), info=None, **model):
        data = DetectionData(root=root, size=size, classes=classes)
        model = CenterNetModel(**{"width": 8, "depth": 1, "neck_width": 16, "stride": 8} | model)
        return CenterNet(data, model, Augment(), info or CenterNet.describe(data))

    return build
