"""The built-in task `centernet`."""

from runner.tasks.centernet.task import CenterNet, CenterNetModel, Head

__all__ = ["CenterNet", "CenterNetModel", "Head"]
