"""Read the splits of the task `siamese`, from class folders or from a file of pairs."""

import functools

import numpy as np

from runner import InputError
from runner.data.formats.class_folders import ClassFolders, find_classes, list_images
from runner.data.formats.holding_out import HoldOut
from runner.data.formats.pairs_file import PairTable, split_pairs
from runner.data.formats.validate import report
from runner.data.labels import ImageFiles, digest
from runner.data.pairs import PairData, Rows, class_boundaries, fixed_pairs
from runner.data.section import require_classes


class PairSplits:
    """The images and pairs of each split that the section `data` describes. Nothing is read until it is asked for."""

    def __init__(self, data: PairData) -> None:
        self.data = data
        self._splits: dict[str, tuple[ImageFiles, Rows] | None] = {}

    @property
    def is_listed(self) -> bool:
        """Whether `data/root` is a pairs file, rather than class folders."""
        return self.data.root.is_file()

    def photos(self, split: str) -> ImageFiles | None:
        """Return the images of `split`, each once, or None if there is no such split."""
        if not self.is_listed:
            return self._folders.photos(split)
        found = self.pairs(split)
        return None if found is None else found[0]

    def pairs(self, split: str) -> tuple[ImageFiles, Rows] | None:
        """Return the images of `split` and its fixed pairs, or None if there is no such split.

        A split that lacks either same or different pairs is refused.
        """
        if split not in self._splits:
            found = self._listed(split) if self.is_listed else self._paired(split)
            if found is not None and len(set(found[1][:, 2].tolist())) < 2:
                raise InputError(
                    f"The {split} split of {self.data.root} has {len(found[1])} pairs, and needs both same and "
                    "different ones. Add images or pairs to it, or change data/val_share or data/test_share."
                )
            self._splits[split] = found
        return self._splits[split]

    def check_training(self) -> None:
        """Refuse data from which no same and different training pairs can be made."""
        if not self.is_listed:
            find_classes(self.data)
        elif self.pairs("train") is None:
            raise InputError(f"{self.data.root} leaves no pairs to train on. Mark some as train in a split column.")
        photos = self.photos("train")
        if not self.is_listed and photos is not None and not 1 < len(class_boundaries(photos)) - 1 < len(photos):
            raise InputError(f"{self.data.root} needs training images of two classes, and two of one class. Add some.")

    def fingerprint(self, split: str) -> str | None:
        """Hash the pairs of `split`, or return None if there is no such split.

        Training pairs from class folders are random, so there the images and their classes are hashed instead.
        """
        if split == "train" and not self.is_listed:
            return self._folders.fingerprint(split)
        if (found := self.pairs(split)) is None:
            return None
        files = [found[0].identity(i) for i in range(len(found[0]))]
        return digest((files[first], files[second], same) for first, second, same in found[1].tolist())

    @functools.cached_property
    def _folders(self) -> ClassFolders:
        if self.data.classes:
            found = {name for classes in list_images(self.data).splits.values() for name in classes}
            require_classes(self.data.classes, found, f"which is not in {self.data.root}")
        return ClassFolders(self.data, None)

    @functools.cached_property
    def _file(self) -> PairTable:
        if self.data.classes:
            raise InputError(f"The pairs file {self.data.root} has no classes. Remove the key: -m data/classes=")
        pairing = split_pairs(self.data.root, self.data.test_share, self.data.val_share, HoldOut.of(self.data))
        report(self.data.root, tuple(pairing.notes))
        return pairing

    def _listed(self, split: str) -> tuple[ImageFiles, Rows] | None:
        if (pairs := self._file.splits.get(split)) is None:
            return None
        ids = {name: i for i, name in enumerate(sorted({name for pair in pairs for name in (pair.first, pair.second)}))}
        rows = np.array([(ids[pair.first], ids[pair.second], pair.same) for pair in pairs], np.int64)
        return ImageFiles.of(self.data.root.parent, list(ids), [self._file.sizes[name] for name in ids]), rows

    def _paired(self, split: str) -> tuple[ImageFiles, Rows] | None:
        photos = self._folders.photos(split)
        return None if photos is None else (photos, fixed_pairs(photos, self.data.partners))
