"""The `check` command."""

import numpy as np
import polars as pl
import pytest
from samples import make_multiclass
from scipy.special import expit


@pytest.fixture
def write_scores(tmp_path):
    def write(shift, n_rows, mean_logit=0.0):
        """Write predictions for six sites, whose true logits are off by `shift`: one value, or one per site."""
        rng = np.random.default_rng(0)
        sites = np.arange(n_rows) % 6
        logits = rng.normal(mean_logit, 1, n_rows)
        labels = rng.random(n_rows) < expit(logits + np.broadcast_to(shift, 6)[sites])
        pl.DataFrame({"prob": expit(logits), "label": labels, "site": sites}).write_csv(tmp_path / "scores.csv")
        return tmp_path / "scores.csv"

    return write


def test_max_ratio_with_rare_events_detects_what_max_error_misses(run, write_scores):
    path = write_scores(np.log(3), 50_000, mean_logit=-6.5)
    assert run("check", path, "--max-error", 0.02).status == 0
    assert [run("check", path, "--max-ratio", ratio).status for ratio in (1.25, 3, 6)] == [1, 3, 0]
    assert run("check", path, "--max-error", 0.02, "--max-ratio", 1.25).status == 1


def test_check_with_one_miscalibrated_group_fails(run, write_scores):
    path = write_scores([0, 0, 1, 0, 0, 0], 24_000)
    assert run("check", path, "--max-error", 0.07).status == 0
    result = run("check", path, "--max-error", 0.07, "--by", "site", "--json")
    assert (result.status, result.json["result"]) == (1, "above")
    assert [group["result"] for group in result.json["groups"]] == ["within"] * 2 + ["above"] + ["within"] * 3


def test_check_with_small_groups_is_undecided_and_estimates_sufficient_size(run, write_scores):
    assert run("check", write_scores(0, 1800), "--max-error", 0.05).status == 0
    result = run("check", write_scores(0, 1800), "--max-error", 0.05, "--by", "site", "--json")
    assert result.status == 3
    rows_needed = max(group["rows_needed"] or 0 for group in result.json["groups"])
    assert run("check", write_scores(0, 6 * rows_needed), "--max-error", 0.05, "--by", "site").status == 0


def test_max_ratio_for_multiclass_applies_to_top_label_error_rate(run, tmp_path):
    probs, y, _ = make_multiclass(5000, slope=0.4)
    frame = pl.DataFrame(probs, schema=[f"p_{c}" for c in range(4)]).with_columns(label=y, site=np.arange(5000) % 2)
    frame.write_csv(path := tmp_path / "classes.csv")
    result = run("check", path, "--max-ratio", 1.25, "--by", "site", "--json")
    expected_ratio = (probs.argmax(axis=1) != y).mean() / (1 - probs.max(axis=1)).mean()
    assert result.status == 1
    assert result.json["top_label_error"]["ratio"] == pytest.approx(expected_ratio, rel=0.03)


def test_check_with_invalid_limits_is_usage_error(run, write_scores):
    run("check", write_scores(0, 60)).assert_usage_error("--max-ratio")
    for ratio in (0.8, 1, "nan"):
        run("check", write_scores(0, 60), "--max-ratio", ratio).assert_usage_error("above 1")


def test_max_ratio_with_few_events_is_undecided(run, tmp_path):
    pl.DataFrame({"prob": [0.01] * 1000, "label": [1] * 10 + [0] * 990}).write_csv(path := tmp_path / "few.csv")
    result = run("check", path, "--max-ratio", 2, "--json")
    assert (result.status, result.json["rows_needed"]) == (3, pytest.approx(10_000, rel=0.11))


def test_check_with_four_rows_requires_hundreds(run, write_scores):
    assert run("check", write_scores(0, 4), "--max-error", 0.05, "--json").json["rows_needed"] > 200


def test_check_with_two_clusters_asks_for_more_clusters(run, tmp_path):
    probs = np.random.default_rng(0).random(4000)
    y, site = np.random.default_rng(1).random(4000) < probs, np.arange(4000) % 2
    pl.DataFrame({"prob": probs, "label": y, "site": site}).write_csv(path := tmp_path / "two.csv")
    result = run("check", path, "--max-error", 0.01, "--cluster", "site")
    assert result.status == 3 and "More clusters are needed" in result.out and "would do" not in result.out
