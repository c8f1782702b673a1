"""metrics.jsonl has two writers: the run, and `runner eval`."""

import fcntl
import threading

import pytest

from runner.store import metrics
from runner.store.metrics import MetricsLog, append_evaluation, read_metrics
from runner.system.atomic import WriteError

WRITERS = {
    "training": lambda path: MetricsLog(path, 0, 0).append_step(1, {"loss": 0.5}, {}),
    "eval": lambda path: append_evaluation(path, 1, {"test/map": 0.5}),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_writer_waits_for_the_others_lock_but_not_for_ever(tmp_path, monkeypatch, writer):
    path = tmp_path / "metrics.jsonl"
    with path.open("ab", buffering=0) as other:
        fcntl.flock(other, fcntl.LOCK_EX)
        other.write(b'{"step": 0, "time": 1.0, ')  # in the middle of its line
        with monkeypatch.context() as patch, pytest.raises(WriteError, match="held its lock"):
            patch.setattr(metrics, "LOCK_SECONDS", 0.02)
            WRITERS[writer](path)
        waiting = threading.Thread(target=WRITERS[writer], args=[path])
        waiting.start()
        other.write(b'"val/map": 0.1}\n')
    waiting.join()
    assert [(entry.step, *entry.metrics.values()) for entry in read_metrics(path)] == [(0, 0.1), (1, 0.5)]
