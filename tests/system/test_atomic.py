"""Atomic writes on file systems that cannot do all that a local disk can."""

import errno
import os
import stat

import pytest
from checks import assert_same_run


def failing_fsync(monkeypatch, number, only_folders):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode) or not only_folders:
            raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "fsync", fsync)


@pytest.mark.slow
@pytest.mark.parametrize("only_folders", [True, False])
def test_a_file_system_that_cannot_sync_trains_all_the_same(project, monkeypatch, only_folders):
    expected = project.train(flags=["--root", "local"])
    failing_fsync(monkeypatch, errno.EINVAL, only_folders)
    assert_same_run(project.train(), expected)


def test_a_sync_that_fails_is_a_failed_write(project, monkeypatch):
    failing_fsync(monkeypatch, errno.EIO, only_folders=True)
    message = project("train", code=1).stderr
    assert "Input/output error" in message and "Traceback" not in message
