"""Compare the user's code with what a run recorded, so that an edit under the run's id is noticed."""

import platform
import sys
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from runner.engine.code import graph, locations
from runner.engine.code.digest import digest
from runner.store import provenance
from runner.store.directory import RunDirectory
from runner.store.provenance import MAIN, CodeFile
from runner.store.record import Record


def project_folder(task_class: type) -> Path:
    """Where the git commit is looked up: beside the file of a user's `task_class`, else in the working directory."""
    path = locations.module_file(sys.modules.get(task_class.__module__))
    return path.parent if path and locations.is_project_file(path) and not locations.is_installed(path) else Path.cwd()


def digests(files: Iterable[CodeFile]) -> dict[str, str]:
    """A digest of each of `files`, by its label. Comments, docstrings and layout do not count."""
    return dict(sorted((file.label, digest(file)) for file in files))


def code_changes(recorded: Mapping[str, str], current: Mapping[str, str]) -> list[str]:
    """Say in words which of the `current` digests, by file, differ from the `recorded` ones."""
    return [f"the code in {label} changed" for label in edited(recorded, current)]


def edited(recorded: Mapping[str, str], current: Mapping[str, str]) -> list[str]:
    """The labels of the `recorded` digests that differ from the `current` ones. A module may have become a package."""
    now = {_module(label): value for label, value in current.items() if label not in recorded}
    return [label for label, value in recorded.items() if current.get(label, now.get(_module(label), value)) != value]


def since(directory: RunDirectory, record: Record, files: Collection[CodeFile], optimizers: bool = True) -> list[str]:
    """Say in words how these `files` differ from the code of the run in `directory`, whose record is `record`.

    A file that only moved is no change. Without `optimizers`, the code that only they or the transform used is
    left out.
    """
    stored, current = provenance.sources(directory), digests(files)
    recorded = recorded_digests(record, stored)
    if not optimizers:
        skipped = _of_optimizers(record, stored, files)
        recorded, current = ({k: v for k, v in one.items() if k not in skipped} for one in (recorded, current))
    # The first release looked for fewer files, and kept the digests of those that an accepted change had removed.
    is_complete = bool(record.attempts) and "code" in record.attempts[-1]
    if not is_complete:  # it also kept one digest for two files of the same name
        namesakes = [file._replace(prefix="") for file in files if file.prefix]
        current |= {file.label: digest(file) for file in namesakes if recorded.get(file.label) == digest(file)}
    gone = _unmatched(recorded, current) if stored else []  # only code.zip says where to look for a late import
    new = sorted({file.label for file in files if file.certain}.intersection(_unmatched(current, recorded)))
    if not is_complete:
        home = next(iter(stored.values())).folder if stored and not record.accepted else None
        gone, new = [label for label in gone if home and label in stored and stored[label].folder == home], []
    return [
        *code_changes(recorded, current),
        *(f"the code in {label} is gone" for label in gone),
        *(f"the code in {label} is new" for label in new),
    ]


def recorded_digests(record: Record, stored: Mapping[str, CodeFile]) -> dict[str, str]:
    """The digests in `record`, completed from the files that its code.zip has `stored`.

    A file that was first imported during training reaches code.zip at once, and the record only when the launch ends.
    """
    if not record.attempts or (record.accepted and record.accepted[-1]["time"] > record.attempts[-1]["time"]):
        return record.code  # what was accepted since the last launch stands
    if record.attempts[-1]["python"].split(".")[:2] != list(platform.python_version_tuple()[:2]):
        # Another Python writes the same code out in another way, so the stored text is hashed again.
        return record.code | digests(file for file in stored.values() if "***" not in file.source)
    return digests(file for label, file in stored.items() if label not in record.code) | record.code


def _of_optimizers(record: Record, stored: Mapping[str, CodeFile], files: Collection[CodeFile]) -> set[str]:
    """The labels of the `stored` files that the optimizers or the transform use, and the task's `files` do not."""
    names = [values.get("name") or "" for section, values in record.config.items() if section.startswith("optim")]
    names.append(str(record.config.get("augment", {}).get("transform") or ""))
    places = {name.rpartition(":")[0] for name in names} - {""}
    roots = [f for f in stored.values() if f.module in places or f.path.name in {Path(p).name for p in places}]
    found = {file.label for file in graph.walk(roots, {file.module: file for file in stored.values()}.get)}
    own = {file.label: file for file in files if file.certain}
    now, then = own.get(MAIN.name), stored.get(MAIN.name)
    if now and then:  # one file stands for both, a line for each name
        used = {line for line in now.source.splitlines() if not line.startswith("#")}
        if used <= set(then.source.splitlines()):
            del own[MAIN.name]
    return found - own.keys()


def _unmatched(first: Mapping[str, str], second: Mapping[str, str]) -> list[str]:
    """The labels of `first` that `second` lacks, under that name, as a package, and as the same code elsewhere."""
    others = {label: value for label, value in second.items() if label not in first}
    modules = set(map(_module, others))
    return [
        label
        for label, value in first.items()
        if label not in second and _module(label) not in modules and value not in others.values()
    ]


def _module(label: str) -> str:
    return label.removesuffix("/__init__.py").removesuffix(".py")
