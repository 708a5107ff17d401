"""Measure each estimator's error on a corpus, averaged over seeds. Each seed gives three label draws.

    python benchmarks/accuracy.py CORPUS OUTPUT_DIRECTORY [SEED...]

The KDE estimators take quadratic time and are skipped. So is a seed that already has results.
"""

import subprocess
import sys
from pathlib import Path

import polars as pl

import calibrant as cb
from calibrant._bench.outputs import format_markdown, load_results, summarize_accuracy, summarize_model_ranking


def run_experiment(corpus, output_directory, seed):
    if not (output_directory / "tables").exists():
        steps = ["--step", "experiment2", "--step", "outputs", "--min-cal-rows", "0"]
        steps += [f"--method={name}" for name in cb.estimators if "KDE" not in name]
        command = [sys.executable, "-m", "calibrant", "bench", corpus, "-o", output_directory, "--seed", seed, *steps]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return load_results(output_directory, "experiment2").with_columns(pl.col("draw") + f" of seed {seed}")


def main(corpus, output_directory, *seeds):
    results = pl.concat([run_experiment(corpus, Path(output_directory) / seed, seed) for seed in seeds or ("0", "1")])
    accuracy, ranking = summarize_accuracy(results), summarize_model_ranking(results)
    for frame, column in (
        (accuracy, "nmae"),
        (accuracy, "overestimated"),
        (accuracy, "recovered"),
        (ranking, "spearman"),
    ):
        panels = frame.with_columns(panel=pl.col("modality") + " " + pl.col("metric"))
        print(column, format_markdown(panels.pivot("panel", index="method", values=column).sort("binary l1")), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
