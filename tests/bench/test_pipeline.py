import os

import numpy as np
import polars as pl
import pytest
from samples import is_within_binomial_bound, make_binary
from sklearn.datasets import make_classification

from calibrant._bench import building, experiments, outputs
from calibrant._bench.simulations import simulate_dataset


@pytest.fixture
def corpus(tmp_path):
    """A corpus directory in the layout of the V-ECE paper's files."""
    h5py = pytest.importorskip("h5py")
    (directory := tmp_path / "corpus").mkdir()
    with (
        h5py.File(directory / "tabrepo-binary.h5", "w") as file,
        h5py.File(directory / "ground-truth-binary.h5", "w") as truth_file,
    ):
        for index, rows in enumerate((8000, 8000, 8000, 100)):
            probs, y, truth = make_binary(rows + 400, slope=0.9 - 0.25 * index)
            for split, indices in (("cal", slice(400, None)), ("test", slice(400))):
                file[f"a/m{index}/probas_{split}"], file[f"a/m{index}/labels_{split}"] = (
                    probs[indices].astype(np.float32),
                    y[indices],
                )
            truth_file[f"a/m{index}/probas_true"] = np.column_stack([1 - truth, truth])[:400].astype(np.float32)
    return directory


def test_bench_from_raw_tables_writes_all_outputs(run, tmp_path):
    pytest.importorskip("catboost")
    (tmp_path / "tables").mkdir()
    for k in (2, 3):
        X, y = make_classification(400, n_informative=5, n_classes=k, random_state=0)
        pl.DataFrame(X).with_columns(target=y, kind=np.array(["x", "y"])[np.arange(400) % 2]).write_parquet(
            tmp_path / "tables" / f"t{k}.parquet"
        )
    output_directory = tmp_path / "out"
    outcome = run(
        "bench", "--tables", tmp_path / "tables", "-o", output_directory, "--truth", "builtin", "--min-cal-rows", 0
    )
    assert (outcome.status, outcome.err) == (0, "")
    assert [
        len(list((output_directory / "experiment2" / modality).iterdir())) for modality in ("binary", "multiclass")
    ] == [
        17 + 2,
        5 + 2,
    ]
    assert [len(list((output_directory / "figures").glob(f"*.{suffix}"))) for suffix in ("pdf", "png")] == [4, 4]
    assert [len(list((output_directory / "tables").glob(f"*.{suffix}"))) for suffix in ("md", "tex")] == [3, 3]
    assert not (output_directory / "unfinished").exists()


def test_bench_resumes_after_interrupt_and_keeps_other_methods_results(run, corpus, tmp_path, monkeypatch):
    calls, evaluate = [], experiments.evaluate_on_simulated_labels

    def count_calls(estimator, *arguments):
        calls.append(estimator.name)
        if len(calls) == 5:
            raise KeyboardInterrupt
        return evaluate(estimator, *arguments)

    monkeypatch.setattr(experiments, "evaluate_on_simulated_labels", count_calls)
    command = ["bench", corpus, "-o", tmp_path / "out", "--method", "Uniform-ECE"]
    assert run(*command, "--method", "TS-CV").status != 0
    assert run(*command, "--method", "TS-CV").status == 0
    assert calls == ["Uniform-ECE"] * 3 + ["TS-CV"] * 4

    directory = tmp_path / "out" / "experiment2" / "binary"
    other, before = (directory / "TS-CV.csv").read_bytes(), pl.read_csv(directory / "Uniform-ECE.csv")
    assert run(*command).status == 0
    assert len(calls) == 10
    assert (directory / "TS-CV.csv").read_bytes() == other
    assert pl.read_csv(directory / "Uniform-ECE.csv").drop("^seconds.*$").equals(before.drop("^seconds.*$"))
    run(*command, "--min-cal-rows", 10**6).assert_usage_error("--min-cal-rows")


def test_summaries_equal_hand_computed_values():
    keys = {"modality": "binary", "metric": "l1", "dataset": "d", "draw": "0", "seconds": 1.0}
    estimates = {"good": [0.1, 0.2, 0.5], "poor": [0.3, 0.3, 0.0]}
    rows = [
        keys | {"method": method, "model": str(index), "estimate": values[index], "truth": truth}
        for method, values in estimates.items()
        for index, truth in enumerate([0.1, 0.2, 0.4])
    ]
    accuracy, ranking = (
        outputs.summarize_accuracy(pl.DataFrame(rows)),
        outputs.summarize_model_ranking(pl.DataFrame(rows)),
    )
    assert accuracy.select("nmae", "normalised_error", "overestimated").to_numpy() == pytest.approx(
        np.array([[100 / 7, 1 / 12, 100 / 3], [100, 1, 200 / 3]])
    )
    assert ranking.select("spearman", "pairs", "best_found").to_numpy() == pytest.approx(
        np.array([[1, 100, 100], [-(0.75**0.5), 100 / 6, 0]])
    )
    assert outputs.rank_recalibrators(pl.DataFrame(rows))["rank"].to_list() == pytest.approx([4 / 3, 5 / 3])


def test_coverage_step_reports_nominal_coverage(run, tmp_path, monkeypatch):
    monkeypatch.setattr(experiments, "_COVERAGE_SHAPES", [(300, 2, 1), (200, 3, 1)])
    assert run("bench", "--step", "honesty", "-o", tmp_path).status == 0
    table = pl.read_csv(tmp_path / "tables" / "honesty.csv")
    assert len(table) == 10 + 12
    assert is_within_binomial_bound(round((table["runs"] * (1 - table["coverage"] / 100)).sum()), table["runs"].sum())


def test_builtin_learner_recovers_true_probs():
    data = simulate_dataset("far off", 6000, 2, 0)
    learned = building.estimate_true_probs("builtin", data.probs[:5000], data.y[:5000], data.probs[5000:], 0)
    assert np.abs(learned[:, 1] - data.true_probs[5000:]).mean() < 0.03


def test_tabicl_learner_recovers_true_probs():
    if not os.environ.get("CALIBRANT_TABICL"):
        pytest.skip("TabICL downloads its weights; set CALIBRANT_TABICL=1 to run it")
    probs, y, truth = make_binary(2500)
    assert (
        np.abs(
            building.estimate_true_probs("tabicl", probs[:2000], y[:2000], probs[2000:], 0)[:, 1] - truth[2000:]
        ).mean()
        < 0.04
    )
