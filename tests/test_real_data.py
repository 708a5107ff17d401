"""Published values, other libraries' edge cases and real files. These tests require CALIBRANT_DATA."""

import json
import warnings

import numpy as np
import polars as pl
import pytest
from scipy.stats import entropy

import calibrant as cb

CORP_FIELDS = {"MCB": "miscalibration", "DSC": "discrimination", "UNC": "uncertainty", "Brier": "score"}


def load_predictions(data_directory, name):
    """Return a stored model's scores, its labels, and the options that describe the scores."""
    with np.load(data_directory / "predictions" / f"{name}.npz") as archive:
        has_logits = "logits" in archive
        return archive["logits" if has_logits else "probs"], archive["labels"], {"logits": has_logits}


def compute_published_metric(metric, scores, y, options):
    """Compute the metric that published.tsv describes by the text `metric`."""
    if metric.startswith("CORP"):
        return getattr(cb.decompose(scores, y), CORP_FIELDS[metric.split()[-1]])
    if metric.startswith("log loss"):
        return cb.log_loss(scores, y, **options) / entropy(np.bincount(y))
    if metric == "smECE":
        return cb.smooth_ece(scores, y)
    notion = "top-label" if metric.startswith("top-label") else None
    error = cb.ece(scores, y, bins=10 if "10 equal" in metric else 15, notion=notion, **options)
    return 100 * error if "%" in metric else error


def test_metrics_stored_predictions_match_published_digits(shared):
    table = pl.read_csv(shared / "predictions" / "published.tsv", separator="\t", infer_schema=False)
    assert len(table) == 46
    for name, metric, expected in table.select("name", "metric", "published").rows():
        actual = compute_published_metric(metric, *load_predictions(shared, name))
        assert f"{actual:.{len(expected.split('.')[1])}f}" == expected, (name, metric)


def run_edge_case(case):
    """Return the metric, or the calibrated probabilities of the query, for one entry of cases.json."""
    n_repeats, function = case.get("repeat", 1), getattr(cb, case["call"])
    probs, y = np.array(case["probs"], case["dtype"]).repeat(n_repeats, axis=0), np.repeat(case["y"], n_repeats)
    weights = np.repeat(case["sample_weight"], n_repeats) if "sample_weight" in case else None
    if "query" not in case:
        return function(probs, y, sample_weight=weights, **case["options"])
    with warnings.catch_warnings(record=True, action="always") as caught:
        calibrated = function(**case["options"]).fit(probs, y, weights).predict_proba(case["query"])
    assert bool(caught) == ("should also warn" in case.get("why", ""))
    return calibrated[:, 1] if calibrated.shape[1] == 2 else calibrated.max(axis=1)


def test_edge_cases_return_expected_value_or_raise(shared):
    for case in json.loads((shared / "cases.json").read_text()):
        if "refuse" in case:
            with pytest.raises(ValueError, match=r"outside|NaN|empty|not 0/1|one class"):
                run_edge_case(case)
        else:
            expected = np.array(case["expected"], float)
            assert run_edge_case(case) == pytest.approx(expected, abs=case["tolerance"]), case["about"]


def test_stored_models_have_valid_error_and_are_not_harmed_by_calibration(shared):
    for path in sorted((shared / "predictions").glob("*.npz")):
        scores, y, options = load_predictions(shared, path.stem)
        result = cb.calibration_error(scores[:3000], y[:3000], **options)
        assert 0 <= result.low <= result.estimate <= result.high <= 2
        is_train = np.random.default_rng(0).random(len(y)) < min(0.5, 1500 / len(y))
        calibrated = cb.Calibrator(**options).fit(scores[is_train], y[is_train]).predict_proba(scores[~is_train])
        original_brier = cb.brier_score(scores[~is_train], y[~is_train], **options)
        assert cb.brier_score(calibrated, y[~is_train]) < 1.03 * original_brier, path.stem


def compute_corpus_nmae(data_directory, run, output_directory, modality, seed):
    """Run the estimator benchmark, and return the normalized mean absolute error in percent by metric."""
    pytest.importorskip("h5py")
    command = ["bench", data_directory / "corpus", "--min-cal-rows", 0, "-o", output_directory, "--method", "Calibrant"]
    assert (
        run(*command, "--seed", seed, "--modality", modality, "--step", "experiment2", "--step", "outputs").status == 0
    )
    return dict(pl.read_csv(output_directory / "tables" / "ce_estimator_accuracy.csv").select("metric", "nmae").rows())


def test_estimate_binary_corpus_meets_accuracy_bounds(shared, run, tmp_path):
    """One seed's three label draws change the NMAE by a percentage point or two, so six seeds are averaged."""
    mean_nmae = pl.DataFrame([compute_corpus_nmae(shared, run, tmp_path, "binary", seed) for seed in range(6)]).mean()
    assert mean_nmae["l1"].item() <= 16.5
    assert mean_nmae["brier"].item() <= 21


def test_estimate_multiclass_corpus_meets_accuracy_bounds(shared, run, tmp_path):
    nmae = compute_corpus_nmae(shared, run, tmp_path, "multiclass", 0)
    assert max(nmae["l1"], nmae["l2"]) <= 7.6
    assert nmae["brier"] <= 14.3

    results = pl.read_csv(tmp_path / "experiment2" / "multiclass" / "Calibrant.csv")
    reference = pl.read_csv(shared / "corpus" / "reference.csv", infer_schema_length=None)
    joined = results.join(reference.filter(labels="0", metric="l2"), on=["dataset", "model"])
    assert len(joined) == 71
    assert joined["truth_l2"].to_list() == pytest.approx(joined["truth"].to_list(), rel=1e-3)


def test_report_nba_games_finds_direction_and_seasons(shared, run):
    path = shared / "files" / "nba_games.csv"
    report = run("report", path, "--prob", "prob1", "--by", "season", "--time", "date", "--json").json
    assert (report["n"], report["calibration_error"]["direction"]) == (8886, "too high")
    assert [group["name"] for group in report["groups"]] == [str(year) for year in range(2016, 2023)]


def test_report_one_hot_outcome_columns_match_brier_score(shared, run):
    path = shared / "files" / "world_cup_matches_men.csv"
    table = pl.read_csv(path, infer_schema_length=None)
    expected = sum(((table[name] - table[f"{name}_outcome"]) ** 2).mean() for name in ("prob1", "probtie", "prob2"))
    assert run("report", path, "--json").json["metrics"]["brier"] == pytest.approx(expected)


def test_report_confidence_column_matches_top_label_ece(shared, run):
    path = shared / "files" / "snacks.csv"
    table = pl.read_csv(path)
    expected = cb.ece(table["confidence"], table["true_label"] == table["pred_label"])
    assert run("report", path, "--json").json["metrics"]["ece"] == pytest.approx(expected)


def test_report_precipitation_models_match_published_miscalibration(shared, run):
    report = run(
        "report", shared / "files" / "precip_Niamey_2016.csv", "--prob", "Logistic,EMOS,ENS,EPC", "--json"
    ).json
    actual = [round(model["decomposition"]["miscalibration"], 3) for model in report["models"].values()]
    assert actual == [0.017, 0.018, 0.066, 0.022]


def test_report_missing_forecasts_require_flags(shared, run):
    command = ["report", shared / "files" / "SF.FC.C1.csv", "--label", "rlz.C1", "--json", "--prob"]
    run(*command, "AMOS").assert_usage_error("71 rows", "--drop-missing")
    assert run(*command, "AMOS", "--drop-missing").json["n"] == 660
    run(*command, "MCEVOL").assert_usage_error("-0.01", "line")
    assert run(*command, "MCEVOL", "--missing", "-0.01", "--drop-missing").json["n"] == 731 - 136
