"""What a search asks of Optuna. Each call builds a study anew from the results, so Optuna stores nothing."""

import itertools
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from runner.sweep.search.spaces import Space, Spaces
from runner.system import extras

try:
    import optuna
except ImportError:
    raise extras.missing("search", "--search") from None

RANDOM_TRIALS = 5  # before the sampler goes by the results
RANDOM_TRIES = 100  # for a point that is new

Values = dict[str, str]
Result = tuple[Values, float | None]
"""A trial's values and its loss, of which less is better. That is infinite for a bad result, and None for none yet."""


def suggestions(spaces: Spaces, history: Sequence[Result], seed: int = 0) -> Iterator[Values]:
    """Yield points of `spaces` for the trial after `history`, by this `seed`. TPE's come first, then random ones."""
    seed, distributions = seed + len(history), _distributions(spaces)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        tpe = optuna.samplers.TPESampler(
            n_startup_trials=RANDOM_TRIALS, seed=seed, multivariate=True, constant_liar=True
        )
    studies = _study(spaces, history, tpe), _study(spaces, (), optuna.samplers.RandomSampler(seed))
    for study in (*[studies[0]] * 3, *[studies[1]] * RANDOM_TRIES):
        yield {key: spaces[key].written(value) for key, value in study.ask(distributions).params.items()}
    if math.prod(space.size for space in spaces.values()) < 10**5:  # the last few of a small space
        for point in itertools.product(*map(_all_values, spaces.values())):
            yield dict(zip(spaces, point, strict=True))


def importances(spaces: Spaces, history: Sequence[Result]) -> dict[str, float]:
    """The share of each of the `spaces` in the order of the `history`, by fANOVA. Too few results give none."""
    losses = sorted(loss for _, loss in history if loss is not None)
    if len(losses) < RANDOM_TRIALS or losses[0] == losses[-1]:
        return {}
    # By rank, or the one trial that diverged would explain all.
    ranked = [(values, float(losses.index(loss))) for values, loss in history if loss is not None]
    evaluator = optuna.importance.FanovaImportanceEvaluator(seed=0)
    return optuna.importance.get_param_importances(_study(spaces, ranked, None), evaluator=evaluator)


def _study(spaces: Spaces, history: Sequence[Result], sampler: optuna.samplers.BaseSampler | None) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study, states = optuna.create_study(sampler=sampler), optuna.trial.TrialState
    for values, loss in history:
        trial = optuna.trial.create_trial(
            state=states.RUNNING if loss is None else states.COMPLETE,
            value=loss,
            params={key: spaces[key].parsed(text) for key, text in values.items()},
            distributions=_distributions(spaces),
        )
        study.add_trial(trial)
    return study


def _distributions(spaces: Spaces) -> dict[str, Any]:
    def of(space: Space) -> Any:
        if space.kind == "choice":
            return optuna.distributions.CategoricalDistribution(space.values)
        if space.kind == "int":
            return optuna.distributions.IntDistribution(int(space.values[0]), int(space.values[1]))
        return optuna.distributions.FloatDistribution(*space.ends, log=space.kind == "log")

    return {key: of(space) for key, space in spaces.items()}


def _all_values(space: Space) -> Sequence[str]:
    return space.values if space.kind == "choice" else list(map(str, range(int(space.ends[0]), int(space.ends[1]) + 1)))
