"""The built-in task `torchvision`: torchvision's detectors."""

from runner.tasks.torchvision_detector.task import CLASS_LAYERS, FAMILIES, NAMES, TorchvisionDetector, TorchvisionModel

__all__ = ["CLASS_LAYERS", "FAMILIES", "NAMES", "TorchvisionDetector", "TorchvisionModel"]
