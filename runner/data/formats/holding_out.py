"""Keep related images in one split (`data/group`, `data/group_copies`), and divide a data set into folds."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

from runner import InputError, Section
from runner.data.formats.files import identical_files
from runner.data.formats.splits import name_hash, original_name, split_by_name
from runner.data.section import HOLDS_OUT
from runner.errors import abridge

Side = TypeVar("Side", str, bool)


@dataclass(frozen=True)
class HoldOut:
    """The values of `data/group`, `data/fold` and `data/group_copies`. It is false if none is set."""

    group: str | None = None
    fold: str | None = None
    group_copies: bool = False

    @classmethod
    def of(cls, data: Section) -> Self:
        """Take the keys from `data`, unless a subclass has a key of that name with a meaning of its own."""
        fields = type(data).model_fields.items()
        return cls(**{key: getattr(data, key) for key, field in fields if HOLDS_OUT in field.metadata})

    def __bool__(self) -> bool:
        return bool(self.group or self.fold or self.group_copies)

    def groups(self, names: Sequence[str]) -> list[str]:
        """The group of each of the image `names`. An image that `data/group` does not match is a group of its own."""
        keys = [self._key(name) for name in names]
        if self.group and names and not any(keys):
            raise InputError(
                f"data/group = {self.group} matches no image's name, such as {self._subject(names[0])}. "
                "Write a regular expression for the part that a group's names share."
            )
        return [key or original_name(name) for key, name in zip(keys, names, strict=True)]

    def notes(self, names: Sequence[str]) -> list[str]:
        """What the user should know of how the image `names` are divided."""
        notes = []
        if self.group and (unmatched := [name for name in names if not self._key(name)]):
            notes.append(f"data/group does not match {abridge(unmatched, 3)}; each of those is a group of its own")
        return notes

    def split(self, names: Sequence[str], test_share: float, val_share: float) -> list[str]:
        """Hold out whole groups of the image `names`: `test_share` of the groups, and `val_share` of the rest."""
        groups = self.groups(names)
        if (test_share or val_share) and len(set(groups)) < 2:
            raise InputError(f"data/group = {self.group} puts all images in one group, so none can be held out.")
        return split_by_name([group.replace("/", " ") for group in groups], test_share, val_share)

    def in_fold(self, names: Sequence[str], strata: Sequence[Any]) -> list[bool]:
        """Whether each of the image `names` is in the fold that is held out.

        The groups are dealt out, largest first, so that the folds get like shares of each value in `strata`, such as
        the images' classes. Those of one size come in the order of a hash of their names.
        """
        number, count = map(int, str(self.fold).split("/"))
        groups = self.groups(names)
        if not self.group:  # every class's folder may have a 1.jpg
            groups = [f"{stratum}/{group}" for stratum, group in zip(strata, groups, strict=True)]
        sizes, stratum_of = Counter(groups), dict(sorted(zip(groups, map(str, strata), strict=True)))
        if len(sizes) < count:
            what = "groups" if self.group else "images"
            raise InputError(
                f"data/fold = {self.fold} needs {count} {what}, and there are {len(sizes)}. Use fewer folds."
            )
        filled, totals, fold_of = defaultdict[str, list[int]](lambda: [0] * count), [0] * count, {}
        for group in sorted(sizes, key=lambda group: (-sizes[group], name_hash(group))):
            own = filled[stratum_of[group]]
            fold = fold_of[group] = min(range(count), key=lambda fold: (own[fold], totals[fold]))
            own[fold] += sizes[group]
            totals[fold] += sizes[group]
        return [fold_of[group] == number - 1 for group in groups]

    def with_copies_together(self, top: Path, names: Sequence[str], sides: Sequence[Side]) -> list[Side]:
        """Return `sides`, which says where each of the image `names` below `top` goes, with no copies on two sides.

        It changes only under `data/group_copies`. Files with the same bytes then go where the first of them by name
        does. Each takes its group along, and Roboflow's augmentations of it.
        """
        if not self.group_copies:
            return list(sides)
        related = defaultdict(set)
        for name in names:
            related[self._key(name) or (original_name(name) if ".rf." in name else name)].add(name)
        group_of = {name: group for group in related.values() for name in group}
        side_of = dict(zip(names, sides, strict=True))
        for copies in identical_files(top, names):
            joined = set().union(*(group_of[name] for name in copies))
            group_of |= dict.fromkeys(joined, joined)
            side_of |= dict.fromkeys(joined, side_of[min(joined)])
        return [side_of[name] for name in names]

    def without_effect(self) -> list[str]:
        """Notes for data that comes with a validation split, on the keys that then hold nothing together."""
        unused = [key for key in ("group", "group_copies") if getattr(self, key) and not self.fold]
        return [f"data/{key} has no effect without data/fold, as the data has its own val" for key in unused]

    def _subject(self, name: str) -> str:
        return name if "/" in (self.group or "") else name.rpartition("/")[2]

    def _key(self, name: str) -> str | None:
        match = re.search(self.group, self._subject(name)) if self.group else None
        return match and (" ".join(filter(None, match.groups())) or match[0])
