"""The files of a run directory."""

from PIL import Image

from runner.store.directory import RunDirectory, save_images


def test_images_whose_names_differ_only_in_unsafe_characters_are_all_kept(tmp_path):
    directory, names = RunDirectory(tmp_path), ["кошка", "птица", "a/b", "a b", "plain name"]
    for step in (1, 2):
        save_images(directory, step, {name: Image.new("L", (1, 1), shade) for shade, name in enumerate(names)})
    shades = {(name, Image.open(path).getpixel((0, 0))) for name, _, path in directory.images()}
    assert sorted(shade for _, shade in shades) == [0, 1, 2, 3, 4]
    assert ("plain_name", 4) in shades
