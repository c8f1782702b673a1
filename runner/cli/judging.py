"""The commands that judge predictions: `score`, `compare`, `review` and `threshold`."""

import functools
import math
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from runner.cli import options
from runner.cli.models import model_options
from runner.cli.options import Function
from runner.cli.output import marked, note, print_json, print_table
from runner.errors import InputError
from runner.system import atomic

if TYPE_CHECKING:
    from runner.analysis.scored import Scored
    from runner.engine.trained import Trained

_SHARE = click.FloatRange(0, 1, min_open=True)


@dataclass(frozen=True)
class Scorer:
    """Scores the models and the files of results that a command names, as its options say."""

    root: Path
    split: str | None
    truth: str | None
    modify: tuple[str, ...]
    image_ids: str | None
    first_class: int | None
    at: str | None = None
    trust: bool = False

    def model(self, reference: str) -> "Scored":
        """Score the run or checkpoint `reference`. With --truth, that is its data."""
        from runner.analysis.models import score_model
        from runner.config.layers import read_layers

        settings = read_layers((), (*self.modify, *([f"data/root={self.truth}"] if self.truth else [])))
        return score_model(self.root, reference, self.at, settings, self.trust, self.split or "val")

    def file(self, path: Path, beside: "Scored | None" = None) -> "Scored":
        """Score the results in `path` against --truth, or against the data of the model that it is `beside`."""
        from runner.analysis.results_file import Numbering, score_file
        from runner.cli.data import data_section
        from runner.data.section import DetectionData

        numbering = Numbering(self.image_ids, self.first_class)
        if beside and beside.data:
            return score_file(path, beside.data, beside.split, numbering)
        if not self.truth:
            raise InputError(f"{path} is a file of detections, so it needs labels. Add --truth PATH.")
        data = data_section(DetectionData, self.truth, self.modify)
        return score_file(path, data, self.split, replace(numbering, classes=data.classes))

    def any(self, *references: str) -> "list[Scored]":
        """Score each of `references`, of which those that end in .json are files of results."""
        models = {one: self.model(one) for one in dict.fromkeys(references) if not one.lower().endswith(".json")}
        return [
            models.get(one) or self.file(Path(one).expanduser(), next(iter(models.values()), None))
            for one in references
        ]


def scorer_options(function: Function) -> Function:
    """Add the options that say what is scored. The command's `function` gets them as a `Scorer`, first."""

    @click.option(
        "--split", metavar="SPLIT", help="train, val or test.  [default: val, or all images of labels with no splits]"
    )
    @click.option("--truth", metavar="PATH", help="The labels: anything that data/root takes.")
    @click.option(
        "--image-ids",
        type=click.Choice(["names", "numbers"]),
        help="Whether a file's image ids are file names, or count the images from 1.",
    )
    @click.option(
        "--first-class",
        type=click.IntRange(0, 1),
        metavar="0|1",
        help="A file's category ids count the classes in order, from this.",
    )
    @options.modify
    @options.as_json
    @functools.wraps(function)
    def wrapper(**given: Any) -> None:
        function(Scorer(**{name: given.pop(name) for name in Scorer.__dataclass_fields__ if name in given}), **given)

    return wrapper


@options.command()
@click.option(
    "--results",
    type=Path,
    required=True,
    metavar="FILE|DIR",
    help="Detections in COCO's results format, tracks in MOTChallenge's rows, or a folder of KITTI's result files.",
)
@scorer_options
def score(scorer: Scorer, results: Path, as_json: bool) -> None:
    """Score detections, tracks or 3D boxes against labels. It needs no run.

    Use -m to set the other keys of [data].
    """
    if results.expanduser().is_dir():
        _score_kitti(scorer, results.expanduser(), as_json)
        return
    if results.suffix.lower() in (".txt", ".csv"):
        _score_tracks(scorer, results.expanduser(), as_json)
        return
    scored = scorer.file(results.expanduser())
    if as_json:
        print_json({"split": scored.split, "metrics": scored.scores, "samples": len(scored.records)})
        return
    print_table([f"{scored.split}, {len(scored.records)} images", "value"], scored.scores.items())
    note("precision, recall and f1 are at the threshold that is best for these very images.")


def _score_kitti(scorer: Scorer, results: Path, as_json: bool) -> None:
    from runner.analysis.kitti_results import score_kitti

    if not scorer.truth or scorer.modify or scorer.image_ids or scorer.first_class is not None:
        raise InputError("A folder of results is scored as KITTI's. Give --truth LABEL_DIR, and at most --split.")
    scores, frames = score_kitti(Path(scorer.truth).expanduser(), results, scorer.split)
    if as_json:
        print_json({"split": scorer.split, "metrics": scores, "samples": frames})
    else:
        print_table([f"{frames} frames", "value"], scores.items())


def _score_tracks(scorer: Scorer, results: Path, as_json: bool) -> None:
    from runner.sequences.scores import score_tracks, truth_file

    if not scorer.truth or scorer.split or scorer.modify or scorer.image_ids or scorer.first_class is not None:
        raise InputError("Tracks are scored against one sequence. Give --truth gt.txt, and no other option.")
    scores = score_tracks(truth_file(Path(scorer.truth).expanduser()), results)
    if as_json:
        print_json({"metrics": scores})
    else:
        print_table(["tracks", "value"], scores.items())


@options.command()
@click.argument("first", metavar="A", shell_complete=options.complete_run)
@click.argument("second", metavar="B", shell_complete=options.complete_run)
@click.option("--metric", metavar="M", help="The score to compare.  [default: A's eval/metric]")
@options.resamples
@click.option("--seeds/--no-seeds", default=True, help="Also score the other seeds of both configs.  [default: seeds]")
@click.option(
    "-o",
    "--output",
    type=Path,
    metavar="FILE",
    help="Where to draw the images on which two detectors differ most.  [default: in the user's cache]",
)
@options.at
@options.trust
@scorer_options
def compare(
    scorer: Scorer,
    first: str,
    second: str,
    metric: str | None,
    resamples: int,
    seeds: bool,
    output: Path | None,
    as_json: bool,
) -> None:
    """Say whether B is really better than A, with an interval from a paired bootstrap.

    Each is a run, a checkpoint, or a .json file of detections in COCO's results format.
    """
    from runner.analysis import comparison
    from runner.analysis.seeds import with_other_seeds

    if output and output.suffix.lower() not in atomic.IMAGE_SUFFIXES:
        raise InputError(f"-o {output} is no image's name. End it with .jpg or .png.")
    with redirect_stdout(sys.stderr):
        a, b = scorer.any(first, second)
        b, metric = comparison.paired(a, b), (metric or a.metric).removeprefix(f"{a.split}/")
        a.value(metric), b.value(metric)
        is_best = seeds and not scorer.at and not any(Path(one).is_file() for one in (first, second))
        sides = with_other_seeds(a, b, lambda path: scorer.model(str(path))) if is_best else ([a], [b])
        result = comparison.compare(*sides, metric, resamples) | _pictured(a, b, output)
    if a.split == "test":
        note("This is the test split. A choice that is made by it spoils it for reporting the result.")
    if as_json:
        print_json(result)
    else:
        _print_comparison(result)


def _pictured(a: "Scored", b: "Scored", output: Path | None) -> dict[str, Any]:
    if a.kind != "boxes":
        return {"images": [], "picture": None}
    from runner.analysis.side_by_side import draw_differences
    from runner.config.values import digest
    from runner.resources import cache_folder

    key = digest([str(Path.cwd()), a.about(), b.about(), a.split])[:12]
    return draw_differences(a, b, output or cache_folder() / "comparisons" / f"{key}.jpg")


def _print_comparison(result: Mapping[str, Any]) -> None:
    def row(name: str, found: Mapping[str, Any]) -> list[Any]:
        ends = "{:+.4f} to {:+.4f}".format(*found["interval"]) if math.isfinite(found["interval"][0]) else "too few"
        return [name, *found["values"], f"{found['difference']:+.4f}", ends, (found["better"] or "").upper()]

    rows = [row(result["metric"], result), *(row(f"  {name}", found) for name, found in result["classes"].items())]
    rows[0][1:3] = (marked(value, result[side]["seen"]) for value, side in zip(result["values"], "ab", strict=True))
    rows += [row("mean over seeds", result["seeds"])] if result["seeds"] else []
    print_table([f"{result['split']}, {result['samples']} samples", "A", "B", "B - A", "95% interval", "better"], rows)
    click.echo(f"\n{result['verdict']}")
    if result["picture"]:
        click.echo(f"The images on which they differ most: {result['picture']}")


@options.command()
@options.run_argument
@click.option(
    "-o", "--output", type=Path, default="review", show_default=True, metavar="DIR", help="The folder to write to."
)
@options.at
@options.trust
@scorer_options
def review(scorer: Scorer, reference: str, output: Path, as_json: bool) -> None:
    """Write a page that shows where a model loses its score, and which labels may be wrong.

    RUN may also be a checkpoint, or a .json file of detections in COCO's results format.
    """
    from runner.analysis.review import page
    from runner.analysis.review.findings import Findings
    from runner.analysis.review.keeping import keep_with_run

    page.require_free(output := output.expanduser())
    with redirect_stdout(sys.stderr):
        (scored,) = scorer.any(reference)
        page.write(output, scored, findings := Findings.of(scored))
        keep_with_run(scored, output, is_plain=not (scorer.modify or scorer.truth))
    if scored.of_heads:
        note("The review is of the boxes alone, and not of what the model's further heads find.")
    summary = findings.summary
    if as_json:
        files = {"page": output / page.PAGE, "csv": output / page.SUSPECTS}
        print_json({"split": scored.split, "seen": scored.seen, **summary, "suspects": len(findings.suspects), **files})
        return
    click.echo(output / page.PAGE)
    gains = sorted(summary["errors"].items(), key=lambda item: -item[1])
    print_table(["error", f"{summary['metric']} to win, from {summary['value']:.4g}"], gains, to_stderr=True)
    note(f"{len(findings.suspects)} suspected label errors are in {output / page.SUSPECTS}.")


@options.command()
@model_options
@click.option("--per-class", is_flag=True, help="Give each class a threshold of its own.")
@click.option("--precision", type=_SHARE, metavar="P", help="Find as much as is possible at this precision.")
@click.option("--recall", type=_SHARE, metavar="R", help="Be as precise as is possible at this recall.")
def threshold(
    trained: "Trained", per_class: bool, precision: float | None, recall: float | None, as_json: bool
) -> None:
    """Choose a detector's score threshold on val, for `predict`, `export` and `eval` to use.

    With no option, it goes back to the one threshold with the best F1.
    """
    from runner.analysis.operating_point import choose

    if precision and recall:
        raise InputError("One threshold can aim at only one of --precision and --recall. Leave one out.")
    with redirect_stdout(sys.stderr):
        result = choose(trained, per_class, precision, recall)
    if as_json:
        print_json(result)
        return
    columns = "threshold", "objects", "precision", "recall", "f1"
    rows = {"all": result["val"] | {"threshold": None if per_class else result["threshold"]}}
    rows |= {f"  {name}": found for name, found in result["classes"].items()}
    print_table(["val", *columns], [[name, *map(found.get, columns)] for name, found in rows.items()])
    note(f"These are for {result['rule']} on val, so the figures are a little high. Check them on test.")
