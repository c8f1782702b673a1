"""A siamese network with the contrastive loss (Hadsell, Chopra and LeCun, 2006), on embeddings of unit length."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from PIL import Image, ImageOps
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from runner import Graph, InputError, draws_later
from runner.data.classification import ClassificationSet, as_input, required_resolution
from runner.data.decoding import Decoder, ImageCache
from runner.data.labels import UNLABELLED, ImageFiles
from runner.data.pair_splits import PairSplits
from runner.data.pairs import Batch, ListedPairs, PairData, RandomPairs, Sample, SingleImages, collate
from runner.data.views import ViewAugment, open_image
from runner.vision.backbone_task import BackboneTask, describe_backbone
from runner.vision.draw.grid import RIGHT_COLOUR, WRONG_COLOUR, image_grid, thumbnail, with_caption, with_text
from runner.vision.encoders import EncoderModel, backbone_and_head, encoder
from runner.vision.graphs import embedding_graph
from runner.vision.metrics.pairs import auc, split_distances, verification_scores
from runner.vision.uses import Uses, common_uses, unused_width

PICTURED, COLUMNS = 9, 3  # pairs shown in an image grid, and in each row of it


class SiameseModel(EncoderModel):
    """The network, its loss, and when two images count as the same."""

    dimensions: Annotated[int, Field(ge=2, le=8192)] = 128
    """The numbers in an embedding. It has unit length, so distances lie between 0 and 2."""
    margin: Annotated[float, Field(gt=0, le=2)] = 1.0
    """The loss pushes the images of a different pair at least this far apart."""
    threshold: Annotated[float, Field(ge=0, le=2)] | None = None
    """Two images nearer than this are called the same. By default half of the margin, where both errors cost alike."""
    mirror: bool = False
    """Outside the loss, embed the mean of the features of an image and of its mirror image, which takes 2 passes."""


class Siamese(BackboneTask):
    """Learns embeddings in which images of the same thing lie close together.

    `data`, `model` and `augment` are the config's sections of those names. `info` is what `describe` returned.
    """

    metric = "auc"
    lower_is_better = ("positive_distance",)
    loss_weights: ClassVar[Mapping[str, float]] = {"contrastive": 1.0}
    channels_last = True

    def __init__(
        self, data: PairData, model: SiameseModel, augment: ViewAugment, info: dict[str, Any] | None = None
    ) -> None:
        super().__init__()
        self.data, self.settings, self.augment = data, model, augment
        self.threshold = model.margin / 2 if model.threshold is None else model.threshold
        self.splits = PairSplits(data)
        self.image_cache = ImageCache()
        self.backbone = encoder(model, data.size, info)
        self.head = nn.Linear(self.backbone.length, model.dimensions)

    @classmethod
    def describe(cls, model: SiameseModel | None = None) -> dict[str, Any]:
        """Describe the backbone of `model`, if it is in transformers' format."""
        return describe_backbone(model)

    def load_pretrained(self) -> None:
        """Load the backbone's published weights, if `model/pretrained` asks for them."""
        if self.settings.pretrained:
            self.backbone.load_pretrained()

    def parameter_groups(self) -> dict[str, Iterable[nn.Parameter]]:
        """Return the groups `backbone` and `head`, for `[optim.backbone]` and `[optim.head]`."""
        return backbone_and_head(self)

    def configure_uses(self) -> Uses:
        """Say where each key has an effect. `runner predict` needs a threshold only to compare with a reference."""
        own: Uses = {
            "data/partners": () if self.splits.is_listed else ("eval",),
            "data/reference": ("predict",),
            "model/threshold": ("eval",) if self.data.reference is None else ("eval", "predict"),
        }
        # The margin also gives the threshold's default.
        own["model/margin"] = ("loss", *(own["model/threshold"] if self.settings.threshold is None else ()))
        return common_uses(ViewAugment, "test_share", "val_share", "classes") | unused_width(self.settings) | own

    def dataset(self, split: str) -> ListedPairs | RandomPairs | None:
        """Return the pairs of `split`. Training on class folders draws a new partner each time an image is used."""
        if split != "train":
            return self.evaluation_dataset(split)
        self.splits.check_training()
        if (photos := self.splits.photos(split)) is None:
            return None
        images = self._image_set(photos, split, self.augment, self.cache_bytes)
        found = self.splits.pairs(split) if self.splits.is_listed else None
        return RandomPairs(images) if found is None else ListedPairs(images, found[1])

    def evaluation_dataset(self, split: str) -> ListedPairs | None:
        """Return the fixed pairs of `split` without augmentation, or None if the data has no such split."""
        if (found := self.splits.pairs(split)) is None:
            return None
        photos, rows = found
        # An image is in many pairs and looks the same in each, so it is cached as the network's input.
        sizes = np.tile(self.data.size, (len(photos), 1))
        inputs = self.image_cache.reserve(f"{split} inputs", sizes, self.cache_bytes)
        return ListedPairs(self._image_set(photos, split), rows, inputs)

    def embedding_dataset(self, split: str) -> SingleImages | None:
        """Return each image of `split` once, unpaired, for `runner extract`."""
        photos = self.splits.photos(split)
        return None if photos is None else SingleImages(self._image_set(photos, split))

    def sample_names(self, split: str) -> Sequence[str]:
        """List the paths of the images of `split`, in the order of `embedding_dataset`."""
        photos = self.splits.photos(split)
        return [] if photos is None else [str(name) for name in photos.names]

    def fingerprint(self, split: str) -> str | None:
        """Hash the files of `split` with their pairs or classes, or return None if there is no such split."""
        return self.splits.fingerprint(split)

    def collate(self, samples: list[Sample], step: int | None) -> Batch:
        """Batch `samples`. Outside training, where `step` is None, an image in several pairs is embedded once."""
        return collate(samples, deduplicate=step is None)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Compute the term `contrastive`, a mean over the pairs of `batch`, and log its accuracy."""
        distances, same = _distances(self.embeddings(batch["images"]), batch["members"]), batch["same"] == 1
        self.log("accuracy", ((distances < self.threshold) == same).float().mean())
        return {"contrastive": torch.where(same, distances, F.relu(self.settings.margin - distances)).square().mean()}

    def embeddings(self, images: Tensor, mirror: bool = False) -> Tensor:
        """Return unit-length embeddings, (images, dimensions), of `images`, uint8 (images, 3, height, width).

        With `mirror`, the features of each image and of its mirror image are averaged first.
        """
        features = self.backbone.features(images)
        if mirror:
            features = (features + self.backbone.features(images.flip(3))) / 2
        return F.normalize(self.head(features).float())

    def embed(self, batch: Batch) -> Tensor:
        """Return the embedding of the first image of each sample in `batch`, (batch, dimensions)."""
        return self.embeddings(batch["images"], self.settings.mirror)[batch["members"][:, 0]]

    @torch.no_grad()
    def predict(self, batch: Batch) -> list[dict[str, Any]]:
        """Return a record for each sample of `batch`. A pair's has its `distance` and whether that means `same`.

        A labelled pair also has its `truth`. An unlabelled sample has its first image's `embedding` instead.
        """
        embeddings = self.embeddings(batch["images"], self.settings.mirror)
        members, names = batch["members"], batch["names"]
        records: list[dict[str, Any]] = [{"image": names[i]} for i in members[:, 0].tolist()]
        if members.shape[1] == 2:
            measured = zip(records, members[:, 1].tolist(), _distances(embeddings, members).tolist(), strict=True)
            for record, other, distance in measured:
                record |= {"other": names[other], "distance": distance, "same": distance < self.threshold}
        for record, first, same in zip(records, members[:, 0].tolist(), batch["same"].tolist(), strict=True):
            record |= {"embedding": embeddings[first].tolist()} if same == UNLABELLED else {"truth": bool(same)}
        return records

    def score(self, records: list[dict[str, Any]]) -> dict[str, float]:
        """Compute the accuracy, the ROC AUC and the mean distances from a split's `records`."""
        return verification_scores(records)

    def draw(self, batch: Batch) -> dict[str, Image.Image]:
        """Draw pairs from across `batch`, each captioned with its distance and its ground truth."""
        records = self.predict(batch)
        chosen = range(0, len(records), max(len(records) // PICTURED, 1))[:PICTURED]  # neighbours share an image
        pairs = [batch["images"][batch["members"][i]] for i in chosen]
        return {"pairs": _draw_pairs(pairs, [records[i] for i in chosen])}

    @draws_later
    def draw_scores(self, records: list[dict[str, Any]]) -> dict[str, functools.partial[Image.Image]]:
        """Draw histograms of the distances in `records`, and the wrong pairs that are furthest from the threshold."""
        from runner.vision.draw import charts  # matplotlib is slow to import

        same, different = split_distances(records)
        title = f"ROC AUC {auc(same, different):.3f}"
        drawn = {"distances": functools.partial(charts.distance_histograms, same, different, self.threshold, title)}
        wrong = (record for record in records if record["same"] != record["truth"])
        if worst := sorted(wrong, key=lambda record: -abs(record["distance"] - self.threshold))[:PICTURED]:
            top = self.data.root.parent if self.splits.is_listed else self.data.root
            pairs = [[as_input(open_image(top / r[key]), self.data) for key in ("image", "other")] for r in worst]
            drawn["worst"] = functools.partial(_draw_pairs, pairs, worst)
        return drawn

    def read_image(self, image: Image.Image, name: str) -> Sample:
        """Make an unlabelled sample of `image`, called `name`. It is paired with `data/reference` if that is set."""
        if self.data.reference is None:
            return Sample([as_input(image, self.data)], [name])
        return Sample([as_input(image, self.data), self._reference[1]], [name, str(self.data.reference)])

    def annotate(self, image: Image.Image, record: dict[str, Any], scores: Mapping[str, float]) -> Image.Image:
        """Return a copy of `image` that shows the prediction in `record`. `scores` is unused.

        With `data/reference`, it shows the distance, and the reference in a corner. Without, it shows the embedding as
        a strip of greys.
        """
        if "distance" in record:
            copy = with_text(image, [_caption(record)])
            inset = ImageOps.contain(self._reference[0], (max(min(image.size) // 3, 16),) * 2)
        else:
            copy, embedding = image.copy(), torch.tensor(record["embedding"])
            greys = (127.5 + 127.5 * embedding / embedding.abs().max()).to(torch.uint8)[None].numpy()
            inset = Image.fromarray(greys).resize((image.width, max(image.height // 12, 1)), Image.Resampling.NEAREST)
        copy.paste(inset, (image.width - inset.width, image.height - inset.height))
        return copy

    def graph(self) -> Graph:
        """Describe the ONNX export: uint8 images of `data/size` in, and their embeddings out."""
        return embedding_graph(self)

    @functools.cached_property
    def _reference(self) -> tuple[Image.Image, Tensor]:
        """The image of `data/reference`, as it was read and as the network's input."""
        assert self.data.reference is not None
        try:
            image = open_image(self.data.reference)
        except InputError as error:
            raise InputError(f"data/reference: {error}") from None
        return image, as_input(image, self.data)

    def _image_set(
        self, photos: ImageFiles, split: str, augment: ViewAugment | None = None, budget: int = 0
    ) -> ClassificationSet:
        decoder = Decoder.of(required_resolution(photos, self.data, self.augment), split, self.image_cache, budget)
        return ClassificationSet(photos, self.data, augment, decoder)


def _distances(embeddings: Tensor, members: Tensor) -> Tensor:
    distances: Tensor = torch.linalg.vector_norm(embeddings[members[:, 0]] - embeddings[members[:, 1]], dim=1)
    return distances


def _caption(record: dict[str, Any]) -> str:
    return f"{'same' if record['same'] else 'different'}, distance {record['distance']:.2f}"


def _draw_pairs(pairs: Sequence[Iterable[Tensor]], records: Sequence[dict[str, Any]]) -> Image.Image:
    panels = []
    for images, record in zip(pairs, records, strict=True):
        both = ImageOps.expand(image_grid([thumbnail(image) for image in images], 2), (0, 0, 20, 0), "white")
        text_colour = RIGHT_COLOUR if record["same"] == record["truth"] else WRONG_COLOUR
        panel = with_caption(both, _caption(record), text_colour)
        panels.append(with_caption(panel, f"true: {'same' if record['truth'] else 'different'}"))
    return image_grid(panels, min(COLUMNS, len(panels)))
