"""The built-in task `torchvision`: torchvision's detectors."""

from runner.tasks.torchvision_detector.task import TorchvisionDetector, TorchvisionModel

__all__ = ["TorchvisionDetector", "TorchvisionModel"]
