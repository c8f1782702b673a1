"""While a run trains, make sure that each of its processes runs the code that the launch recorded."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from filelock import FileLock

from runner.engine.code import changes, refresh, snapshot, tracker
from runner.engine.code.digest import digest
from runner.engine.code.run_code import labelled
from runner.errors import InputError
from runner.store import provenance
from runner.store.directory import RunDirectory
from runner.store.provenance import CodeFile

LOCK_SECONDS = 60


@contextmanager
def pinned(directory: RunDirectory, files: Sequence[CodeFile]) -> Iterator[None]:
    """Inside the block, import these `files` as they were recorded, and add any other that they import to the code.zip
    of the run in `directory`. Loader workers that are forked inside the block do so too.
    """
    known = {file.path: file for file in files}
    folders = refresh.project_folders(files)

    def before_running(execution: tracker.Execution) -> None:
        file, caller = execution.file, execution.caller
        if file.path in known:
            _require_same(file, known[file.path])
        elif caller.path in known and (not caller.by_library or file.folder in folders):
            _add(directory, file)
            known[file.path] = file

    if not files:
        yield
        return
    for execution in list(tracker.executed.values()):  # the checks may have imported more after the code was hashed
        if execution.started > tracker.last_gathered > 0:
            before_running(execution)
    tracker.listeners.append(before_running)
    try:
        with snapshot.serving(files):
            yield
    finally:
        tracker.listeners.remove(before_running)


def record_late_imports(directory: RunDirectory) -> None:
    """Put the digests of the files that were first imported during training into the record in `directory`."""
    if stored := provenance.sources(directory):
        record = directory.read()
        if (code := changes.recorded_digests(record, stored)) != record.code:
            record.code = dict(sorted(code.items()))
            directory.write(record)


def _require_same(file: CodeFile, recorded: CodeFile) -> None:
    if digest(file) != digest(recorded):
        raise InputError(f"{file.path} was edited after this launch had recorded it. Repeat the command.")


def _add(directory: RunDirectory, file: CodeFile) -> None:
    with FileLock(directory.path / ".code.lock", timeout=LOCK_SECONDS):  # every rank and worker may get here
        stored = list(provenance.sources(directory).values())
        if same := [other for other in stored if other.key == file.key or other.path == file.path]:
            _require_same(file, same[0])
        else:
            provenance.write_sources(directory, labelled([*stored, file]))
