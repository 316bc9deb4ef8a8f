"""`hydra/sweeper=optuna`: searches for the settings with the lowest out-of-fold MAE.

Hydra's own plugin needs Optuna 2, so Optuna is called directly. The study is not stored: its
sampler is seeded, so a repeated command proposes the same jobs, and finds them finished.
"""

import re
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple

from hybridml.config.section import Count, Section, Seed
from hybridml.errors import InputError
from hybridml.runs.overrides import expand_override, get_key, parse_override

if TYPE_CHECKING:
    from optuna import Trial

# These keys select the scored rows, so scores for different values are not comparable.
ROW_SELECTION_KEYS = re.compile(
    r"split.*|members|validation|data|data\.(path|sheet|target|group|time)"
)


class SearchRange(NamedTuple):
    low: float
    high: float
    log: bool


class OptunaSearch(Section):
    n_trials: Count
    n_jobs: Count  # trials that are proposed together, and can run at the same time
    n_startup_trials: Count  # sampled at random
    seed: Seed

    def propose_batches(
        self, overrides: list[str], get_score: Callable[[tuple[str, ...]], float | None]
    ) -> Iterator[list[tuple[str, ...]]]:
        """Yield batches of trial overrides. The caller runs each batch before it takes the next."""
        if not find_spec("optuna"):
            raise InputError("hydra/sweeper=optuna needs hybridml's 'optuna' extra")
        import optuna

        space = {text: _parse_search_space(text) for text in overrides}
        searched_keys = [get_key(text) for text, values in space.items() if values != [text]]
        for key in filter(ROW_SELECTION_KEYS.fullmatch, searched_keys):
            raise InputError(f"{key} cannot be searched: jobs would be scored on different rows")

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        sampler = optuna.samplers.TPESampler(n_startup_trials=self.n_startup_trials, seed=self.seed)
        study = optuna.create_study(direction="minimize", sampler=sampler)
        for trial_count in range(0, self.n_trials, self.n_jobs):
            trials = [study.ask() for _ in range(min(self.n_jobs, self.n_trials - trial_count))]
            batch = [
                tuple(_suggest_override(trial, *item) for item in space.items()) for trial in trials
            ]
            yield batch
            for trial, mae in zip(trials, map(get_score, batch), strict=True):
                study.tell(trial, float("inf") if mae is None else mae)


def _parse_search_space(override: str) -> SearchRange | list[str]:
    parsed = parse_override(override)
    if parsed is None or not parsed.is_interval_sweep():
        return expand_override(override, is_sweep=True)
    sweep: Any = parsed.value()
    interval = SearchRange(sweep.start, sweep.end, "log" in sweep.tags)
    if interval.low >= interval.high or (interval.log and interval.low <= 0):
        raise InputError(
            f"{override}: an interval needs low < high, and low above 0 on a log scale"
        )
    return interval


def _suggest_override(trial: "Trial", override: str, values: SearchRange | list[str]) -> str:
    key = override.partition("=")[0]
    if isinstance(values, list):
        return str(trial.suggest_categorical(key, values))
    low, high, log = values
    if isinstance(low, int) and isinstance(high, int):
        return f"{key}={trial.suggest_int(key, low, high, log=log)}"
    return f"{key}={trial.suggest_float(key, low, high, log=log):.4g}"
