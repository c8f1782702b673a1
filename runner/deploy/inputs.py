"""The files that `runner predict` is given, each with a name of its own for its annotated copy."""

from collections.abc import Collection, Sequence
from pathlib import Path

from runner.errors import InputError

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg")


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def gather(given: Sequence[Path], suffixes: Collection[str] | None, output: Path) -> dict[Path, Path]:
    """By file, its name below the output folder. Of a folder, files with these suffixes are taken (None: all)."""
    found: dict[Path, Path] = {}
    seen: set[Path] = set()
    taken: set[str] = set()
    for path in given:
        if not path.exists():
            raise InputError(f"{path} does not exist. Give images, videos or folders of them.")
        if (path if path.is_dir() else path.parent).resolve().is_relative_to(output.resolve()):
            raise InputError(
                f"{path} is in the output folder, where its copy could replace it. Choose another --output."
            )
        files = _below(path, suffixes, output) if path.is_dir() else {path: Path(path.name)}
        if not files:
            raise InputError(f"{path} holds no file to predict on ({', '.join(suffixes or ['any'])}).")
        for file, name in files.items():
            if file.resolve() not in seen:
                seen.add(file.resolve())
                found[file] = _unused(name, taken)
    return found


def _below(folder: Path, suffixes: Collection[str] | None, output: Path) -> dict[Path, Path]:
    named = {path: path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file()}
    return {
        path: name
        for path, name in named.items()
        if (suffixes is None or path.suffix.lower() in suffixes)
        and not any(part.startswith(".") for part in name.parts)
        and not path.parent.resolve().is_relative_to(output.resolve())
    }


def _unused(name: Path, taken: set[str]) -> Path:
    """Two inputs may share a name, or differ only in a suffix that their copies will not keep."""
    candidate, number = name, 1
    while (key := str(candidate.with_suffix("")).lower()) in taken:
        number += 1
        candidate = name.with_stem(f"{name.stem}-{number}")
    taken.add(key)
    return candidate
