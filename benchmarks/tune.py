"""Search for better values of the hyperparameters in calibrant/_tuning.py, starting from the current ones.

    python benchmarks/tune.py CORPUS [STUDY...]

Each value in turn is divided and multiplied by STEP. A move is accepted, and then repeated, only if it lowers the loss
by MIN_GAIN and by two standard errors on both halves of its study, and no family of trials violates its guarantee
more often than allowed. Each line of output has a value and the gains of its two rejected moves, in percent. Copy the
values that moved into _tuning.py.
"""

import inspect
import re
import sys
import warnings
from pathlib import Path

import numpy as np
from studies import STUDIES

from calibrant import _tuning
from calibrant._inference import binary_test
from calibrant._models.binary import prior
from calibrant._utils.threads import set_serial_blas, set_thread_limit

STEP = 1.5
MIN_GAIN = 0.01  # as a fraction of the loss
MAX_VIOLATION_RATE = 0.05  # in each family of trials, unless the rate was higher before the move


def list_groups():
    return [group for _, group in inspect.getmembers(_tuning, inspect.isclass)]


def iter_hyperparameters(study):
    for group in list_groups():
        if re.search(r"Study: (.*)\.", group.__doc__)[1] == study:
            yield from ((group, name) for name in vars(group) if name.isupper())


def clear_caches():
    prior.build_hyperparameter_grid.cache_clear()
    binary_test._build_alternatives.cache_clear()


def set_hyperparameter(group, name, value):
    setattr(group, name, value)
    clear_caches()


def scale_value(name, value, factor):
    if name.endswith("SAFETY_FACTOR"):  # a factor under 1 would make a p-value invalid, whatever the trials show
        return max(1.0, round(value * factor, 2))
    if name.endswith("FRACTION"):
        return min(1.0, float(f"{value * factor:.3g}"))
    return round(value * factor) if isinstance(value, int) else float(f"{value * factor:.3g}")


class TrialSet:
    """Trials, and their losses and violations under the current hyperparameters."""

    def __init__(self, trials):
        self.trials = list(trials)
        self.families = np.unique([trial.family for trial in self.trials], return_inverse=True)[1]
        self.incumbent = self.run_trials()

    def run_trials(self):
        return np.array([trial.run() for trial in self.trials], float).T

    def compare_results(self, results):
        """Return the relative reduction in loss under `results`, and whether it justifies a move."""
        (losses, violations), (old_losses, old_violations) = results, self.incumbent
        gains = (old_losses - losses) / abs(old_losses.mean())
        is_significant = gains.mean() >= max(MIN_GAIN, 2 * gains.std() / np.sqrt(len(gains)))
        allowed = np.maximum(
            np.bincount(self.families, old_violations), MAX_VIOLATION_RATE * np.bincount(self.families)
        )
        return gains.mean(), is_significant and np.all(np.bincount(self.families, violations) <= allowed)


def try_move(halves, group, name, factor):
    """Scale one hyperparameter by `factor`. Return the gain on the first half, and whether the move was accepted."""
    before, results, gains = getattr(group, name), [], []
    set_hyperparameter(group, name, scale_value(name, before, factor))
    for half in halves:
        results.append(half.run_trials())
        gain, is_sufficient = half.compare_results(results[-1])
        gains.append(gain)
        if not is_sufficient:
            set_hyperparameter(group, name, before)
            return gains[0], False
    for half, incumbent in zip(halves, results, strict=True):
        half.incumbent = incumbent
    return gains[0], True


def tune_hyperparameter(halves, group, name):
    """Move one hyperparameter until neither direction improves. Return its value and the two rejected gains."""
    while True:
        gains = {}
        for direction, factor in (("lower", 1 / STEP), ("higher", STEP)):
            gain, is_accepted = try_move(halves, group, name, factor)
            if is_accepted:
                break
            gains[f"percent_gained_if_{direction}"] = round(100 * gain, 1) + 0.0
        else:
            return {"number": f"{group.__name__}.{name}", "chosen": float(getattr(group, name))} | gains


def main(corpus, studies):
    warnings.simplefilter("ignore")
    for study in studies:
        halves = [TrialSet(STUDIES[study](corpus, half)) for half in (0, 1)]
        for group, name in iter_hyperparameters(study):
            start, result = getattr(group, name), tune_hyperparameter(halves, group, name)
            print(study, *result.values(), "" if getattr(group, name) == start else f"moved from {start}", flush=True)


if __name__ == "__main__":
    with set_thread_limit(1), set_serial_blas():  # so that studies can run side by side
        main(Path(sys.argv[1]), sys.argv[2:] or STUDIES)
