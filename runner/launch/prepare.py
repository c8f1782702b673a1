"""Set a run up for another machine to train: all of a launch that comes before the first step, and needs no GPU."""

import dataclasses
import sys

from runner.launch import preflight
from runner.launch.launcher import create_directory, read_record, write_config
from runner.launch.options import Options
from runner.launch.parent import note_parent
from runner.launch.request import Request
from runner.store import lock
from runner.store.record import Record


def check(request: Request, options: Options, modules: set[str] | None = None) -> Record:
    """Check `request` under `options` for another machine, and return its record as it should be written.

    Nothing is touched. `modules` names those loaded before the task's. With `slurm/check` off, the data is not read.
    """
    config, stored = request.config, read_record(request.directory, options)
    if config.slurm.check:
        return preflight.check(request, options, stored, None, modules or set(sys.modules), elsewhere=True).record
    old = None if options.delete else stored
    record = dataclasses.replace(old) if old else Record(config.id, config.values, config.public_identity)
    if record.status != "finished":
        preflight.take_settings(record, config)
        note_parent(request, record, stored, is_fresh=not record.checkpoint)
    return record


def prepare(request: Request, options: Options, record: Record) -> Record:
    """Write the checked `record` of `request` as paused, after deleting the old run if `options` say so.

    A job then only has to resume it, however often it is requeued.
    """
    directory = request.directory
    create_directory(directory)
    with lock.holding(directory.path):
        stored = read_record(directory, options)
        if stored and not options.delete and stored.updated != record.updated:  # as when trained since the check
            record = check(request, options)
        if (stored and stored.uuid != record.uuid) or directory.half_deleted or options.delete:
            record.retired = directory.delete()
        if record.status != "finished":
            record.status, record.error = "paused", None
            write_config(directory, record)
        if record != stored:
            directory.write(record)
            directory.remove_leftovers()
    return record
