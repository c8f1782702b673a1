"""Read a video's frames, and write a copy made of other images."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageOps

from runner.errors import InputError
from runner.system import atomic

TICK = Fraction(1, 90_000)  # seconds; divides the frame time of every common rate


class Frame(NamedTuple):
    """One decoded frame, with its place in the video."""

    number: int
    seconds: float
    rate: Fraction
    """The video's frames a second."""
    image: Image.Image


def frames(path: Path) -> Iterator[Frame]:
    """Decode the video at `path` frame by frame, upright as a player shows it."""
    av = _library()
    try:
        # Given an open file, FFmpeg takes no name for a URL; with no protocols, it follows none from a playlist.
        with path.open("rb") as file, av.open(file, options={"protocol_whitelist": "none"}) as container:
            if not container.streams.video:
                raise InputError(f"{path} holds no video.")
            stream = container.streams.video[0]
            rate = Fraction(stream.average_rate or 25)
            for number, frame in enumerate(container.decode(stream)):
                seconds = float(number / rate) if frame.time is None else frame.time
                yield Frame(number, seconds, rate, frame.to_image().rotate(frame.rotation, expand=True))
    except (av.FFmpegError, OSError) as error:
        raise InputError(f"Cannot read the video {path}: {error.strerror}. Convert it to MP4.") from None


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
        encoded = _library().VideoFrame.from_image(image)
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
    with atomic.replacing(path) as file, _library().open(file, "w", format="mp4") as container:
        writer = Writer(container)
        yield writer
        writer.flush()


def _library() -> Any:
    try:
        import av
    except ImportError:
        raise InputError("Videos need the `video` extra. Install it, or only its one package: pip install av") from None
    return av
