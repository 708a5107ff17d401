"""The validation table: the standard metrics of a validation study, by model and group."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import batched, product
from typing import TYPE_CHECKING, Unpack

from calibrant._data import CalibrationData, OutcomesLike, RowOptions, add_row_options
from calibrant._data.censored import Censored
from calibrant._data.distances import L1
from calibrant._data.notions import CLASS_WISE, FULL_VECTOR, MULTI_LABEL, TOP_LABEL, Notion, NotionName, resolve_notion
from calibrant._data.validation import validate_grouped_models
from calibrant._inference.adapters import SubsampledPosterior, fit_posterior
from calibrant._inference.error import (
    InferenceConfig,
    compute_multiclass_errors,
    estimate_l1_error,
    estimate_summary_errors,
)
from calibrant._inference.estimate import Estimate
from calibrant._inference.result import CalibrationError, format_percentage_points
from calibrant._metrics.clinical import Agreement, estimate_agreement
from calibrant._metrics.discrimination import Performance, estimate_performance_metrics
from calibrant._reporting.blocks import (
    ReportSection,
    ReportTable,
    format_estimate,
    format_points_interval,
    format_score_interval,
)
from calibrant._statistics.sampling import N_FOLDS
from calibrant._summary.summary import DataSummary
from calibrant._summary.trials import build_subgroup_selector
from calibrant._utils import limits
from calibrant._utils.arrays import ArrayLike, Label, split_by_code
from calibrant._utils.text import format_latex_table, format_list, format_markdown_table
from calibrant._utils.threads import map_parallel, set_serial_blas

if TYPE_CHECKING:
    import polars as pl

type ValidationRows = dict[tuple[Label, Label], dict[str, Estimate | int]]

_COLUMN_TITLES = {
    "n": "Rows",
    "events": "Events",
    "calibration_error": "Error, points",
    "observed_expected": "O/E",
    "intercept": "Intercept",
    "slope": "Slope",
    "auroc": "AUROC",
    "brier": "Brier score",
    "skill": "Skill",
}
_NOTION_NOTES = {
    TOP_LABEL: " Every measure is top-label: of the confidence, where an event is a right answer.",
    CLASS_WISE: " The error is class-wise. AUROC is the mean over classes, and the Brier score is summed over them.",
    FULL_VECTOR: " The error and the Brier score are summed over classes, and AUROC is the mean over them.",
    MULTI_LABEL: " Every measure is multi-label: the mean over labels.",
}


def collect_validation_metrics(
    error: CalibrationError, performance: Performance, agreement: Agreement | None
) -> dict[str, Estimate | int]:
    """Return the metrics of one table row, in column order. Those that do not apply are omitted."""
    metrics: dict[str, Estimate | int] = {"n": performance.n}
    if performance.events is not None:
        metrics["events"] = performance.events
    metrics["calibration_error"] = Estimate(error.estimate, error.low, error.high)
    if agreement is not None:
        metrics["observed_expected"] = agreement.observed_expected
        metrics |= {"intercept": agreement.intercept, "slope": agreement.slope}
    return metrics | {"auroc": performance.auroc, "brier": performance.brier, "skill": performance.skill}


def _format_cell(name: str, value: Estimate | int, is_undecided: bool) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    if name == "calibration_error" and is_undecided:
        return f"too few rows (0 to {format_percentage_points(value.high)})"
    if name == "calibration_error":
        return format_points_interval(value)
    if name == "brier":
        return format_score_interval(value)
    return format_estimate(value, 3 if name in ("auroc", "skill") else 2)


@dataclass(frozen=True, repr=False)
class ValidationTable:
    """The result of `validation_table`: one row per model, each followed by one row per group.

    Attributes:
        rows: For each (model, group), the metrics as `Estimate`s or counts. The group None stands for all samples.
            `ClinicalPanel` defines the metrics.
        note: Footnote that defines the intervals and the skill score.
        undecided: Keys of the rows with too few samples to detect a calibration error or to rule out a severe one.
    """

    rows: dict[tuple[Label, Label], dict[str, Estimate | int]]
    note: str = ""
    undecided: frozenset[tuple[Label, Label]] = frozenset()

    @property
    def _has_groups(self) -> bool:
        return any(group is not None for _, group in self.rows)

    def with_note(self, sentence: str) -> ValidationTable:
        """Return a copy with `sentence` appended to the footnote."""
        return replace(self, note=f"{self.note} {sentence}")

    def to_frame(self) -> "pl.DataFrame":
        """Return a Polars table of numbers. A metric's interval is in the columns `NAME_low` and `NAME_high`."""
        import polars as pl

        records = []
        for (model, group), metrics in self.rows.items():
            record: dict[str, object] = {"model": str(model)}
            if self._has_groups:
                record["group"] = None if group is None else str(group)
            for name, value in metrics.items():
                if isinstance(value, int):
                    record[name] = value
                else:
                    record |= {name: value.estimate, f"{name}_low": value.low, f"{name}_high": value.high}
            records.append(record | {"enough_rows": (model, group) not in self.undecided})
        return pl.DataFrame(records, infer_schema_length=None)

    def format_rows(self) -> list[list[str]]:
        """Return the header and the rows as text."""
        n_key_columns = 2 if self._has_groups else 1
        titles = [_COLUMN_TITLES[name] for name in next(iter(self.rows.values()))]
        rows = [["Model", "Group"][:n_key_columns] + titles]
        for (model, group), metrics in self.rows.items():
            cells = [_format_cell(name, value, (model, group) in self.undecided) for name, value in metrics.items()]
            rows.append([str(model), "All" if group is None else str(group)][:n_key_columns] + cells)
        return rows

    def to_markdown(self) -> str:
        """Return a Markdown pipe table, followed by the footnote."""
        return format_markdown_table(self.format_rows(), self.note)

    def to_latex(self) -> str:
        """Return a LaTeX `tabular` environment that requires no package."""
        rows = self.format_rows()
        key_alignment = "ll" if self._has_groups else "l"
        return format_latex_table(rows, key_alignment.ljust(len(rows[0]), "r"), self.note)

    def to_transposed_tables(self, max_columns: int) -> list[ReportTable]:
        """Return tables with one row per metric and at most `max_columns` columns of values, for narrow displays."""
        header, *rows = self.format_rows()
        titles = header[2:] if self._has_groups else header[1:]
        if self._has_groups:
            has_one_model = len({model for model, _ in self.rows}) == 1
            rows = [[group if has_one_model else f"{model}: {group}", *cells] for model, group, *cells in rows]
        tables = []
        for batch in batched(rows, max_columns, strict=False):
            column_names, *metric_rows = zip(["", *titles], *batch, strict=True)
            tables.append(ReportTable(column_names, metric_rows))
        return tables

    def __repr__(self) -> str:
        from calibrant._reporting.terminal import render_text

        return render_text([ReportSection("", tables=[table]) for table in self.to_transposed_tables(3)], [self.note])

    def _repr_markdown_(self) -> str:
        return self.to_markdown()


def _estimate_subgroup_error(data: CalibrationData, notion: Notion, level: float, seed: int) -> CalibrationError:
    if notion.is_per_class:
        return estimate_summary_errors(DataSummary.from_data(data, seed), ["l1"], notion, level)[0]
    problem = notion.reduce(data)
    config = InferenceConfig(notion, level, data.sampling.n_observations, data.n_classes)
    if problem.is_binary:
        return estimate_l1_error(fit_posterior(problem, seed, N_FOLDS), config)
    return compute_multiclass_errors(SubsampledPosterior(problem, seed), [L1], config)[0]


@set_serial_blas()
def build_validation_table(
    models: Mapping[Label, CalibrationData],
    group_names: Mapping[int, Label],
    baseline: Label | None,
    notion: Notion,
    level: float,
    seed: int,
) -> ValidationTable:
    """Evaluate each model on all samples and on each group.

    Args:
        group_names: Name of each group code, in display order.
        baseline: Name of the reference model for the skill score; None for the base rate.
    """
    if baseline is not None and baseline not in models:
        raise ValueError(f"baseline must name one of the models ({format_list(list(models))}); got {baseline!r}.")
    codes = next(iter(models.values())).groups
    indices_by_code = {} if codes is None else split_by_code(codes)
    group_indices = {name: indices_by_code[code] for code, name in group_names.items() if code in indices_by_code}
    indices = {None: slice(None)} | group_indices
    selectors = {name: build_subgroup_selector(data) for name, data in models.items()}

    def evaluate_row(key: tuple[Label, Label]) -> tuple[dict[str, Estimate | int], bool]:
        model, group = key
        data = selectors[model](indices[group])
        baseline_data = None if baseline is None else models[baseline].take(indices[group])
        error = _estimate_subgroup_error(data, notion, level, seed)
        if notion == TOP_LABEL:
            data, baseline_data = data.top_label, baseline_data and baseline_data.top_label
        agreement = estimate_agreement(data, level) if data.is_binary else None
        performance = estimate_performance_metrics(data, level, baseline_data)
        return collect_validation_metrics(error, performance, agreement), not error.enough_rows

    keys = list(product(models, indices))
    results = dict(zip(keys, map_parallel(evaluate_row, keys), strict=True))
    rows = {key: metrics for key, (metrics, _) in results.items()}
    undecided = frozenset(key for key, (_, is_undecided) in results.items() if is_undecided)
    baseline_name = "the base rate" if baseline is None else baseline
    note = f"In brackets are {100 * level:g}% intervals. Skill is the Brier score's gain on {baseline_name}."
    return ValidationTable(rows, note + _NOTION_NOTES.get(notion, ""), undecided)


@add_row_options
def validation_table[Name: Label](
    probs: ArrayLike | Mapping[Name, ArrayLike],
    y: OutcomesLike,
    *,
    by: ArrayLike | None = None,
    baseline: Label | None = None,
    notion: NotionName = "full",
    confidence_level: float = 0.95,
    seed: int = 0,
    **options: Unpack[RowOptions],
) -> ValidationTable:
    """Tabulate sample size, events, calibration error, O/E, intercept, slope, AUROC, Brier score and skill.

    Multiclass input has no events, O/E, intercept or slope, unless `notion` is "top-label".

    Args:
        probs: Predictions of shape (n_samples,) or (n_samples, n_classes), or a dict of them by model name.
        y: Observed outcomes, shape (n_samples,).
        by: Group of each sample. Each group gets a row under each model.
        baseline: Name of the model that skill is measured against; by default, a constant prediction of the base rate.
        notion: Notion of the calibration error. With "top-label", every metric is computed from the confidence.
        confidence_level: Coverage of each interval.
        seed: Seed for the cross-validation folds and the posterior draws.

    Returns:
        A table that can be printed or exported with `to_frame`, `to_markdown` and `to_latex`.

    Examples:
        >>> import calibrant as cb
        >>> models = {"old": [0.5] * 200, "new": [0.1, 0.9] * 100}
        >>> cb.validation_table(models, [0, 1] * 100, baseline="old").to_frame()["skill"].round(2).to_list()
        [0.0, 0.96]
    """
    models, group_names, data = validate_grouped_models(probs, y, by, options, notion)
    level = limits.check_confidence_level(confidence_level)
    table = build_validation_table(models, group_names, baseline, resolve_notion(notion, data), level, seed)
    return table.with_note(y.describe()) if isinstance(y, Censored) else table
