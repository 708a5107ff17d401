"""The rows of the guarantee matrix. Each check draws one sample from a design, and returns named outcomes.

An outcome is whether a 5% guarantee failed, or the fraction of a curve's points at which it did. Names that start with
"power" or "width" measure what the guarantee costs. An undefined interval or an undecided result is no failure.
"""

import numpy as np
from scipy.special import expit, logit

import calibrant as cb

ALPHA = 0.05
CLASSIC_TESTS = cb.spiegelhalter_test, cb.hosmer_lemeshow_test, cb.ks_test, cb.kuiper_test


def is_missed(interval, true_value):
    return bool(true_value < interval.low or true_value > interval.high)


def check_binary_test(design, rng):
    probs, y, options = design.draw_binary(rng, is_calibrated=True)
    return {"calibration_error, test": cb.calibration_error(probs, y, **options).significant}


def check_classic_tests(design, rng):
    outcomes = {}
    for prefix, is_calibrated in (("", True), ("power: ", False)):
        probs, y, options = design.draw_binary(rng, is_calibrated)
        outcomes |= {prefix + test.__name__: test(probs, y, **options).pvalue <= ALPHA for test in CLASSIC_TESTS}
    return outcomes


def check_panel(design, rng):
    """`validation_table`, `auroc` and the report share these intervals. ICI's is that of `calibration_error`."""
    probs, y, options = design.draw_binary(rng, is_calibrated=False)
    panel = cb.clinical_panel(probs, y, **options)
    outcomes = {"power: calibration_error": panel.ici.low > 0}
    for name, true_value in design.population.panel.items():
        interval, title = getattr(panel, name), "calibration_error, interval" if name == "ici" else name
        outcomes |= {title: is_missed(interval, true_value), f"width: {title}": interval.high - interval.low}
    return outcomes


def check_curves(design, rng):
    probs, y, options = design.draw_binary(rng, is_calibrated=False)
    curve = cb.reliability(probs, y, **options)
    true_probs = expit(design.compute_true_logits(logit(curve.predicted), False))
    is_outside = (true_probs < curve.low) | (true_probs > curve.high)
    return {"reliability": is_outside @ curve.share, "width: reliability": (curve.high - curve.low) @ curve.share}


def check_grades(design, rng):
    """The binned curve has the same intervals."""
    population, edges = design.population, np.r_[0, np.quantile(design.population.probs, [0.3, 0.6, 0.9]) - 1e-9, 1]
    tables = []
    for is_calibrated in (True, False):
        probs, y, options = design.draw_binary(rng, is_calibrated)
        tables.append(cb.grade_table(probs, y, grades=np.searchsorted(edges, probs) - 1, **options))
    rates = np.array([population.compute_rate(*edges[grade : grade + 2]) for grade in tables[1]["grade"]])
    low, high = tables[1]["low"].to_numpy(), tables[1]["high"].to_numpy()
    return {
        "grade_table, test": (tables[0]["pvalue"] <= ALPHA).mean(),
        "grade_table, interval": np.mean((rates < low) | (rates > high)),
        "width: grade_table": np.mean(high - low),
    }


def check_thresholds(design, rng):
    """The target precision is just above that of the top 25% of the population."""
    (probs, y, options), population = design.draw_binary(rng, is_calibrated=False), design.population
    target = population.compute_rate(np.quantile(population.probs, 0.75), 2) * 1.001
    recall = precision = None
    if y.any():
        recall, precision = (
            cb.threshold(probs, y, **goal, **options).value for goal in ({"recall": 0.8}, {"precision": target})
        )
    has_precision = precision is not None and precision <= population.probs[-1]
    return {
        "threshold, recall": recall is not None and population.compute_recall(recall) < 0.8,
        "threshold, precision": has_precision and population.compute_rate(precision, 2) < target,
        "power: threshold, recall": 0.0 if recall is None else np.mean(population.probs < recall),
        "power: threshold, precision": np.mean(population.probs >= precision) if has_precision else 0.0,
    }


def check_comparison(design, rng):
    """The three intervals hold together."""
    (probs, y, options), population = design.draw_binary(rng, is_calibrated=False), design.population
    models = [population.probs, expit(logit(population.probs) + 0.5)]
    measures = {
        "calibration_error": lambda model: np.abs(model - population.true_probs).mean(),
        "brier": population.compute_brier,
        "log_loss": population.compute_log_loss,
    }
    differences = cb.compare({"first": probs, "second": expit(logit(probs) + 0.5)}, y, **options).differences
    true_values = {name: measure(models[1]) - measure(models[0]) for name, measure in measures.items()}
    return {
        "compare": any(is_missed(difference, true_values[difference.measure]) for difference in differences),
        "width: compare": differences[1].high - differences[1].low,
    }


def check_calibrator_gain(design, rng):
    """Nothing improves on calibrated predictions, so a clear gain is false. The report's gain is the same."""
    probs, y, options = design.draw_binary(rng, is_calibrated=True)
    comparison = cb.compare_calibrators(probs, y, calibrators={"platt": cb.PlattScaling()}, **options)
    return {"compare_calibrators": comparison.best == "platt"}


def check_segments(design, rng):
    """The features are noise. With clusters, one is constant within each."""
    probs, y, options = design.draw_binary(rng, is_calibrated=False)
    features = {"x": rng.integers(10, size=len(y)), "site": options.get("clusters", np.arange(len(y))) % 3}
    return {"find_segments": cb.find_segments(probs, y, features, **options).pvalue <= ALPHA}


def check_feature_test(design, rng):
    """The search behind `calibration_error(features=)`, without the slow estimate that follows it."""
    from calibrant._data import validate_inputs
    from calibrant._inference.conditional import compute_search_pvalue

    probs, y, options = design.draw_binary(rng, is_calibrated=True)
    features = {"x": rng.integers(10, size=len(y)), "site": options.get("clusters", np.arange(len(y))) % 3}
    pvalue = compute_search_pvalue(validate_inputs(probs, y, options, features=features), "full", 1 - ALPHA, 0)
    return {"calibration_error, features": pvalue <= ALPHA}


def check_report_flags(design, rng):
    """Any flag on a group or a change over time. Groups and times are unions of clusters."""
    probs, y, options = design.draw_binary(rng, is_calibrated=True)
    units = options.get("clusters", rng.permutation(len(y)))
    (model,) = cb.report(probs, y, by=units % 3, time=units % 10, **options).models.values()
    return {"report, groups and time": bool(model.faulty_groups or model.faulty_stretches)}


def check_multiclass_tests(design, rng):
    probs, y, options = design.draw_multiclass(rng, is_calibrated=True)
    return {
        f"3 classes, {notion} test": cb.calibration_error(probs, y, notion=notion, **options).significant
        for notion in ("full", "top-label", "class-wise")
    }


def check_multiclass_interval(design, rng):
    probs, y, options = design.draw_multiclass(rng, is_calibrated=False)
    error = cb.calibration_error(probs, y, **options)
    return {
        "3 classes, interval": is_missed(error, design.multiclass_error),
        "power: 3 classes": error.significant,
        "width: 3 classes": error.high - error.low,
    }


def split_batches(rng, probs, y, options, batch_count=10):
    """Yield the arguments of `update` for batches that keep each cluster whole."""
    batch_indices = options.get("clusters", rng.permutation(len(y))) % batch_count
    for mask in (batch_indices == index for index in range(batch_count)):
        yield probs[mask], y[mask], {name: values[mask] for name, values in options.items()}


def check_accumulator(design, rng):
    """The sums of a stream, which large files share, for the notions that do not use its sample."""
    outcomes = {}
    for draw, notions in ((design.draw_binary, ["full"]), (design.draw_multiclass, ["top-label", "class-wise"])):
        accumulator = cb.Accumulator(notions=notions)
        for probs, y, options in split_batches(rng, *draw(rng, is_calibrated=True), batch_count=3):
            accumulator.update(probs, y, **options)
        for notion in notions:
            name = "binary" if notion == "full" else notion
            outcomes[f"Accumulator, {name} test"] = accumulator.calibration_error(notion=notion).significant
    return outcomes


def check_monitor(design, rng):
    """Ten steps with no tolerance."""
    outcomes = {}
    for prefix, is_calibrated in (("", True), ("power: ", False)):
        monitor = cb.Monitor(tolerance=0)
        for step, (probs, y, options) in enumerate(split_batches(rng, *design.draw_binary(rng, is_calibrated))):
            monitor.update(probs, y, time=step, **options)
        outcomes[prefix + "Monitor"] = monitor.alarm
    return outcomes


CHECKS = {name.removeprefix("check_"): check for name, check in list(globals().items()) if name.startswith("check_")}
