"""The same model as a user's task."""

import mlp
import torch

import runner


class Mlp(runner.Task):
    def __init__(
        self, ballast_bytes: int = 0, work: int = 0, val: int = 0, tensors: bool = False, marked: bool = False
    ):
        """The ballast makes checkpoints large, and the work makes steps slow."""
        super().__init__()
        self.tensors, self.marked = tensors, marked
        self.model, self.val, self.square = mlp.network(), val, torch.ones(work, work)
        if ballast_bytes:
            self.ballast = torch.nn.ParameterList(torch.rand(ballast_bytes // 400) for _ in range(100)).requires_grad_(
                False
            )

    def dataset(self, split):
        if self.tensors and split == "train":  # the runner batches torch's own class in one go
            return torch.utils.data.TensorDataset(*mlp.samples().tensors)
        if self.marked and split == "train":
            return runner.deterministic(mlp.samples())
        return mlp.samples() if split == "train" else mlp.samples(self.val) if self.val else None

    def forward(self, batch):
        return {"loss": mlp.loss_of(self.model, batch)}


class Busy(Mlp):
    def forward(self, batch):
        self.square @ self.square
        return super().forward(batch)
