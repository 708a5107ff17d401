"""The V-ECE paper's statistics, tables and figures, computed from the experiments' CSV files."""

from pathlib import Path

import polars as pl
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from calibrant._bench.corpus import TASK_TYPES
from calibrant._bench.experiments import EXPERIMENT_METHODS, EXPERIMENT_METRICS, N_LABEL_DRAWS, PRIMARY_METRICS
from calibrant._metrics.estimators import ESTIMATOR_FAMILIES, estimators
from calibrant._plotting.style import COLORS
from calibrant._utils.atomic import replace_atomically, write_text
from calibrant._utils.text import format_latex_table, format_markdown_table

_TASK_COLUMNS = ["modality", "dataset", "model"]
_METHOD_COLUMNS = ["modality", "metric", "method"]
_MIN_RANKED_ERROR = 1e-3


def load_results(directory: Path, experiment: str) -> pl.DataFrame | None:
    """Return one row per method, classifier, metric and label draw, or None if `experiment` has no results.

    Classifiers on which some method did not run are dropped, so that all methods are compared on the same ones.
    """
    frames, has_draws = [], experiment == "experiment2"
    for task_type in TASK_TYPES:
        for method in EXPERIMENT_METHODS[experiment]:
            if not (path := directory / experiment / task_type / f"{method}.csv").exists():
                continue
            frame = pl.read_csv(path, infer_schema=False, glob=False)
            for metric in (metric for metric in EXPERIMENT_METRICS if (task_type, metric) != ("binary", "l2")):
                for suffix in [f"_draw{draw}" for draw in range(N_LABEL_DRAWS)] if has_draws else [""]:
                    columns = {"estimate": f"{method}_{metric}{suffix}", "seconds": f"seconds{suffix}"}
                    if has_draws:
                        columns["truth"] = f"truth_{metric}"
                    if columns["estimate"] in frame.columns:
                        keys = {"modality": task_type, "method": method, "metric": metric, "draw": suffix}
                        literals = {name: pl.lit(value) for name, value in keys.items()}
                        numbers = {name: pl.col(column).cast(pl.Float64) for name, column in columns.items()}
                        frames.append(frame.select("dataset", "model", **literals, **numbers))
    methods = pl.col("method").n_unique()
    return pl.concat(frames).filter(methods.over(_TASK_COLUMNS) == methods.over("modality")) if frames else None


def rank_recalibrators(results: pl.DataFrame) -> pl.DataFrame:
    """Return each recalibrator's mean rank in experiment 1 (1 is best), over the miscalibrated classifiers."""
    primary_estimate = pl.col("estimate").filter(pl.col("metric") == pl.col("modality").replace_strict(PRIMARY_METRICS))
    selected = results.filter(primary_estimate.max().over(_TASK_COLUMNS) >= _MIN_RANKED_ERROR)
    ranked = selected.with_columns(rank=pl.col("estimate").rank(descending=True).over(*_TASK_COLUMNS, "metric"))
    means = ranked.group_by(_METHOD_COLUMNS).agg(pl.col("rank", "estimate", "seconds").mean(), classifiers=pl.len())
    return means.sort("modality", "metric", "rank", "method")


def summarize_accuracy(results: pl.DataFrame) -> pl.DataFrame:
    """Return each estimator's error against the truth in experiment 2. Rates are in percent."""
    error = (pl.col("estimate") - pl.col("truth")).abs()
    ratio = (pl.col("estimate") / pl.col("truth")).filter(pl.col("truth") > 0)
    scored = results.with_columns(
        error=error, normalised=(error / error.max().over(*_TASK_COLUMNS, "metric", "draw")).fill_nan(0)
    )
    return (
        scored.group_by(_METHOD_COLUMNS)
        .agg(
            nmae=100 * pl.col("error").sum() / pl.col("truth").sum(),
            normalised_error=pl.col("normalised").mean(),
            overestimated=100 * (pl.col("estimate") > pl.col("truth")).mean(),
            recovered=100 * pl.col("estimate").sum() / pl.col("truth").sum(),
            ratio_low=ratio.quantile(0.25),
            ratio=ratio.median(),
            ratio_high=ratio.quantile(0.75),
            seconds=pl.col("seconds").mean(),
        )
        .sort("modality", "metric", "nmae", "method")
    )


def summarize_model_ranking(results: pl.DataFrame) -> pl.DataFrame:
    """Return how well each estimator ranks the models of a data set in experiment 2. A tied pair counts half."""
    run_columns = [*_METHOD_COLUMNS, "dataset", "draw"]
    comparable = results.filter(pl.len().over(run_columns) > 1)
    estimated_order, true_order = ((pl.col(name) - pl.col(f"{name}_right")).sign() for name in ("estimate", "truth"))
    agreement = estimated_order * true_order
    pairs = (
        comparable.join(comparable, on=run_columns)
        .filter(pl.col("model") < pl.col("model_right"))
        .group_by(run_columns)
        .agg(pairs=50 + 50 * agreement.mean())
    )
    is_selected = pl.col("estimate") == pl.col("estimate").min()
    orders = comparable.group_by(run_columns).agg(
        spearman=pl.corr("estimate", "truth", method="spearman").fill_nan(0),
        best_found=100 * (is_selected & (pl.col("truth") == pl.col("truth").min())).sum() / is_selected.sum(),
    )
    measures = pl.col("spearman", "pairs", "best_found").mean()
    by_dataset = orders.join(pairs, on=run_columns).group_by(*_METHOD_COLUMNS, "dataset").agg(measures)
    return by_dataset.group_by(_METHOD_COLUMNS).agg(measures).sort("modality", "metric", -pl.col("spearman"), "method")


_FAMILY_COLORS = dict(zip(ESTIMATOR_FAMILIES, (COLORS[4], COLORS[3], COLORS[5], COLORS[0]), strict=True))
_METRIC_NAMES = {"l1": "L1", "l2": "L2", "brier": "squared"}


def _format_cells(frame: pl.DataFrame) -> list[list[str]]:
    def format_value(value: object) -> str:
        if not isinstance(value, float):
            return "" if value is None else str(value)
        return f"{value:.1f}" if abs(value) >= 10 else f"{value:.3g}"

    return [[name.replace("_", " ") for name in frame.columns], *([*map(format_value, row)] for row in frame.rows())]


def format_markdown(frame: pl.DataFrame) -> str:
    return format_markdown_table(_format_cells(frame))


def format_latex(frame: pl.DataFrame) -> str:
    return format_latex_table(
        _format_cells(frame), "".join("r" if dtype.is_numeric() else "l" for dtype in frame.dtypes)
    )


def write_csv(path: Path, frame: pl.DataFrame) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, frame.write_csv())


def write_tables(directory: Path, name: str, frame: pl.DataFrame) -> None:
    write_csv(directory / "tables" / f"{name}.csv", frame)
    write_text(directory / "tables" / f"{name}.md", format_markdown(frame))
    write_text(directory / "tables" / f"{name}.tex", format_latex(frame))


def _write_figure(
    directory: Path, name: str, frame: pl.DataFrame, column: str, label: str, by_family: bool = True
) -> None:
    """Plot `column` for each method, with one panel per task type and metric, as PDF and PNG."""
    if frame.is_empty():
        return
    panels = frame.partition_by("modality", "metric", as_dict=True)
    n_methods = max(map(len, panels.values()))
    figure = Figure((3.5 * len(panels) + 0.5, 1.6 + 0.22 * n_methods), layout="constrained")
    axes = figure.subplots(1, len(panels), squeeze=False)[0]
    for ax, ((task_type, metric), panel) in zip(axes, panels.items(), strict=True):
        methods, values = panel["method"].to_list(), panel[column].to_numpy()
        families = [
            estimators[method].family if by_family else ESTIMATOR_FAMILIES[3 if method == "Calibrant" else 2]
            for method in methods
        ]
        colors = [_FAMILY_COLORS[family] for family in families]
        if column == "ratio":
            low, high = panel["ratio_low"].clip(1e-2), panel["ratio_high"].clip(1e-2)
            ax.hlines(methods, low, high, colors=colors, linewidth=4, alpha=0.6)
            ax.scatter(values.clip(1e-2), methods, color=colors, zorder=3)
            ax.axvline(1, color="black", linewidth=0.8)
            ax.set(xscale="log", xlim=(0.007, 30))
            ax.xaxis.set_major_formatter("{x:g}")
            ax.xaxis.set_minor_formatter("")
        else:
            ax.bar_label(ax.barh(methods, values, color=colors), fmt="%.2f", padding=2, fontsize="small")
            ax.margins(x=0.2)
        ax.set(title=f"{task_type}, {_METRIC_NAMES[metric]}", xlabel=label, ylim=(n_methods - 0.4, -0.6))
        ax.spines[["top", "right"]].set_visible(False)
    if by_family:
        handles = [Patch(color=color, label=family) for family, color in _FAMILY_COLORS.items()]
        figure.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False)
    (directory / "figures").mkdir(exist_ok=True)
    for suffix in ("pdf", "png"):
        with replace_atomically(directory / "figures" / f"{name}.{suffix}") as temporary_path:
            figure.savefig(temporary_path, dpi=130)


def write_outputs(directory: Path) -> str:
    """Write the tables and figures for the results in `directory`, and return the main table as Markdown."""
    main_table = ""
    if (results := load_results(directory, "experiment1")) is not None:
        ranks = rank_recalibrators(results)
        write_tables(directory, "calibration_error_ranks", ranks)
        _write_figure(
            directory, "calibration_error_ranks", ranks, "rank", "Mean rank (1 recovers the most)", by_family=False
        )
        main_table = format_markdown(ranks)
    if (results := load_results(directory, "experiment2")) is not None:
        accuracy, ranking = summarize_accuracy(results), summarize_model_ranking(results)
        write_tables(directory, "ce_estimator_accuracy", accuracy)
        write_tables(directory, "ce_estimator_model_ranking", ranking)
        ordered = accuracy.sort("modality", "metric", "normalised_error")
        _write_figure(directory, "ce_estimator_accuracy", ordered, "normalised_error", "Normalised absolute error")
        _write_figure(directory, "ce_estimator_ratios", accuracy, "ratio", "Estimate / truth (median, quartiles)")
        _write_figure(
            directory, "ce_estimator_model_ranking", ranking, "spearman", "Spearman correlation with the truth"
        )
        main_table = format_markdown(
            accuracy.select("modality", "metric", "method", "nmae", "overestimated", "seconds")
        )
    return main_table
