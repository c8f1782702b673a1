"""The built-in tasks, subclassed as a user would, to save each training batch as `seen-<step>.pt`."""

import torch
from torch.nn import functional as F

from runner.tasks import centernet, classify, keypoints, siamese, torchvision_detector, yolo2

LABELS = ("boxes", "labels", "label", "members", "same", "points", "labelled")


class Watched:
    def forward(self, batch):
        if not self.training:
            return super().forward(batch)
        images = batch["image"] if "image" in batch else batch["images"]
        seen = {"pixels": F.avg_pool2d(images.float(), 4).round().byte(), "shape": torch.tensor(images.shape)}
        for key in batch.keys() & LABELS:
            if isinstance(batch[key], list):
                seen[key], seen["counts"] = torch.cat(batch[key]), torch.tensor([len(part) for part in batch[key]])
            else:
                seen[key] = batch[key].clone()
        terms = super().forward(batch)
        if self.progress.step == 0:
            seen["first weights"] = torch.stack([weight.detach().flatten()[-1] for weight in self.parameters()])
            seen |= {f"loss {name}": term.detach() for name, term in terms.items()}
        torch.save(seen, f"seen-{self.progress.step}.pt")
        return terms

    def draw(self, batch):
        return {}  # pictures take longer than the training

    def draw_scores(self, records):
        return {}


class CenterNet(Watched, centernet.CenterNet):
    pass


class Yolo2(Watched, yolo2.Yolo2):
    pass


class TorchvisionDetector(Watched, torchvision_detector.TorchvisionDetector):
    pass


class Classify(Watched, classify.Classify):
    pass


class Siamese(Watched, siamese.Siamese):
    pass


class Keypoints(Watched, keypoints.Keypoints):
    pass
