"""Read a video's frames, and write a copy made of other pictures."""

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
    number: int
    seconds: float
    rate: Fraction
    image: Image.Image


def frames(path: Path) -> Iterator[Frame]:
    """Upright, as a player shows them."""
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
    def __init__(self, container: Any) -> None:
        self._container = container
        self._stream: Any = None
        self._last = -1

    def add(self, frame: Frame, picture: Image.Image) -> None:
        picture = ImageOps.expand(picture, (0, 0, picture.width % 2, picture.height % 2))  # H.264 needs even sides
        if self._stream is None:
            self._stream = self._container.add_stream("h264", rate=frame.rate.limit_denominator(1001))
            self._stream.width, self._stream.height = picture.size
            self._stream.pix_fmt, self._stream.codec_context.time_base = "yuv420p", TICK
        encoded = _library().VideoFrame.from_image(picture)
        encoded.pts = self._last = max(round(frame.seconds / TICK), self._last + 1)
        encoded.time_base = TICK
        self._container.mux(self._stream.encode(encoded))

    def flush(self) -> None:
        if self._stream is not None:
            self._container.mux(self._stream.encode())


@contextmanager
def writing(path: Path) -> Iterator[Writer]:
    """An MP4 file with the source's timing, and no sound."""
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
