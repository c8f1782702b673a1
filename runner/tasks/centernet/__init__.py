"""The built-in task `centernet`."""

from runner.tasks.centernet.task import MIRRORED_AXES, PRIOR_SCORE, PRIOR_SIDE, CenterNet, CenterNetModel, Head
from runner.vision.necks import Neck

__all__ = ["MIRRORED_AXES", "PRIOR_SCORE", "PRIOR_SIDE", "CenterNet", "CenterNetModel", "Head", "Neck"]
