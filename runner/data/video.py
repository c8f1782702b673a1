"""Read a video's frames, and write a copy made of other images."""

import itertools
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from runner.errors import InputError, abridge
from runner.system import atomic, extras

log = logging.getLogger(__name__)

SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".vob", ".wmv", ".asf"),
    *(".flv", ".3gp", ".3g2", ".ogv", ".mxf", ".dv", ".y4m", ".mjpeg", ".mjpg", ".h264", ".264", ".h265", ".hevc"),
)
MAX_STRETCH = 8  # pixels that are said to be further from square than this are a fault of the header
TICK = Fraction(1, 90_000)  # seconds; divides the frame time of every common rate


class Frame(NamedTuple):
    """One decoded frame, with its place in the video."""

    number: int
    """It counts from 0, and counts the frames that could not be decoded too."""
    seconds: float
    rate: Fraction
    """The video's frames a second."""
    image: Image.Image


def frames(path: Path) -> Iterator[Frame]:
    """Decode the video at `path` frame by frame, as a player shows it: upright, and with square pixels.

    Decoding goes on past damage. After the last frame, an `InputError` says what was left out, if anything was.
    """
    av = library(f"The video {path}")
    try:
        # Given an open file, FFmpeg takes no name for a URL; with no protocols, it follows none from a playlist.
        options = {"protocol_whitelist": "none"}
        with path.open("rb") as file, av.open(file, options=options, metadata_errors="replace") as container:
            kinds = av.stream.Disposition
            previews = kinds.attached_pic | kinds.timed_thumbnails
            if not (streams := [stream for stream in container.streams.video if not stream.disposition & previews]):
                raise InputError(f"{path} holds no video.")
            decoder = _Decoder(container, streams[0])
            yield from decoder.frames()
            problems = decoder.problems()
    except (av.FFmpegError, OSError) as error:
        raise InputError(f"Cannot read the video {path}: {error.strerror}. Convert it to MP4.") from None
    if decoder.gaps:
        gaps = abridge(f"{start:.2f} to {end:.2f}" for start, end in decoder.gaps)
        log.warning("The video %s has no frames from %s seconds. It is damaged there, or its rate varies.", path, gaps)
    if len(streams) > 1:
        problems.append(f"only the first of its {len(streams)} video streams was read")
    if problems:
        raise InputError(f"The video {path}: {'; '.join(problems)}.")


class _Decoder:
    """Decodes one video `stream` of PyAV's open `container`, and keeps account of the frames that it cannot give."""

    def __init__(self, container: Any, stream: Any) -> None:
        self.container, self.stream = container, stream
        self.rate = Fraction(stream.average_rate or 25)
        self.count = 0  # the frames so far, with the lost ones
        self.lost: list[int] = []
        self.patched: list[int] = []  # decoded with parts guessed
        self.gaps: list[tuple[float, float]] = []  # in seconds, where the file holds no frame and does not say why
        self._formats = set(container.format.name.split(","))
        self.failure: str | None = None  # why the file could not be read to its end
        self._awaited: dict[float, bool] = {}  # by time, the packets that gave no frame yet, and whether they failed
        self._last = -math.inf  # the time of the latest frame
        self._end = 0.0  # of the latest packet, in seconds

    def frames(self) -> Iterator[Frame]:
        for packet in self._packets():
            for frame in self._decode(packet):
                if frame.time is not None:
                    self._advance_to(frame.time)
                if frame.is_corrupt:
                    self.patched.append(self.count)
                seconds = float(self.count / self.rate) if frame.time is None else frame.time
                yield Frame(self.count, seconds, self.rate, _as_shown(frame, self.stream.sample_aspect_ratio))
                self.count += 1
        self._count_lost(before=math.inf)

    def problems(self) -> list[str]:
        """Say in words what is missing from the frames that were given."""
        if self.count == len(self.lost):
            return ["none of its frames can be decoded"]
        found = []
        if self.lost:
            found.append(f"damaged frames were left out ({_spans(self.lost)})")
        if self.patched:
            found.append(f"damaged frames were decoded only in part ({_spans(self.patched)})")
        if self.failure:
            found.append(f"it cannot be read past frame {self.count - 1} ({self.failure})")
        elif (stated := self._stated_seconds()) > self._end + 1.5 / self.rate:
            found.append(f"it is cut short after frame {self.count - 1}, at {self._end:.2f} of {stated:.2f} seconds")
        return found

    def _packets(self) -> Iterator[Any]:
        """The stream's packets, and then None, which empties the decoder."""
        try:
            for packet in self.container.demux():  # the sound too, which may be what the stated length is of
                is_own, time = (
                    packet.stream_index == self.stream.index,
                    packet.dts if packet.pts is None else packet.pts,
                )
                if time is not None and (is_own or not self.stream.duration):
                    self._end = max(self._end, float((time + (packet.duration or 0)) * packet.time_base))
                if is_own and packet.size:
                    yield packet
        except library().FFmpegError as error:
            self.failure = error.strerror
        yield None

    def _decode(self, packet: Any) -> list[Any]:
        try:
            decoded, failed = self.stream.decode(packet), False
        except library().FFmpegError:
            decoded, failed = [], True
        if packet is None or packet.is_discard:  # an edit has cut it out
            pass
        elif packet.pts is not None:
            self._awaited[float(packet.pts * packet.time_base)] = failed
        elif failed:
            self._lose_one()
        for frame in decoded:  # those that come out at the end have none
            frame.time_base = self.stream.time_base
        return list(decoded)

    def _advance_to(self, time: float) -> None:
        """Account for what lies between the latest frame and the next, which is shown at `time`."""
        counted = self.count
        self._count_lost(before=time)
        # FFmpeg steps over damage without a sign, unless the format has an index of its frames.
        if self._last > -math.inf or "matroska" in self._formats:  # which starts at 0
            due = max(self._last + 1 / self.rate, 0)
            if (time - due) * self.rate > self.count - counted + 0.75 and not self._formats & {"mp4", "avi"}:
                self.gaps.append((due, time))
        self._last = time

    def _count_lost(self, before: float) -> None:
        """Give up on the packets whose frames were due `before` this time. Frames come in the order of their times."""
        for time in sorted(time for time in self._awaited if time <= before + 1e-6):
            # A packet close to a frame is part of it, as the second field of an interlaced one is.
            if self._awaited.pop(time) or min(time - self._last, before - time) > 0.75 / self.rate:
                self._lose_one()

    def _lose_one(self) -> None:
        self.lost.append(self.count)
        self.count += 1

    def _stated_seconds(self) -> float:
        """The length that the file's header gives, or 0 for a format in which FFmpeg only estimates it."""
        stream = self.stream
        if "avi" in self._formats:
            return float(stream.frames * stream.time_base)
        if not {"mp4", "matroska", "flv", "mxf"} & self._formats:
            return 0
        return float(stream.duration * stream.time_base if stream.duration else (self.container.duration or 0) / 1e6)


def _as_shown(frame: Any, pixel_shape: Fraction | None) -> Image.Image:
    """Convert PyAV's `frame`, whose pixels are `pixel_shape` times as wide as high, to the image that players show."""
    image: Image.Image = frame.to_image()
    if pixel_shape and 1 / MAX_STRETCH <= pixel_shape <= MAX_STRETCH:
        image = image.resize((max(round(image.width * pixel_shape), 1), image.height))
    if (side_data := frame.side_data.get("DISPLAYMATRIX")) is None:
        return image
    a, b, _, c, d = np.frombuffer(side_data, np.int32)[:5].tolist()
    if a * d < b * c:  # a mirror, which `rotation` leaves out
        image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    return image.rotate(frame.rotation, expand=True)


def _spans(numbers: list[int]) -> str:
    """Write ascending `numbers` briefly, as in `3, 7 to 9`."""
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return abridge((f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs), 20)


class Writer:
    """Encodes images as H.264 into PyAV's open `container`."""

    def __init__(self, container: Any) -> None:
        self._container = container
        self._stream: Any = None
        self._last = -1

    def add(self, frame: Frame, image: Image.Image) -> None:
        """Add `image`, to be shown at the time of the source's `frame`."""
        image = ImageOps.expand(image, (0, 0, image.width % 2, image.height % 2))  # H.264 needs even sides
        if self._stream is None:
            self._stream = self._container.add_stream("h264", rate=frame.rate.limit_denominator(1001))
            self._stream.width, self._stream.height = image.size
            self._stream.pix_fmt, self._stream.codec_context.time_base = "yuv420p", TICK
        encoded = library().VideoFrame.from_image(image)
        encoded.pts = self._last = max(round(frame.seconds / TICK), self._last + 1)
        encoded.time_base = TICK
        self._container.mux(self._stream.encode(encoded))

    def flush(self) -> None:
        """Encode the frames that the codec still holds back."""
        if self._stream is not None:
            self._container.mux(self._stream.encode())


@contextmanager
def writing(path: Path) -> Iterator[Writer]:
    """Write an MP4 file at `path`, atomically. It has the source's timing, and no sound."""
    with atomic.replacing(path) as file, library().open(file, "w", format="mp4") as container:
        writer = Writer(container)
        yield writer
        writer.flush()


def library(feature: str = "A video") -> Any:
    """The `av` package. If it is missing, an `InputError` says that `feature` needs it, and what to install."""
    try:
        import av
    except ImportError:
        raise extras.missing("video", feature) from None
    return av
