"""Refuse, before any work is done, the files that `track` and `adapt` could not or must not write."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from runner.data.video import library
from runner.errors import InputError
from runner.sequences.footage import Footage

_OF_A_SEQUENCE = "gt/gt.txt", "gt.txt", "det/det.txt", "seqinfo.ini", "gt/labels.txt"


def check_outputs(tracks: Path | None, video: Path | None, inputs: Sequence[Path | None]) -> None:
    """Raise `InputError` if the `tracks` or the `video` would replace the other, or one of the `inputs`."""
    if video and video.suffix.lower() != ".mp4":
        raise InputError(f"--video {video}: end its name with .mp4.")
    read = {path.expanduser().resolve() for path in inputs if path}
    for folder in [path for path in read if path.is_dir()]:
        read |= {folder / name for name in _OF_A_SEQUENCE}
        with suppress(InputError):
            read |= {*(footage := Footage.open(folder)).files.values(), footage.path}
    if video and tracks and video.resolve() == tracks.resolve():
        raise InputError(f"{video} is named for both the tracks and the video. Choose another name.")
    if same := [path for path in (tracks, video) if path and path.expanduser().resolve() in read]:
        raise InputError(f"{same[0]} is an input too, and would be replaced. Choose another name.")
    if video:
        library("--video")  # the video is written last, so its lack would show only after all the work
