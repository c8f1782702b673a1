"""The built-in task `yolo2`."""

from runner.tasks.yolo2.task import GOLDEN, PRIOR_SCORE, SMALLEST, Head, Multiscale, Yolo2, Yolo2Model

__all__ = ["GOLDEN", "PRIOR_SCORE", "SMALLEST", "Head", "Multiscale", "Yolo2", "Yolo2Model"]
