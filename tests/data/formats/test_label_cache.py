"""The label cache is used when it can be, and is never stale."""

import errno
import importlib
import inspect
import os
import pkgutil
from pathlib import Path

import numpy as np
import pytest
from label_files import TRAIN, boxes_by_image, coco, devkit, edit, opened, write, write_image, write_images, yolo

from runner import InputError
from runner.data import formats, images
from runner.data.formats import cache


@pytest.fixture
def headers(monkeypatch):
    """The images that are opened. Even the smallest and freshest set is cached."""
    seen, read = [], images.read_header
    monkeypatch.setattr(cache, "MIN_IMAGES", 1)
    monkeypatch.setattr(cache, "MIN_AGE", -1)
    monkeypatch.setattr(images, "read_header", lambda path: seen.append(path) or read(path))
    return seen


@pytest.fixture(params=["voc", "coco", "yolo"])
def changeable(request, tmp_path):
    """A set's root, its image folder, and an edit that turns the first dog into something else of the same length."""
    root = tmp_path / "set"
    if request.param == "voc":
        devkit(root, test=TRAIN)
        return root, root / "JPEGImages", (root / "Annotations" / "a.xml", "dog", "cat")
    if request.param == "coco":
        write_images(root / "test", TRAIN)
        return root, root / "test", (coco(root / "annotations" / "test.json", TRAIN), 'y_id": 0', 'y_id": 3')
    write_images(tmp_path / "outside" / "images", TRAIN)
    yolo(tmp_path / "outside" / "labels", TRAIN)
    write(root / "data.yaml", f"test: {tmp_path}/outside/images\nnames: [dog, cat]")
    return root, tmp_path / "outside" / "images", (tmp_path / "outside" / "labels" / "a.txt", "0 ", "1 ")


def test_a_second_read_opens_no_image_and_is_the_same(changeable, headers):
    root, folder, _ = changeable
    (folder / "c.jpg").unlink()
    first = opened(root).labels("test")
    headers.clear()
    second = opened(root).labels("test")
    assert not headers and first.problems
    for name, value in vars(first).items():
        assert np.array_equal(value, getattr(second, name))
    assert all(getattr(second, name).dtype != object for name in cache.ARRAYS)  # else each worker would copy it


def test_every_change_is_seen(changeable, headers):
    root, folder, (file, old, new) = changeable
    assert boxes_by_image(opened(root).labels("test")) == TRAIN
    before = file.stat()
    edit(file, old, new)
    while file.stat().st_ctime_ns == before.st_ctime_ns:  # within the clock's tick, which MIN_AGE otherwise covers
        file.touch()
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert opened(root).labels("test").classes == ("cat",)
    write_image(folder / "a.jpg", (400, 300))
    assert opened(root).labels("test").sizes[0].tolist() == [400, 300]
    (folder / "b.jpg").unlink()
    assert len(opened(root).labels("test")) == 2
    write_image(folder / "b.jpg")
    assert len(opened(root).labels("test")) == 3


def test_a_change_to_the_reading_code_is_seen(pets, headers, tmp_path, monkeypatch):
    code = write(tmp_path / "reader.py", "old")
    monkeypatch.setattr(cache, "CODE_FILES", (*cache.CODE_FILES, code))
    monkeypatch.setattr(cache, "_code_hash", cache._code_hash.__wrapped__)  # as in a new process each time
    for text, opens_images in (("old", True), ("old", False), ("new", True)):
        write(code, text)
        headers.clear()
        opened(pets.root).labels("train")
        assert bool(headers) == opens_images


def test_the_cache_hashes_all_that_the_readers_import():
    names = {module.name for module in pkgutil.iter_modules(formats.__path__)} - {"cache"}
    readers = [importlib.import_module(f"{formats.__name__}.{name}") for name in names]
    used = {inspect.getmodule(value) for module in readers for value in vars(module).values()}
    files = {Path(module.__file__) for module in used if module and module.__name__.startswith("runner.")}
    assert {file.name for file in files - set(cache.CODE_FILES)} == {"section.py"}  # it acts before a subset is read


def test_files_that_were_just_written_are_not_cached(pets, headers, user_cache, monkeypatch):
    monkeypatch.setattr(cache, "MIN_AGE", 3600)
    assert len(opened(pets.root).labels("train")) == 2
    assert not list(user_cache.rglob("*.npz"))


@pytest.mark.parametrize("kept", [0, 3, 500, -30])
def test_a_damaged_cache_is_replaced(pets, headers, user_cache, kept):
    digest = opened(pets.root).labels("train").digest()
    for file in user_cache.rglob("*.npz"):
        file.write_bytes(file.read_bytes()[:kept])
    for opens_images in (True, False):
        headers.clear()
        assert (opened(pets.root).labels("train").digest(), bool(headers)) == (digest, opens_images)


def test_a_cache_that_cannot_be_written_only_warns(pets, headers, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("RUNNER_CACHE", str(write(tmp_path / "file", "")))
    assert len(opened(pets.root).labels("train")) == 2
    assert "Cannot cache the labels" in caplog.text


@pytest.mark.parametrize("name", ["test.list", ".test.txt", "../elsewhere/test"])
def test_an_image_list_of_any_name_is_watched(tmp_path, headers, name):
    root = tmp_path / "set"
    write_images(root / "images", TRAIN)
    yolo(root / "labels", TRAIN)
    write(root / "data.yaml", f"test: {name}\nnames: [dog, cat]")
    for stems in ("a", "ac"):
        write(root / name, "\n".join(f"{root}/images/{stem}.jpg" for stem in stems))
        assert list(boxes_by_image(opened(root).labels("test"))) == list(stems)


def test_a_link_that_is_pointed_elsewhere_is_seen(tmp_path, headers):
    write_images(tmp_path / "set" / "test", TRAIN)
    targets = [coco(tmp_path / name, TRAIN) for name in ("one", "two")]
    edit(targets[1], "dog", "cow")
    link = tmp_path / "set" / ".test.json"
    for target, classes in zip(targets, [("cat", "dog"), ("cat", "cow")], strict=True):
        os.utime(target, (1, 1))
        link.unlink(missing_ok=True)
        link.symlink_to(target)
        (subset,) = opened(link).layout.subsets.values()
        assert cache.read_subset(subset).classes == classes


def test_a_passing_read_error_leaves_no_image_out(pets, headers, monkeypatch):
    def fail(path):
        raise OSError(errno.ESTALE, "Stale file handle")

    with monkeypatch.context() as patch, pytest.raises(InputError, match="Repeat the command"):
        patch.setattr(images, "read_header", fail)
        opened(pets.root).labels("train")
    assert len(opened(pets.root).labels("train")) == 2
