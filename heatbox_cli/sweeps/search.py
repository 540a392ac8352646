"""Samples and prunes trials, with Optuna."""

import math
from dataclasses import asdict, dataclass, field
from itertools import islice, product
from typing import Any, Literal

import optuna
from optuna.samplers import RandomSampler, TPESampler
from optuna.trial import TrialState

from heatbox_cli.sweeps.config import SweepConfig

_DEFAULT_TRIAL_COUNT = 20
_STATES = {"finished": TrialState.COMPLETE, "pruned": TrialState.PRUNED, "failed": TrialState.FAIL}


@dataclass
class Trial:
    """One entry of sweep.json, which is all the state that resuming a sweep needs."""

    number: int
    params: dict[str, Any]
    state: Literal["running", "finished", "pruned", "failed"] = "running"
    value: float | None = None
    curve: list[float] = field(default_factory=list)  # the metric at each validation
    error: str = ""

    @classmethod
    def from_dict(cls, entry: dict[str, Any]) -> Trial:
        return cls(params=entry["draws"], **{k: v for k, v in entry.items() if k != "draws"})

    def to_dict(self) -> dict[str, Any]:
        return {"draws" if key == "params" else key: value for key, value in asdict(self).items()}


class Search:
    def __init__(self, config: SweepConfig, previous_trials: list[Trial]) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.config = config
        self._distributions = {name: p.distribution for name, p in config.parameters.items()}
        self._study = optuna.create_study(
            direction="maximize" if config.maximize else "minimize", pruner=config.pruner
        )
        self._active_trials: dict[int, optuna.Trial] = {}
        for trial in previous_trials:  # replayed, to restore the sampler's and pruner's state
            self._ask(trial.number, trial.params)
            for step, value in enumerate(trial.curve, 1):
                self.should_stop(trial, step, value)
            if trial.state != "running":
                self.finish_trial(trial)

    def get_trial_count(self, count: int | None) -> int:
        """Return the total number of trials. `count` is the value of `--count`."""
        if self.config.method != "grid":
            return count or self.config.run_cap or _DEFAULT_TRIAL_COUNT
        size = math.prod(len(p.grid or ()) for p in self.config.parameters.values())
        return min(size, count or self.config.run_cap or size)

    def sample_trial(self, number: int) -> Trial:
        params = None
        if self.config.method == "grid":
            points = product(*(p.grid or () for p in self.config.parameters.values()))
            params = dict(zip(self._distributions, next(islice(points, number, None)), strict=True))
        return Trial(number, self._ask(number, params))

    def should_stop(self, trial: Trial, step: int, value: float) -> bool:
        self._active_trials[trial.number].report(value, step)
        return self._active_trials[trial.number].should_prune()

    def finish_trial(self, trial: Trial) -> None:
        value = trial.value if trial.state == "finished" else None
        self._study.tell(self._active_trials.pop(trial.number), value, _STATES[trial.state])

    def _ask(self, number: int, params: dict[str, Any] | None) -> dict[str, Any]:
        # With the trial's number as the seed, a resumed sweep samples as an uninterrupted one does.
        self._study.sampler = RandomSampler(number)
        if self.config.method == "bayes":
            self._study.sampler = TPESampler(seed=number, n_startup_trials=5, constant_liar=True)
        if params is not None:
            self._study.enqueue_trial(params)
        self._active_trials[number] = self._study.ask(self._distributions)
        return self._active_trials[number].params
