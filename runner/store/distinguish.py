"""Tell runs apart by the settings that differ between them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from runner.config.keys import outside_the_id
from runner.config.settings import flatten
from runner.config.values import Values, short, varying

_DIGESTS = ("fork/source", "finetune/source")
_MOST_ROUNDS = 12  # no table is wide enough for more


def telling_settings(configs: Sequence[Values], shown: Sequence[str] = ()) -> tuple[list[str], list[str]]:
    """The keys that differ among `configs`, as two lists: the few that tell the runs apart, and the rest.

    The first begins with the keys that a sweep varied. Each further key is the one that separates the most runs that
    still look alike. Keys in `shown` are in neither list, because the reader sees them already. Nor are those that
    only some tasks have, unless they differ within one.
    """
    flats = [flatten(config) for config in configs]
    keys = [key for key in varying(configs) if key not in shown]
    columns = {key: [repr(flat.get(key)) for flat in flats] for key in [*keys, *shown]}
    in_id = [key for key in keys if not outside_the_id(key)]
    chosen = list(shown)
    for rows in _sweeps(configs):
        chosen += _separating(columns, in_id, chosen, rows)
    chosen += _separating(columns, [key for key in in_id if key not in _DIGESTS], chosen, range(len(flats)))
    chosen += _separating(columns, in_id, chosen, range(len(flats)))
    # Two tasks differ in nearly everything, which says little.
    tasks = [flat["task/name"] for flat in flats]
    within = {key for key in keys if len(set(zip(tasks, columns[key], strict=True))) > len(set(tasks))}
    rest = [key for key in keys if key not in chosen and (key in within or all(key in flat for flat in flats))]
    return chosen[len(shown) :], sorted(rest, key=lambda key: (outside_the_id(key), key not in within))


def labels(configs: Sequence[Values], most: int = 3) -> list[str]:
    """For each of `configs`, its `most` telling settings as text, such as "lr=0.01 width=64".

    Those that its sweep varied come first. Any other is left out if most runs of the same task have the same value.
    So are the data's location and the run's origin, which a name says in its own way.
    """
    found, by_task = [""] * len(configs), defaultdict(list)
    for number, config in enumerate(configs):
        by_task[config["task"]["name"]].append(number)
    for numbers in by_task.values():
        some = [configs[number] for number in numbers]
        flats = [flatten(config) for config in some]
        keys = [key for part in telling_settings(some) for key in part if not outside_the_id(key)]
        keys = [key for key in keys if key not in (*_DIGESTS, "fork/step", "data/root")]
        swept = {row: varied for rows in _sweeps(some) for varied in [varying([some[r] for r in rows])] for row in rows}
        counts = {key: Counter(repr(flat.get(key)) for flat in flats) for key in keys}
        # "lr" will do, but "name" and "size" need their sections.
        endings = Counter(key.rpartition("/")[2] for key in {key for flat in flats for key in flat})
        words = {key: key if endings[end] > 1 else end for key in keys for end in [key.rpartition("/")[2]]}
        for row, flat in enumerate(flats):
            own = [key for key in keys if key in swept.get(row, ())]
            own += [key for key in keys if key not in own and 2 * counts[key][repr(flat.get(key))] <= len(flats)]
            own = [key for key in own if key in flat][:most]
            found[numbers[row]] = " ".join(f"{words[key]}={short(flat[key], 24)}" for key in own)
    return found


def _sweeps(configs: Sequence[Values]) -> list[list[int]]:
    """For each sweep, the positions of its runs in `configs`."""
    sweeps = defaultdict(list)
    for number, config in enumerate(configs):
        sweeps[config["run"].get("sweep")].append(number)
    return [rows for name, rows in sweeps.items() if name]


def _separating(
    columns: Mapping[str, list[str]], keys: Sequence[str], chosen: Sequence[str], rows: Iterable[int]
) -> list[str]:
    """Those of `keys` that separate the `rows` which are alike in the `chosen` keys, the most telling first."""
    looks: dict[int, Any] = {row: tuple(columns[key][row] for key in chosen) for row in rows}
    found: list[str] = []
    while keys and len(found) < _MOST_ROUNDS:
        sizes = Counter(looks.values())
        looks = {row: look for row, look in looks.items() if sizes[look] > 1}
        left = {
            key: _alike_pairs(zip(looks.values(), map(columns[key].__getitem__, looks), strict=True)) for key in keys
        }
        if left[best := min(keys, key=left.__getitem__)] == _alike_pairs(looks.values()):
            break
        found.append(best)
        looks = {row: (*look, columns[best][row]) for row, look in looks.items()}
    return found


def _alike_pairs(looks: Iterable[Any]) -> int:
    return sum(count * (count - 1) for count in Counter(looks).values())
