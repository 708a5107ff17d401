"""Each command suggested for ambiguous input runs, and matches the Python API under its interpretation."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from samples import make_binary, make_censored

import calibrant as cb

PROBS, LABELS, _ = make_binary(300, slope=1)
RISKS, FOLLOW_UP, _ = make_censored(600)
TIMES, EVENTS = FOLLOW_UP.time, np.asarray(FOLLOW_UP.event).astype(int)
CENSORED_FLAGS = "--duration", "time", "--horizon", 5, "--json"
CENSORED_BRIER = cb.brier_score(RISKS, FOLLOW_UP)


def get_brier(result):
    return pytest.approx(result.json["metrics"]["brier"], abs=1e-9)


def compute_expected_brier(frame, arguments):
    """Return the Brier score that the flags in `arguments` describe, without the code under test."""
    flags = dict(pairwise(arguments))
    frame = frame.select(flags.get("--prob", frame.columns[0]), flags.get("--label", frame.columns[1]))
    probs, labels = frame.drop_nulls() if "--drop-missing" in arguments else frame
    is_positive = labels.cast(str) == flags.get("--positive", "yes" if labels.dtype == pl.String else "1")
    return ((probs - is_positive.cast(int)) ** 2).mean()


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    label_values=st.sampled_from([[0, 1], ["no", "yes"], ["ham", "spam"], [1, 2]]),
    is_reversed=st.booleans(),
    has_second_label=st.booleans(),
    has_missing_score=st.booleans(),
)
def test_report_suggested_commands_match_their_flags(
    run, list_suggestions, label_values, is_reversed, has_second_label, has_missing_score
):
    scores = pl.Series(1 - PROBS if is_reversed else PROBS)
    frame = pl.DataFrame({"model_a": scores, "bought": np.array(label_values)[LABELS].tolist(), "model_b": PROBS**2})
    if has_second_label:
        frame = frame.with_columns(clicked=np.array(label_values)[np.where(np.arange(300) % 9, LABELS, 1 - LABELS)])
    if has_missing_score:
        frame = frame.with_columns(frame["model_b"].scatter(5, None))
    frame.write_csv("t.csv")
    commands = list_suggestions("report", "t.csv", "--json")
    assert {"model_a", "model_b"} <= {word for command in commands for word in command}
    for command in commands:
        assert get_brier(run(*command)) == compute_expected_brier(frame, command)


@pytest.mark.parametrize("name", ["surv_5y", "score"])
def test_report_survival_probability_requires_survival_or_risk_flag(write_csv, run_suggestions, name):
    results = run_suggestions("report", write_csv(time=TIMES, event=EVENTS, **{name: 1 - RISKS}), *CENSORED_FLAGS)
    assert get_brier(results["--survival"]) == CENSORED_BRIER
    assert get_brier(results["--risk"]) == cb.brier_score(1 - RISKS, FOLLOW_UP)


def test_apply_survival_calibrator_returns_survival_probabilities(write_csv, run):
    run("fit", write_csv(time=TIMES, event=EVENTS, s=1 - RISKS**2), *CENSORED_FLAGS[:-1], "--survival", "-o", "c.json")
    assert "'survival'" in run("apply", "c.json", "t.csv", "-o", "out.csv").out
    expected = cb.Calibrator().fit(RISKS**2, FOLLOW_UP).predict_proba(RISKS**2)[:, 0]
    assert pl.read_csv("out.csv")["calibrated"].to_numpy() == pytest.approx(expected, abs=1e-6)


def test_report_text_statuses_require_explicit_roles(write_csv, run, run_suggestions):
    statuses = np.where(EVENTS, "died", np.where(TIMES < 5, "lost, moved", "alive"))
    path = write_csv(time=TIMES, status=statuses, risk=RISKS)
    results = run_suggestions("report", path, *CENSORED_FLAGS, "--cause", "died")
    competing = cb.Censored(TIMES, np.select([statuses == "died", statuses == "alive"], [1, 0], 2), 5, cause=1)
    assert get_brier(results["--censored alive"]) == cb.brier_score(RISKS, competing)
    explicit = run("report", "t.csv", *CENSORED_FLAGS, "--censored", "alive", "--censored", "Lost, moved")
    assert get_brier(explicit) == CENSORED_BRIER == get_brier(next(iter(results.values())))
    misspelled = run("report", path, *CENSORED_FLAGS, "--cause", "died", "--censored", "alive,lsot")
    misspelled.assert_usage_error("'lsot' never occurs")


@pytest.mark.parametrize(
    ("name", "values", "flags"),
    [
        ("status", ["0:LIVING", "1:DECEASED"], "--cause 1:DECEASED --censored 0:LIVING"),
        ("status", [1, 2], "--cause 2 --censored 1"),
        ("status", [1, 0], "--positive 0"),
        ("censor", [1, 0], "--positive 0"),
    ],
)
def test_report_ambiguous_event_status_suggests_correct_flags(write_csv, run_suggestions, name, values, flags):
    path = write_csv(time=TIMES, risk=RISKS, **{name: np.array(values)[EVENTS]})
    assert get_brier(run_suggestions("report", path, *CENSORED_FLAGS)[flags]) == CENSORED_BRIER


def test_report_unknown_status_after_head_fails(write_csv, run):
    statuses = [*np.tile(np.where(EVENTS, "died", "alive"), 17), "lost"]
    path = write_csv(time=[*np.tile(TIMES, 17), 1], status=statuses, risk=[*np.tile(RISKS, 17), 0.5])
    run("report", path, *CENSORED_FLAGS, "--cause", "died").assert_usage_error("'lost'", "--censored")


@pytest.mark.parametrize("name", ["ttstroke", "x7"])
def test_report_follow_up_time_with_arbitrary_name_suggests_duration(write_csv, run, name):
    rng = np.random.default_rng(0)
    event_times, censoring_times = rng.exponential(-5 / np.log1p(-RISKS)), rng.uniform(8, 12, 600)
    times = np.minimum(event_times, censoring_times)
    path = write_csv(stroke=event_times < censoring_times, risk=RISKS, **{name: times})
    run("report", path).assert_usage_error(f"--duration {name} --horizon T", "--no-censoring")


def test_report_class_probability_with_correct_column_suggests_true_label(write_csv, run_suggestions):
    predicted = (PROBS > 0.5).astype(int)
    path = write_csv(truth_code=LABELS, decision=predicted, probability=PROBS, correct=predicted == LABELS)
    results = run_suggestions("report", path, "--label", "correct", "--json")
    assert get_brier(results["truth_code"]) == cb.brier_score(PROBS, LABELS)


@pytest.mark.parametrize("placeholder", [-1, 0, "no"])
def test_report_placeholder_label_requires_positive_flag(write_csv, run, placeholder):
    run("report", write_csv(prob=PROBS, label=[placeholder] * 300)).assert_usage_error("placeholder")
    assert run("report", "t.csv", "--positive", 1, "--json").json["n"] == 300


def test_report_rare_event_without_occurrences_is_not_placeholder(write_csv, run):
    assert run("report", write_csv(prob=PROBS / 100, label=[0] * 300), "--json").json["n"] == 300


def test_report_long_runs_of_outcomes_suggest_clusters(write_csv, run_suggestions, run):
    games = np.arange(900) // 30
    probs, y = (PROBS[games] + 0.01 * np.sin(np.arange(900))).clip(0.01, 0.99), LABELS[games]
    results = run_suggestions("report", write_csv(home=games // 6, away=games % 6, prob=probs, won=y), "--json")
    clustered = results["--cluster home,away"].json["calibration_error"]
    expected = cb.calibration_error(probs, y, clusters=games)
    assert (clustered["estimate"], clustered["high"]) == pytest.approx((expected.estimate, expected.high), abs=0.01)
    assert results["--independent"].json["calibration_error"] == cb.calibration_error(probs, y).to_dict()
    # Runs that result from sorting by group and label do not indicate clusters.
    order = np.lexsort([LABELS, np.arange(300) % 10])
    path = write_csv(site=(np.arange(300) % 10)[order], prob=PROBS[order], label=LABELS[order])
    assert run("report", path).status == 0


@pytest.mark.parametrize(("condition", "compare"), [("<=0", np.less_equal), ("> 0", np.greater), ("=0", np.equal)])
def test_event_if_flag_matches_numpy_comparison(write_csv, run, condition, compare):
    temperatures = np.round(6 * (np.random.default_rng(0).random(300) - PROBS))
    result = run("report", write_csv(obs=temperatures, p=PROBS), "--event-if", condition, "--json")
    assert get_brier(result) == cb.brier_score(PROBS, compare(temperatures, 0))
    run("report", "t.csv").assert_usage_error("--event-if")
    run("report", "t.csv", "--event-if", "cold").assert_usage_error("comparison")


def test_label_file_columns_name_multi_label_classes(write_csv, run):
    probs, y = np.column_stack([PROBS, PROBS**2, 1 - PROBS]), np.column_stack([LABELS, LABELS[::-1], 1 - LABELS])
    np.save("p.npy", probs)
    path = write_csv("y.csv", afib=y[:, 0], block=y[:, 1], brady=y[:, 2])
    result = run("report", "p.npy", "--labels", path, "--notion", "multi-label", "--json")
    assert get_brier(result) == cb.brier_score(probs, y, notion="multi-label")
    run("fit", "p.npy", "--labels", path, "--notion", "multi-label", "-o", "c.json")
    assert cb.load("c.json").classes_.tolist() == ["afib", "block", "brady"]


def test_report_file_without_outcomes_fails(write_csv, run):
    path = write_csv(image=[f"{index}.png" for index in range(300)], prob_a=PROBS, prob_b=PROBS**2)
    run("report", path).assert_usage_error("no column of outcomes")


@pytest.mark.parametrize(("label_values", "header"), [("01", ""), ("01", "0\n"), (["no", "yes"], "")])
def test_label_file_header_is_inferred_from_row_count(write_csv, run, label_values, header):
    labels = np.append(0, LABELS[1:])
    Path("y.csv").write_text(header + "".join(f"{label_values[label]}\n" for label in labels))
    result = run("report", write_csv(prob=PROBS), "--labels", "y.csv", "--json")
    assert get_brier(result) == cb.brier_score(PROBS, labels)


def test_report_integer_first_row_is_not_dropped_silently(run_suggestions, run):
    Path("t.csv").write_text("0,1\n" + "".join(f"{prob},{label}\n" for prob, label in zip(PROBS, LABELS, strict=True)))
    results = run_suggestions("report", "t.csv", "--json")
    assert {flag: result.json["n"] for flag, result in results.items()} == {"--header": 300, "--no-header": 301}
    lines = [f"{prob},{'yes' if label else 'no'}\n" for prob, label in zip(PROBS, LABELS, strict=True)]
    Path("t.csv").write_text("1,yes\n" + "".join(lines))
    assert run("report", "t.csv", "--json").json["n"] == 301


def test_report_survival_probability_with_censoring_indicator_suggests_both_flags(write_csv, run_suggestions):
    rng = np.random.default_rng(0)
    event_times, censoring_times = rng.exponential(-5 / np.log1p(-RISKS)), rng.uniform(3, 12, 600)
    times, is_event = np.minimum(event_times, censoring_times), event_times < censoring_times
    results = run_suggestions("report", write_csv(time=times, status=1 - is_event, pred=1 - RISKS), *CENSORED_FLAGS)
    assert get_brier(results["--positive 0 --survival"]) == cb.brier_score(RISKS, cb.Censored(times, is_event, 5))


def test_report_constant_outcome_per_id_suggests_clusters(write_csv, run_suggestions):
    ids = np.random.default_rng(0).permutation(900) % 60
    assert "--cluster item" in run_suggestions("report", write_csv(item=ids, prob=PROBS[ids], label=LABELS[ids]))


def test_report_sentinel_in_measurements_suggests_missing_flag(write_csv, run_suggestions):
    path = write_csv(obs=np.where(np.arange(300) < 20, -9999, 3 * LABELS), p=PROBS)
    (result,) = run_suggestions("report", path, "--event-if", ">0", "--json").values()
    assert get_brier(result) == cb.brier_score(PROBS[20:], LABELS[20:])
