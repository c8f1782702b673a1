"""The built-in task `yolo2`."""

from runner.tasks.yolo2.task import Head, Multiscale, Yolo2, Yolo2Model

__all__ = ["Head", "Multiscale", "Yolo2", "Yolo2Model"]
