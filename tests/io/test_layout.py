"""A column layout with one plausible interpretation needs no flag. Otherwise, a suggested command is correct."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from samples import make_binary, make_multiclass

import calibrant as cb

PROBS, LABELS, _ = make_binary(500, slope=1)
BRIER = np.mean((PROBS - LABELS) ** 2)
PREDICTED = (PROBS > 0.5).astype(int)
CONFIDENCE = np.maximum(PROBS, 1 - PROBS)

CLASS_PROBS, CLASS_LABELS, _ = make_multiclass(500, 3, slope=1)
CLASS_BRIER = cb.brier_score(CLASS_PROBS, CLASS_LABELS)
CLASS_NAMES = np.array(["oak", "elm", "ash"])

RNG = np.random.default_rng(0)
NOISE = RNG.random(500)
RANDOM_FLAGS = RNG.integers(2, size=500)


def to_columns(names, matrix=CLASS_PROBS):
    return dict(zip(names, matrix.T, strict=True))


@pytest.mark.parametrize(
    "columns",
    [
        {"prob": PROBS, "label": LABELS, "is_new": RANDOM_FLAGS, "share": NOISE, "fold": np.zeros_like(LABELS)},
        {"score": PROBS, "y_true": LABELS, "y_pred": (PROBS > 0.3).astype(int)},
        {"prediction_score": CONFIDENCE, "prediction_label": PREDICTED, "target": LABELS},
        {"risk": PROBS, "died": LABELS, "sex": np.array(["M", "F"])[RANDOM_FLAGS]},
        {"prob": PROBS, "label": LABELS, "copy": LABELS, "flagged": PREDICTED},
        {"p_ok": 1 - PROBS, "p_ill": PROBS, "is_ill": LABELS, "is_ok": 1 - LABELS},
        {"logit": np.log(PROBS / (1 - PROBS)), "label": LABELS},
        {"positive": PROBS, "negative": 1 - PROBS, "label": LABELS},
    ],
    ids=",".join,
)
def test_report_unambiguous_layout_needs_no_flag(write_csv, report_brier, columns):
    assert report_brier(write_csv(**columns)) == BRIER


@pytest.mark.parametrize(
    "columns",
    [
        {"p_value": NOISE, "fitted": PROBS, "y": LABELS},
        {"score": NOISE, "xgb": PROBS, "y": LABELS},
        {"score": PROBS, "label": PREDICTED, "bought": LABELS},
        {"score": PROBS, "class": (PROBS > 0.2).astype(int), "bought": LABELS},
        {"prob": PROBS, "result": RANDOM_FLAGS, "bought": LABELS},
        {"prob": PROBS, "label": RANDOM_FLAGS, "target": LABELS},
        {"probability(0)": 1 - PROBS, "label": LABELS},
        {"prob_no": 1 - PROBS, "label": np.array(["no", "yes"])[LABELS]},
        {"confidence": 1 - PROBS, "is_incorrect": LABELS},
        {"prob": PROBS, "label": np.array(["ham", "spam"])[LABELS]},
        {"score": CONFIDENCE, "guess": PREDICTED, "label": LABELS},
        {"label": PREDICTED, "score": CONFIDENCE, "Liked": LABELS},
    ],
    ids=",".join,
)
def test_report_ambiguous_layout_suggests_correct_command(write_csv, list_suggested_briers, columns):
    assert BRIER in list_suggested_briers(write_csv(**columns))


def test_report_predicted_class_as_only_label_fails(write_csv, run):
    run("report", write_csv(prob=PROBS, renewed=PREDICTED)).assert_usage_error("looks like the predicted class")
    run("report", write_csv(score=CONFIDENCE, label=PREDICTED)).assert_usage_error("may be the predicted class")


@pytest.mark.parametrize(
    "columns",
    [
        to_columns(["p3", "p1", "p2"], CLASS_PROBS[:, [2, 0, 1]]) | {"label": CLASS_LABELS},
        to_columns(["p_oak", "p_elm", "p_ash"]) | {"label": 2 - CLASS_LABELS},
    ],
    ids=",".join,
)
def test_report_permuted_classes_suggests_correct_order(write_csv, list_suggested_briers, columns):
    assert CLASS_BRIER in list_suggested_briers(write_csv(**columns))


def test_report_label_name_containing_correct_is_not_top_label(write_csv, run):
    result = run("report", write_csv(prob=PROBS, is_incorrect=LABELS), "--json")
    assert result.json["calibration_error"]["notion"] == "full"


@pytest.mark.parametrize(
    ("columns", "flags", "positive"),
    [
        ({"prob": PROBS, "label": LABELS}, [], "1"),
        ({"prob": 1 - PROBS, "label": LABELS}, ["--positive", 0], "0"),
        ({"fraud": PROBS, "fine": 1 - PROBS, "label": np.array(["fine", "fraud"])[LABELS]}, [], "fine"),
        ({"prob": PROBS, "label": np.array(["ham", "spam"])[LABELS]}, ["--positive", "spam"], "spam"),
    ],
)
def test_fit_and_apply_print_positive_class(write_csv, run, columns, flags, positive):
    assert f"Positive: {positive!r}" in run("fit", write_csv(**columns), *flags, "-o", "c.json").out
    output = run("apply", "c.json", "t.csv", "-o", "out.csv").out
    assert output.partition("probability of")[2].split()[0].strip("'.,") == positive


def test_report_fractional_label_suggests_soft_labels_or_dropping(write_csv, list_suggested_briers):
    outcomes = np.where(np.arange(500) % 5, LABELS, 0.5)
    squared_errors = (PROBS - outcomes) ** 2
    expected = [squared_errors.mean(), squared_errors[outcomes != 0.5].mean()]
    assert list_suggested_briers(write_csv(prob=PROBS, result=outcomes), "--positive", 1) == expected


def test_report_fractional_label_after_head_names_line(write_csv, run):
    write_csv(prob=np.tile(PROBS, 25), result=[*np.tile(LABELS, 25)[:-1], 0.5])
    run("report", "t.csv", "--positive", 1).assert_usage_error("--soft", "line 12,501")


def make_counts():
    """Return probabilities, event counts and trial counts, where the event rate exceeds the probability by 0.1."""
    probs = np.linspace(0.1, 0.8, 8)
    trials = np.arange(8) * 900 + 2000
    return probs, np.round(trials * (probs + 0.1)).astype(int), trials


def test_report_events_and_trials_matches_python_api(write_csv, run):
    probs, events, trials = make_counts()
    run("report", write_csv(prob=probs, clicks=events, views=trials)).assert_usage_error("--events")
    result = run("report", "t.csv", "--events", "clicks", "--trials", "views", "--json")
    expected = cb.calibration_error(probs, cb.Counts(events, trials))
    assert result.json["calibration_error"] == pytest.approx(expected.to_dict())


def test_report_label_frequencies_suggests_trials_flag(write_csv, run, list_suggested_briers):
    probs, events, trials = make_counts()
    write_csv(prob=np.tile(probs, 2), label=np.repeat([1, 0], 8), n=np.append(events, trials - events))
    assert list_suggested_briers("t.csv")[0] == cb.brier_score(probs, cb.Counts(events, trials))
    run("report", "t.csv", "--weight", "n").assert_usage_error("--trials")
    assert run("fit", "t.csv", "--trials", "n", "-o", "c.json").status == 0
    assert cb.load("c.json").predict_proba([0.5])[0, 1] == pytest.approx(0.6, abs=0.01)


def test_report_class_counts_are_paired_by_name(write_csv, report_brier):
    counts = np.random.default_rng(1).multinomial(7, CLASS_PROBS)
    write_csv(**to_columns(CLASS_NAMES), **to_columns([f"n_{name}" for name in CLASS_NAMES[::-1]], counts[:, ::-1]))
    assert report_brier("t.csv", "--events", "n_*") == cb.brier_score(CLASS_PROBS, cb.Counts(counts))


def test_report_log_probabilities_require_flag(write_csv, run, report_brier):
    run("report", write_csv(logprob=np.log(PROBS), label=LABELS)).assert_usage_error("pass --log-probs")
    assert report_brier("t.csv", "--log-probs") == BRIER


def test_report_unnormalized_log_probabilities_do_not_underflow(write_csv, report_brier):
    columns = to_columns([f"logprob_{name}" for name in CLASS_NAMES], np.log(CLASS_PROBS) - 900)
    assert report_brier(write_csv(**columns, label=CLASS_NAMES[CLASS_LABELS]), "--log-probs") == CLASS_BRIER


def test_report_odds_require_flag_and_are_normalized(write_csv, run, report_brier):
    probs = CLASS_PROBS.clip(0, 0.9)
    odds = to_columns(["oddsH", "oddsD", "oddsA"], 1 / (1.06 * probs))
    run("report", write_csv(**odds, result=np.array(list("HDA"))[CLASS_LABELS])).assert_usage_error("pass --odds")
    assert report_brier("t.csv", "--odds") == cb.brier_score(probs / probs.sum(axis=1, keepdims=True), CLASS_LABELS)


def test_report_probabilities_with_unit_flag_fails(write_csv, run):
    run("report", write_csv(prob=PROBS, label=LABELS), "--odds").assert_usage_error("--odds does not allow", "line 2")
    run("report", "t.csv", "--logits").assert_usage_error("Leave out --logits")


def test_report_groups_combine_columns_and_normalize_unicode(write_csv, run):
    cities = np.array(["Zu\u0308rich", "Z\u00fcrich", "Bern"])[np.arange(500) % 3]
    write_csv(prob=PROBS, label=LABELS, city=cities, web=RANDOM_FLAGS)
    groups = run("report", "t.csv", "--by", "city", "--by", "web", "--json").json["groups"]
    assert [group["name"] for group in groups] == ["Bern, 0", "Bern, 1", "Z\u00fcrich, 0", "Z\u00fcrich, 1"]


def test_report_weights_use_decimal_mark_of_file(report_brier):
    Path("t.csv").write_text("prob;label;w\n0,9;0;1.250\n0,2;1;750\n0,4;0;2.000,5\n")
    assert report_brier("t.csv", "--weight", "w") == np.average([0.81, 0.64, 0.16], weights=[1250, 750, 2000.5])


def test_commands_multi_label_layout_match_python_api(write_csv, run, report_brier):
    probs = np.column_stack([PROBS, NOISE, PROBS**2])
    y = np.column_stack([LABELS, RANDOM_FLAGS, LABELS * RANDOM_FLAGS])
    write_csv(**to_columns(["p_a", "p_b", "p_c"], probs), **to_columns(["is_c", "is_b", "is_a"], y[:, ::-1]))
    run("report", "t.csv", "--prob", "p_*", "--label", "is_*").assert_usage_error("--notion multi-label")
    assert report_brier("t.csv", "--notion", "multi-label") == cb.brier_score(probs, y, notion="multi-label")
    assert run("fit", "t.csv", "--notion", "multi-label", "-o", "c.json").status == 0
    assert run("apply", "c.json", "t.csv", "-o", "out.csv").status == 0
    expected = cb.Calibrator(notion="multi-label").fit(probs, y).predict_proba(probs)
    assert pl.read_csv("out.csv")["calibrated_b"].to_numpy() == pytest.approx(expected[:, 1])
    assert run("check", "t.csv", "--notion", "multi-label", "--max-error", 0.3).status == 0


OPTION_TEXTS = ["yes", "no", "maybe", "never"]


def make_harness_sample(log_likelihoods, label, targets):
    """Return a sample as lm-evaluation-harness logs it. `targets[label]` identifies the correct option."""
    return {
        "doc_id": 0,
        "doc": {"label": 1},
        "target": targets[label],
        "arguments": {f"gen_args_{i}": {"arg_0": "Q", "arg_1": f" {text}"} for i, text in enumerate(OPTION_TEXTS)},
        "acc": float(log_likelihoods.argmax() == label),
        "filtered_resps": [[str(value), "False"] for value in log_likelihoods if value > -np.inf],
    }


@pytest.mark.parametrize("targets", [range(4), "0123", "ABCD", OPTION_TEXTS], ids=["int", "str", "letter", "text"])
def test_report_harness_samples_need_no_flag(report_brier, targets):
    logits = np.column_stack([np.log(CLASS_PROBS) - 20, np.where(RANDOM_FLAGS, -23, -np.inf)])
    samples = [make_harness_sample(row, label, targets) for row, label in zip(logits, CLASS_LABELS, strict=True)]
    Path("s.jsonl").write_text("\n".join(map(json.dumps, samples)))
    assert report_brier("s.jsonl") == cb.brier_score(logits, CLASS_LABELS, logits=True)


def test_report_harness_sample_of_generation_task_fails(run):
    sample = make_harness_sample(np.zeros(4), 0, OPTION_TEXTS) | {"filtered_resps": ["42"]}
    Path("s.jsonl").write_text(json.dumps(sample))
    run("report", "s.jsonl").assert_usage_error("not multiple choice")


def test_report_ranked_lists_with_class_ids_fails(run):
    order = np.argsort(-CLASS_PROBS)
    ranked_probs = np.take_along_axis(CLASS_PROBS, order, axis=1)
    pl.DataFrame({"ids": order.tolist(), "probs": ranked_probs.tolist(), "label": CLASS_LABELS}).write_ndjson("t.jsonl")
    run("report", "t.jsonl").assert_usage_error("falling order")


@pytest.mark.parametrize(
    ("names", "first_label"), [(["top1_prob", "top2_prob", "top3_prob"], 1), (["pa", "pb", "pc"], 0)]
)
def test_report_ranked_columns_require_confirmation(write_csv, list_suggested_briers, names, first_label):
    ranked_probs = -np.sort(-CLASS_PROBS)
    path = write_csv(**to_columns(names, ranked_probs), label=CLASS_LABELS + first_label)
    assert list_suggested_briers(path) == [cb.brier_score(ranked_probs, CLASS_LABELS)]


@pytest.mark.parametrize("is_zero_shot", [True, False])
def test_commands_hugging_face_output_match_python_api(run, report_brier, is_zero_shot):
    class_names = np.array(["sport", "art", "money"])

    def make_record(probs, true_index):
        order = np.argsort(-probs)
        output = {"labels": class_names[order].tolist(), "scores": probs[order].tolist()}
        if not is_zero_shot:
            output = {"out": [{"label": class_names[index], "score": probs[index]} for index in order]}
        return output | {"gold": class_names[true_index]}

    records = list(map(make_record, CLASS_PROBS, CLASS_LABELS, strict=True))
    Path("t.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert report_brier("t.jsonl") == CLASS_BRIER
    assert run("fit", "t.jsonl", "--method", "temperature", "-o", "c.json").status == 0
    assert run("apply", "c.json", "t.jsonl", "-o", "out.jsonl").status == 0
    output_records = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    assert all(old.items() <= new.items() for old, new in zip(records, output_records, strict=True))
    expected = cb.TemperatureScaling().fit(CLASS_PROBS, CLASS_LABELS).predict_proba(CLASS_PROBS)
    assert [record["calibrated_art"] for record in output_records] == pytest.approx(expected[:, 1])
    run("apply", "c.json", "t.jsonl", "-o", "out.csv").assert_usage_error("Write .jsonl")


@pytest.mark.parametrize("synonyms", [["LABEL_0", "LABEL_1"], ["NEGATIVE", "POSITIVE"], ["False", "True"]])
def test_report_predicted_class_synonyms_match_integer_labels(write_csv, list_suggested_briers, synonyms):
    path = write_csv(label=np.array(synonyms)[PREDICTED], score=CONFIDENCE, gold=LABELS)
    assert list_suggested_briers(path, "--label", "gold")[0] == BRIER


def test_report_confidence_in_unmatched_classes_fails(run, write_csv):
    path = write_csv(label=np.array(["ham", "spam"])[PREDICTED], score=CONFIDENCE, gold=LABELS)
    run("report", path, "--label", "gold").assert_usage_error("spell them alike and pass --pred label")


RAGGED_PROBS = [[0.2, 0.3, 0.5], [0.3, 0.7]]


def test_ragged_probs_label_out_of_range_raises(run):
    for y in ([2, 2], cb.Counts([[1, 0, 0], [0, 1, 1]])):
        with pytest.raises(ValueError, match=r"option 2.*with 2 options at row 1"):
            cb.brier_score(RAGGED_PROBS, y)
    frame = pl.DataFrame({"probs": RAGGED_PROBS, "label": [2, 2]})
    with pytest.raises(ValueError, match="with 2 options"):
        cb.accumulate(frame, "probs", "label")
    frame.write_ndjson("t.jsonl")
    run("report", "t.jsonl").assert_usage_error("with 2 options at line 2")


def test_brier_score_ragged_soft_labels_and_counts_match_hand_calculation():
    assert cb.brier_score(RAGGED_PROBS, cb.SoftLabels([[0.2, 0.3, 0.5], [0.5, 0.5]])) == pytest.approx(0.04)
    assert cb.brier_score(RAGGED_PROBS, cb.Counts([[0, 0, 2], [1, 0]])) == pytest.approx((2 * 0.38 + 0.98) / 3)


def test_report_dense_and_sparse_spark_vectors_match_matrix(report_brier):
    probs = np.vstack([[0.4, 0, 0.6], CLASS_PROBS[1:]])
    vectors = [{"type": 1, "size": None, "indices": None, "values": row} for row in probs.tolist()]
    vectors[0] = {"type": 0, "size": 3, "indices": [0, 2], "values": [0.4, 0.6]}
    pl.DataFrame({"probability": vectors, "label": CLASS_LABELS}).write_parquet("t.parquet")
    assert report_brier("t.parquet") == cb.brier_score(probs, CLASS_LABELS)


@pytest.mark.parametrize("labels", [LABELS, LABELS == 1])
def test_brier_score_matches_positive_and_negative_columns_by_name(labels):
    assert cb.brier_score(pl.DataFrame({"positive": PROBS, "negative": 1 - PROBS}), labels) == pytest.approx(BRIER)
