"""The commands `track` and `adapt`."""

import math
import sys
from contextlib import ExitStack, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from runner.cli import options
from runner.cli.options import Layers
from runner.cli.output import note, print_json, print_run
from runner.cli.train import launch_options
from runner.errors import InputError
from runner.system import signals

if TYPE_CHECKING:
    from runner.launch.options import Options

_video = click.option("--video", type=Path, metavar="FILE.mp4", help="Also write an annotated video.")


@options.command()
@click.argument("inputs", metavar="[RUN] [VIDEO|FOLDER]", nargs=-1, shell_complete=options.complete_run)
@click.option(
    "--detections",
    type=Path,
    metavar="FILE",
    help="Link these detections, in MOTChallenge's rows, in place of a run's.",
)
@click.option(
    "-o",
    "--output",
    type=Path,
    default="tracks.txt",
    show_default=True,
    metavar="FILE",
    help="Where to write the rows.",
)
@_video
@click.option("--class", "classes", multiple=True, metavar="NAME", help="Track only this class of a run. Repeatable.")
@click.option(
    "--threshold",
    type=float,
    metavar="SCORE",
    help="The score that begins a track.  [default: the run's from val, or 0.9]",
)
@click.option(
    "--fps",
    type=click.FloatRange(0.01, 10_000),
    help="Frames a second.  [default: the video's or seqinfo.ini's, else 30]",
)
@click.option(
    "--max-gap",
    type=click.IntRange(0, 1000),
    metavar="N",
    help="Fill gaps of up to N frames in a track.  [default: 10]",
)
@click.option(
    "--min-length", type=click.IntRange(1, 1000), metavar="N", help="Drop tracks of fewer detections.  [default: 10]"
)
@options.at
@options.trust
@options.modify
@options.as_json
def track(
    root: Path,
    inputs: tuple[str, ...],
    detections: Path | None,
    output: Path,
    video: Path | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Follow objects through a video or a folder of frames, and write their tracks as MOTChallenge's rows.

    With --detections it needs no run, and the frames only for --video.
    """
    from runner.config.layers import read_layers
    from runner.data.formats.mot.rows import read_rows
    from runner.data.formats.mot.sequences import class_names
    from runner.sequences import track as tracks
    from runner.sequences.footage import USUAL_RATE, Footage, stated_rate
    from runner.sequences.library import imported
    from runner.sequences.outputs import check_outputs
    from runner.sequences.tracking import Tracking

    if len(inputs) not in ((1,) if detections and video else (0, 1) if detections else (2,)):
        raise InputError("Give a RUN and a VIDEO or FOLDER; or --detections, with the frames if you want a --video.")
    if detections and (given["classes"] or given["at"] or given["modify"]):
        raise InputError("--class, --at and -m are for a run, and --detections has none. Leave them out.")
    if any(math.isnan(given[name] or 0) for name in ("fps", "threshold")):
        raise InputError("--fps and --threshold must be numbers.")
    check_outputs(output, video, [detections, *map(Path, inputs)])
    imported("trackers")
    footage, classes = Footage.open(Path(inputs[-1])) if inputs else None, list[str]()
    rate = (
        given["fps"] or (footage.rate if footage else detections and stated_rate(detections.absolute())) or USUAL_RATE
    )
    chosen = {"gap": given["max_gap"], "shortest": given["min_length"]}
    settings = replace(Tracking(rate), **{key: value for key, value in chosen.items() if value is not None})
    with ExitStack() as stack, redirect_stdout(sys.stderr):
        if detections:
            frames, settings = tracks.of_file(detections, settings, given["threshold"])
            named = class_names(detections)
            if footage and (last := max((row.frame for row in read_rows(detections)), default=0)) > footage.last:
                raise InputError(f"{detections} has frame {last}, and {inputs[0]} has {footage.last}. Is it of those?")
        else:
            from runner.deploy.opening import opened

            assert footage
            trained = stack.enter_context(
                opened(root, inputs[0], given["at"], read_layers((), given["modify"]), given["trust"], None)
            )
            frames, settings, classes = tracks.of_model(
                trained, footage, given["classes"], settings, given["threshold"]
            )
            named = classes if len(set(given["classes"] or classes)) > 1 else []
        counts = tracks.write_tracks(output, frames, settings, named)
        if video and footage:
            from runner.sequences import drawing

            drawing.write_tracks(video, footage, output, classes)
    if as_json:
        print_json({"file": output, "video": video, **vars(counts), "classes": classes})
        return
    click.echo(output)
    note(
        f"{counts.tracks} tracks with {counts.detected} detected boxes. "
        f"{counts.filled} more fill gaps of up to {settings.gap} frames."
    )
    if not counts.tracks:
        note(
            f"No score of {settings.threshold:.3g} or more lasted {max(settings.shortest, 2)} frames. See --threshold."
        )


@options.command()
@click.argument("stream", metavar="VIDEO|FOLDER", type=Path)
@click.option(
    "-f",
    "--from",
    "student",
    required=True,
    metavar="RUN|FILE",
    shell_complete=options.complete_run,
    help="The student: a quick detector.",
)
@click.option(
    "--teacher",
    required=True,
    metavar="RUN|FILE",
    shell_complete=options.complete_run,
    help="A better detector, or its detections as MOTChallenge's rows or COCO's JSON.",
)
@click.option("--truth", type=Path, metavar="FILE", help="Ground truth in MOTChallenge's rows, only to score against.")
@click.option("--tracks", type=Path, metavar="FILE", help="Also write the tracks through the student's detections.")
@_video
@options.layered_config
@launch_options
def adapt(
    root: Path,
    stream: Path,
    student: str,
    teacher: str,
    truth: Path | None,
    tracks: Path | None,
    video: Path | None,
    layers: Layers,
    run_options: "Options",
    slurm: bool,
    as_json: bool,
) -> None:
    """Run a quick detector on every frame, while it learns from a slow one on a few.

    It is a run like any other, whose steps are frames. The same command resumes it.
    """
    from runner.sequences.outputs import check_outputs

    if slurm or run_options.profile:
        raise InputError("`runner adapt` takes neither --slurm nor --profile. It logs the time of each part by itself.")
    check_outputs(tracks, video, [stream, Path(teacher), truth])
    settings = layers.read(default_file=False)
    with signals.exiting(), redirect_stdout(sys.stderr):
        from runner.launch.launcher import launch
        from runner.sequences.adapt import results
        from runner.sequences.adapt.requests import Stream, adapting
        from runner.sequences.library import imported
        from runner.sequences.scores import truth_file

        if tracks:
            imported("trackers")
        request = adapting(root, student, stream, teacher, settings)
        assert isinstance(request.driver, Stream)
        objects = truth and results.read_truth(
            truth_file(truth), request.driver, request.config.values["adapt"]["class_name"]
        )
        outcome, made = launch(lambda: request, run_options), results.Results(request, request.driver)
        more: dict[str, Any] = {"teacher_frames": len(made.curve("adapt/updates"))}
        if outcome.run.status == "finished":
            more |= {"scores": made.scores(objects)} if objects else {}
            more |= made.write(tracks, video)
        elif truth or tracks or video:
            note("The scores, the tracks and the video are made after the last frame. Repeat the command to go on.")
    if as_json:
        print_json(outcome.run.to_json() | more)
    else:
        scores = [(f"{name} map50", found["map50"]) for name, found in more.pop("scores", {}).items()]
        print_run(outcome.run, False, [*((key.replace("_", " "), value) for key, value in more.items()), *scores])
    if outcome.signal:
        sys.exit(128 + outcome.signal)
