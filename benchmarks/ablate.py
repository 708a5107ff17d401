"""Disable each correction or model component in turn, and measure what it contributes.

    python benchmarks/ablate.py CORPUS [STUDY...]

As in tune.py, the measures are the loss of a study's trials and their rate of violated guarantees. The output also
shows the family of trials that is most affected.
"""

import sys
import warnings
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
from studies import STUDIES, iter_exact_trials
from tune import TrialSet, clear_caches

from calibrant import _tuning
from calibrant._inference import intervals
from calibrant._inference.adapters import SubsampledPosterior
from calibrant._models.binary import prior
from calibrant._models.multiclass import refinements, solver
from calibrant._models.multiclass.posterior import MulticlassFitter
from calibrant._models.multiclass.variogram import NuggetPosterior
from calibrant._utils.threads import set_serial_blas, set_thread_limit


def patch_result(module, function_name, value):
    """Return a patch that makes a function return `value`."""
    return patch.object(module, function_name, lambda *arguments: value)


ABLATIONS = {
    "binary": {
        "robust prior": patch.object(_tuning.BinaryInterval, "ROBUST_LOG_ODDS", 0),
        "discretization bias": patch.object(_tuning.BinaryInterval, "DISCRETIZATION_FACTOR", 0),
        "Jensen gap margins": patch.object(_tuning.BinaryInterval, "JENSEN_GAP_FACTOR", 0),
        "local basis functions": patch.object(prior, "SIGNIFICANT_SQUARED_Z", np.inf),
        "floor from the event rate": patch_result(intervals, "compute_mean_calibration_gap", 0),
    },
    "graded": {"discrete lower bound": patch.multiple(intervals, _FOLDED_NORMAL_BIAS=0, _DISCRETE_MARGIN_FACTOR=1)},
    "binary test": {"safety factor": patch.object(_tuning.BinaryTest, "SAFETY_FACTOR", 1)},
    "clusters": {"inflation for few clusters": patch.object(_tuning.Clusters, "FEW_CLUSTERS_PENALTY", 0)},
    "multiclass interval": {
        "Dirichlet draws": patch.object(solver, "_compute_gamma_shapes", lambda _, variances: 1 / (variances + 1e-7)),
        "nugget": patch_result(NuggetPosterior, "compute_quantile", 0),
        "variogram": patch_result(MulticlassFitter, "compute_variogram", None),
        "nearest neighbors": patch.object(_tuning.MulticlassFeatures, "MIN_KNN_KERNEL_SCALE", np.inf),
        "repeated predictions": patch.object(refinements, "_MIN_DUPLICATE_FRACTION", np.inf),
        "top-label floor": patch_result(intervals, "estimate_top_label_floor", (0, 0)),
        "probability of miscalibration": patch.object(SubsampledPosterior, "prob_miscalibrated", 1),
        "upper margin": patch_result(intervals, "_estimate_unresolved_margin", 0),
        "residual term": patch.object(_tuning.MulticlassInterval, "RESIDUAL_WEIGHT", 0),
    },
    "wide": {"confused pairs": patch_result(refinements, "estimate_excess_confusion", None)},
}
EXTRA_STUDIES = {
    "graded": partial(iter_exact_trials, ["graded"], 10, lambda data: True),
    "wide": partial(iter_exact_trials, ["wide"], 1, lambda data: data.probs.shape[1] > 60),
}


def iter_trials(study, corpus):
    for half in (0, 1):
        yield from EXTRA_STUDIES[study](half) if study in EXTRA_STUDIES else STUDIES[study](corpus, half)


def format_change(baseline, results, selection):
    """Return the change in loss, and the violation rates before and after, of the selected trials."""
    (losses, violations), (new_losses, new_violations) = baseline[:, selection], results[:, selection]
    loss_change = 100 * (new_losses - losses).sum() / max(losses.sum(), 1)
    return f"{loss_change:+.1f} | {100 * violations.mean():.1f} to {100 * new_violations.mean():.1f}"


def main(corpus, studies):
    warnings.simplefilter("ignore")
    print("study | disabled | loss, % | violations, % | family | its loss, % | its violations, %")
    for study in studies:
        trials = TrialSet(iter_trials(study, corpus))
        family_names, baseline = np.unique([trial.family for trial in trials.trials]), trials.incumbent
        for name, ablation in ABLATIONS[study].items():
            with ablation:
                clear_caches()
                results = trials.run_trials()
            clear_caches()
            worst = np.bincount(trials.families, (results - baseline).sum(axis=0)).argmax()
            overall, in_family = (
                format_change(baseline, results, mask) for mask in (slice(None), trials.families == worst)
            )
            print(study, name, overall, family_names[worst], in_family, sep=" | ", flush=True)


if __name__ == "__main__":
    with set_thread_limit(1), set_serial_blas():  # so that several studies can run in parallel processes
        main(Path(sys.argv[1]), sys.argv[2:] or ABLATIONS)
