"""`runner track`, the scores of tracks, and MOTChallenge's folders as labels."""

import itertools
import json
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from label_files import opened
from moving_squares import rows, write_sequence

from runner.data.formats.mot.rows import Row, read_rows
from runner.sequences.association import Overlaps
from runner.sequences.scores import COUNTS, NAMES, score_tracks
from runner.sequences.tracking import Counts, Tracking, track


def scores(project, truth, results):
    Path("gt.txt").write_text(truth)
    Path("results.txt").write_text(results)
    return project.json("score", "--truth", "gt.txt", "--results", "results.txt")["metrics"]


def test_the_scores_are_those_of_the_benchmarks_evaluator(real_data):
    oracle, ours = real_data / "oracle_mot", {theirs: name for name, theirs in (NAMES | COUNTS).items()}
    for sequence, files in json.loads((oracle / "expected.json").read_text()).items():
        for name, expected in files.items():
            found = score_tracks(oracle / sequence / "gt.txt", oracle / sequence / name)
            assert {key: found[ours[key]] for key in expected} == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("most", "overlapping"), [(6, 0.3), (3, 1), (4, 0), (0, 0)])
def test_hota_and_idf1_are_those_of_a_table_of_all_identities(most, overlapping):
    evaluator, generator, frames = pytest.importorskip("trackers.eval"), np.random.default_rng(most), []
    for frame in range(80):
        true, found = (frame // 9 + generator.permutation(8)[: generator.integers(size + 1)] for size in (5, most))
        shape = len(true), len(found)
        frames.append((true, 3 * found, generator.random(shape).round(1) * (generator.random(shape) < overlapping)))
    columns, overlaps = list(zip(*frames, strict=True)), Overlaps.of(frames)
    expected = evaluator.compute_hota_metrics(*columns) | evaluator.compute_identity_metrics(*columns)
    found = overlaps.hota() | overlaps.identity()
    assert found == pytest.approx({name: expected[name] for name in found}, abs=1e-9)


def test_many_identities_need_no_table_of_all_pairs():
    ids = np.arange(2000).reshape(-1, 20)
    tracemalloc.start()
    overlaps = Overlaps.of([(some, some, np.eye(20)) for some in ids])
    found, peak = overlaps.hota() | overlaps.identity(), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (found["HOTA"], found["IDF1"]) == (1, 1)
    assert peak < ids.size**2


def test_ignored_rows_distractors_and_empty_results(project):
    person, results = "1,1,0,0,10,10,1,1,1\n", "1,1,0,0,10,10,1\n1,2,50,0,10,10,1\n"
    for other, false in ("0,1", 1), ("0,7", 0), ("1,12", 0), ("0,3", 1), ("1,3", 1):
        found = scores(project, f"{person}1,2,50,0,10,10,{other},1\n", results)
        assert (found["tp"], found["fp"], found["fn"]) == (1, false, 0), other
    found = scores(project, person, "")
    assert (found["hota"], found["mota"], found["idf1"], found["fn"]) == (0, 0, 0, 1)


@pytest.mark.parametrize(
    "save",
    [
        lambda t: "\ufeff" + t.replace("\n", "\r\n"),
        lambda t: t.replace(",", " "),
        lambda t: t.replace(",", ";"),
        lambda t: re.sub(r"[^,\n]+", r'"\g<0>"', t),
        lambda t: f"frame,id,x,y,w,h\n{t}\n",
    ],
)
def test_rows_as_people_save_them(project, save):
    by_id = "".join(sorted(rows(9).splitlines(keepends=True), key=lambda line: line.split(",")[1]))
    assert scores(project, save(by_id), save(rows(9)))["hota"] == 1


@pytest.mark.parametrize(
    ("results", "message"),
    [
        ("1,-1,0,0,5,5,1\n", "holds detections"),
        ("1,1,0,0,5,5\n1,1,9,9,5,5\n", "an id twice"),
        ("1,1,0,0,5,5\n0,1,0,0,5,5\n", "line 2: the frame"),
        ("1,1,0,0,five,5\n", "'five' is not a number"),
        ("1;1;0,5;0;5;5;1\n", "'0,5' is not a number"),
        ("1,1,,0,5,5,1\n", "'' is not a number"),
        ("1,1,0,0,5,5,1,2,-1\n", "only pedestrians"),
        ("1,1,0,0,nan,5\n", "not finite"),
    ],
)
def test_bad_rows_are_refused(project, results, message):
    Path("gt.txt").write_text(rows(2))
    Path("results.txt").write_text(results)
    assert message in project.refuses("score", "--truth", "gt.txt", "--results", "results.txt")


def test_gaps_are_filled_and_flickers_dropped(project):
    flicker = "7,-1,300,300,9,9,1\n8,-1,300,300,9,9,1\n"
    Path("det.txt").write_text(rows(30, ids=False, skip=[(frame, 1) for frame in (10, 11, 12)]) + flicker)
    result = project.json("track", "--detections", "det.txt")
    assert (result["tracks"], result["filled"]) == (2, 3)
    found = scores(project, rows(30), Path("tracks.txt").read_text())
    assert (found["idsw"], found["fp"], found["fn"], found["motp"]) == (0, 0, 0, 1)
    assert project.json("track", "--detections", "det.txt", "--max-gap", 2, "--min-length", 1)["filled"] == 0
    assert "would be replaced" in project.refuses("track", "--detections", "det.txt", "-o", "det.txt")


@pytest.mark.parametrize("frames", [range(1, 70, 6), [*range(1, 6), *range(30, 34), *range(58, 70)]])
def test_a_sparse_track_is_kept_whole(project, frames):
    Path("det.txt").write_text("".join(f"{frame},-1,0,0,9,9,1\n" for frame in frames))
    result = project.json("track", "--detections", "det.txt")
    assert (result["tracks"], result["detected"]) == (1, len(frames))


def test_classes_are_matched_by_name(project):
    for folder, names, boxes in ("gt", "person\ncar\n", (0, 50)), ("det", "car\nperson\n", (50, 0)):
        Path(folder).mkdir()
        Path(folder, "labels.txt").write_text(names)
        lines = (f"{n},{c},{x},0,9,9,1,{c},1\n" for n in range(1, 13) for c, x in enumerate(boxes, 1))
        Path(folder, f"{folder}.txt").write_text("".join(lines))
    project("track", "--detections", "det/det.txt")
    assert project.json("score", "--truth", "gt", "--results", "tracks.txt")["metrics"]["hota"] == 1


def test_rows_come_out_while_an_endless_stream_goes_on():
    seen = []
    frames = ((seen.append(n) or n, [Row(n, -1, (0, 0, 9, 9))]) for n in itertools.count(1))
    assert [row.id for row in itertools.islice(track(frames, Tracking(), Counts()), 200)] == [1] * 200
    assert len(seen) < 250


@pytest.mark.parametrize("as_video", [False, True])
def test_sequences_are_labels_and_are_split_by_time(project, as_video):
    write_sequence(Path("mot/train/a"), 10, as_video=as_video)
    write_sequence(Path("mot/train/b"), 20)
    source = opened(Path("mot").absolute())
    assert [Path(name).stem[-2:] for name in source.labels("val").names] == ["09", "10", "17", "18", "19", "20"]
    assert source.labels("train").corners[:2].tolist() == [[5, 6, 21, 22], [75, 40, 91, 56]]
    counts = project.json("data", "mot", "-m", "data/splits=val=a")["splits"]
    assert (counts["train"]["images"], counts["val"]["classes"]) == (20, {"person": 20})
    assert project.json("data", "mot/train/b", "-m", "data/fold=1/4")["splits"]["val"]["images"] == 5


def test_a_row_is_read_as_it_was_written(tmp_path):
    written = [Row(1, 2, (1.5, 2, 4, 8), 0.25), Row(2, -1, (0, 0, 1, 1), 1.0, 3)]
    (tmp_path / "rows.txt").write_text("".join(row.line() for row in written))
    assert list(read_rows(tmp_path / "rows.txt")) == written
