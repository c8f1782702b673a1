"""Pairs from files and from class folders."""

import csv
import itertools
import random
from pathlib import Path

import pytest
from drawn_sets import disc, discs
from hypothesis import given
from hypothesis import strategies as st

from runner import InputError
from runner.data.classification import ClassificationSet
from runner.data.formats.pairs_file import Pair, read_pairs, split_pairs
from runner.data.labels import ImageFiles
from runner.data.pair_splits import PairSplits
from runner.data.pairs import PairData, RandomPairs, fixed_pairs

NAME = st.text('aé,;" 1', max_size=5).map(lambda middle: f"a{middle}.jpg")
SPELLINGS = st.sampled_from([("0", "1"), ("FALSE", "TRUE"), ("no", "Yes"), ("-1", "1.0")])


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("pairs") / "pairs.csv"


@given(
    st.lists(st.tuples(NAME, NAME, st.booleans()), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
    SPELLINGS,
    st.none() | st.permutations(["same", "split", "image"]),
)
def test_a_table_is_read_back(file, pairs, delimiter, flags, header):
    with file.open("w", newline="", encoding="utf-8-sig") as stream:
        writer = csv.writer(stream, delimiter=delimiter, quoting=csv.QUOTE_ALL)
        writer.writerows([[*header, "other"], []] if header else [])
        for a, b, same in pairs:
            cells = {"image": a, "same": flags[same], "split": "valid"}
            writer.writerow([*(cells[key] for key in header), b] if header else [a, b, flags[same], "val"])
    assert read_pairs(file) == [Pair(*pair, "val") for pair in pairs]


@given(st.text('a.jpg,;"\t\n 01#\\'))
def test_any_text_gives_pairs_or_a_message(file, text):
    file.write_text(text)
    try:
        assert read_pairs(file)
    except InputError as error:
        assert str(file) in str(error)


def test_spaces_and_comments(file):
    file.write_text('# made by hand\na\\1.jpg  "b c.jpg" 1\n')
    assert read_pairs(file) == [Pair("a/1.jpg", "b c.jpg", True)]


def test_a_spreadsheets_extra_line_and_columns(file):
    file.write_text("sep=;\npair;left;right;Label;note\n7;a.jpg;b.jpg;0;blurred\n")
    assert read_pairs(file) == [Pair("a.jpg", "b.jpg", False)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "lists no pairs"),
        ("a.jpg,b.jpg", "line 1: .* is no pair"),
        ("a.jpg,b.jpg,1\n\na.jpg,b.jpg,2", "line 3: '2' does not say"),
        ("a.jpg,b.jpg,1,dev", "'dev' is no split"),
        ("a.jpg,b.jpg,1,val\na.jpg,c.jpg,1", "only some pairs"),
        ("a,b,different\na.jpg,b.jpg,1", "nor a header"),
        ("a,b,same\na.jpg,b,1", "names 1 image files"),
        ("a.jpg,b.jpg,1", "No image .* not found"),
    ],
)
def test_refusals(file, text, message):
    file.write_text(text)
    with pytest.raises(InputError, match=message):
        split_pairs(file, 0.2, 0.2)


def test_a_file_with_no_splits_holds_out_images(tmp_path):
    names = [path.relative_to(tmp_path) for path in discs(tmp_path, (10, 10)).glob("*/*")]
    lines = [f"{a},{b},{a.parent == b.parent}" for a, b in itertools.combinations(names, 2)]
    (tmp_path / "pairs.csv").write_text("\n".join(lines))
    splits, _, notes = split_pairs(tmp_path / "pairs.csv", 0.2, 0.2)
    images = {split: {name for pair in pairs for name in pair[:2]} for split, pairs in splits.items()}
    assert {split: len(found) for split, found in images.items()} == {"train": 13, "val": 3, "test": 4}
    assert len(set.union(*images.values())) == 20
    assert "103 more lie across" in notes[0]


def test_leaks_and_bad_images_are_left_out_and_reported(tmp_path):
    for name in "abcd":
        disc(tmp_path / f"{name}.png")
    (tmp_path / "x.png").touch()
    rows = ["ab1train", "cd1val", "ac0val", "cx0val", "cy0val"]
    (tmp_path / "p.csv").write_text("\n".join(f"{r[0]}.png,{r[1]}.png,{r[2]},{r[3:]}" for r in rows))
    splits, _, notes = split_pairs(tmp_path / "p.csv", 0.2, 0.2)
    assert splits == {"train": [Pair("a.png", "b.png", True)], "val": [Pair("c.png", "d.png", True)]}
    assert [note[:14] for note in notes] == ["x.png: left ou", "y.png: left ou", "left out 1 val"]
    with pytest.raises(InputError, match="both same and different"):
        PairSplits(PairData(root=tmp_path / "p.csv")).pairs("val")


@given(st.lists(st.integers(1, 6), min_size=1, max_size=5), st.integers(1, 7))
def test_fixed_pairs_are_true_distinct_and_cover_every_image(counts, partners):
    labels = [label for label, count in enumerate(counts) for _ in range(count)]
    photos = ImageFiles.of(Path(), [f"{i}.png" for i in range(len(labels))], [(1, 1)] * len(labels), labels)
    rows = fixed_pairs(photos, partners).tolist()
    assert rows == fixed_pairs(photos, partners).tolist()
    assert all(a < b and same == (labels[a] == labels[b]) for a, b, same in rows)
    assert len({(a, b) for a, b, _ in rows}) == len(rows)
    for index, label in enumerate(labels):
        kinds = [same for *members, same in rows if index in members]
        assert kinds.count(1) >= min(partners, counts[label] - 1)
        assert kinds.count(0) >= min(partners, len(labels) - counts[label])


def test_training_pairs_are_true_and_mixed(tmp_path):
    data = PairData(root=discs(tmp_path, (4, 3, 1)), size=32, test_share=0, val_share=0)
    pairs = RandomPairs(ClassificationSet(PairSplits(data).photos("train"), data))
    random.seed(0)
    drawn = [pairs[i % 8] for i in range(80)]
    assert all(a != b and same == (Path(a).parent == Path(b).parent) for _, (a, b), same in drawn)
    assert 20 < sum(sample.same for sample in drawn) < 50
