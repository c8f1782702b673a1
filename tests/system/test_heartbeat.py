"""Long work logs a line now and then, and short work none."""

import logging
from types import SimpleNamespace

import pytest

from runner.system import heartbeat


@pytest.mark.parametrize(
    ("total", "lines"),
    [
        (9, ["Work: 3/9 parts  ETA 0:00:24", "Work: 6/9 parts  ETA 0:00:12"]),
        (None, ["Work: 3 parts", "Work: 6 parts", "Work: 9 parts"]),
    ],
)
def test_a_line_comes_every_ten_seconds(monkeypatch, caplog, total, lines):
    monkeypatch.setattr(heartbeat, "time", SimpleNamespace(monotonic=iter(range(0, 100, 4)).__next__))
    with caplog.at_level(logging.INFO, "runner"):
        assert list(heartbeat.counted(range(9), "Work", "parts", total)) == list(range(9))
    assert caplog.messages == lines
