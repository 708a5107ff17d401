"""The `report` function and the `Report` that it returns."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Unpack, get_args

from calibrant._data import CalibrationData, OutcomesLike, RowOptions, add_row_options
from calibrant._data.censored import Censored, check_uncensored
from calibrant._data.columns import check_alignment, factorize
from calibrant._data.features import FeaturesLike
from calibrant._data.notions import Notion, NotionName, resolve_notion
from calibrant._data.outcomes import get_outcome_columns
from calibrant._data.times import validate_times
from calibrant._data.validation import align_column, attach_input_features, validate_grouped_models
from calibrant._diagnostics.comparison import Comparison, compare_models
from calibrant._diagnostics.drift import estimate_serial_design_effect
from calibrant._reporting.assessment import Assessment, ReportConfig, build_assessment, get_binary_notion
from calibrant._reporting.blocks import ReportSection
from calibrant._reporting.schema import serialize_report
from calibrant._reporting.sections import build_comparison_sections, build_model_sections
from calibrant._reporting.verdict import StatusLevel, get_overall_status
from calibrant._summary.summary import DataSummary
from calibrant._utils import limits
from calibrant._utils.arrays import Array, ArrayLike, Label
from calibrant._utils.atomic import PathLike, write_text

# Subgroup tests use only this fraction of their error rate, because a rejection changes the overall status.
_SUBGROUP_ALPHA_FRACTION = 0.5


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """A calibration report on one or more models. Print it, display it in a notebook, or save it.

    Attributes:
        models: Each model's results, by name.
        comparison: The paired differences, if there are several models.
        title: Heading of the HTML page.
        notes: Remarks on how the input was interpreted.
        remedies: For each model, the code or command that recalibrates it.
    """

    models: dict[Label, Assessment]
    comparison: Comparison | None = None
    title: str = "Calibration report"
    notes: list[str] = field(default_factory=list)
    remedies: dict[Label, str] = field(default_factory=dict)

    @property
    def status(self) -> StatusLevel:
        """The worst status of any model: "calibrated", "undecided", "slight", "miscalibrated" or "severe".

        It includes the results for groups, time and segments.
        """
        statuses = [get_overall_status(assessment).status for assessment in self.models.values()]
        return max(statuses, key=get_args(StatusLevel).index)

    def build_sections(self, full: bool = True) -> list[ReportSection]:
        """Return all sections if `full`, and otherwise those of the one-screen summary."""
        if self.comparison is not None:
            return build_comparison_sections(self.models, self.comparison, self.remedies, full)
        ((name, assessment),) = self.models.items()
        return build_model_sections(name, assessment, self.remedies.get(name, ""), full)

    def to_text(self, *, full: bool = False) -> str:
        """Return the summary that `print` shows: status, location of the error and advice. `full` adds every metric."""
        from calibrant._reporting.terminal import render_text

        notes = self.notes if full else [*self.notes, "to_text(full=True) has every measure."]
        return render_text(self.build_sections(full), notes)

    def to_dict(self) -> dict[str, Any]:
        """Return the results as JSON values. With several models, the top level is the first's, except `status`."""
        return serialize_report(self.models, self.comparison, self.status, self.notes)

    def to_json(self) -> str:
        """Return `to_dict()` as JSON text."""
        return json.dumps(self.to_dict(), indent=2, allow_nan=False)

    def to_html(self) -> str:
        """Return a self-contained HTML page."""
        from calibrant._reporting.page import render_html

        return render_html(self.title, self.build_sections(), self.notes)

    def save(self, path: PathLike) -> None:
        """Write the HTML page or the JSON, according to the extension of `path`: .html, .htm or .json."""
        write_text(path, self.to_json() if get_report_format(path) == ".json" else self.to_html())

    def _repr_html_(self) -> str:
        from calibrant._reporting.page import wrap_in_iframe

        return wrap_in_iframe(self.to_html())

    def __repr__(self) -> str:
        return self.to_text()


def get_report_format(path: PathLike) -> str:
    """Return the lowercase extension of `path`, or raise ValueError if a report cannot be saved in that format."""
    return limits.check_choice(Path(path).suffix.lower(), "A report's extension", (".html", ".htm", ".json"))


def _add_serial_design_effect(summary: DataSummary, notion: Notion, times: Array) -> DataSummary:
    if summary.is_multi_label:
        binary_data = summary.sample.pooled_binary
        times = times[binary_data.provenance.input_indices]
    else:
        binary_data = get_binary_notion(notion).reduce(summary.sample)
    design_effect = estimate_serial_design_effect(binary_data, times, summary.seed)
    return summary if design_effect == 1 else replace(summary, serial_design_effect=design_effect)


def build_report(summaries: Mapping[Label, DataSummary], config: ReportConfig) -> Report:
    """Assess and compare the models. The error rate is split equally among the families of comparisons."""
    if (times := config.times) is not None:
        summaries = {
            name: _add_serial_design_effect(summary, config.notion, times) for name, summary in summaries.items()
        }
    has_comparison = len(summaries) > 1
    n_subgroup_analyses = sum([bool(config.group_names), bool(config.features), times is not None])
    n_families = len(summaries) * n_subgroup_analyses + int(has_comparison)
    alpha = (1 - config.level) / max(1, n_families)
    subgroup_alpha = _SUBGROUP_ALPHA_FRACTION * alpha
    assessments = {name: build_assessment(summary, config, subgroup_alpha) for name, summary in summaries.items()}
    if not has_comparison:
        return Report(assessments)
    errors = {name: assessment.error for name, assessment in assessments.items()}
    return Report(assessments, compare_models(summaries, errors, "l1", config.notion, alpha))


def _validate_grades(grades: ArrayLike, data: CalibrationData, notion: NotionName) -> tuple[list[Label], Array]:
    """Return the grade names, and the grade code of each sample."""
    n_classes = data.n_classes
    if not data.is_binary or notion == "top-label":
        raise ValueError(f'grades requires a binary risk and notion="full"; got {n_classes} classes and {notion!r}.')
    names, codes = factorize(align_column(grades, "grades", data), "grade")
    limits.check_limit(len(names), limits.MAX_GROUPS, "grades")
    return names, codes


def _format_fit_code(
    data: CalibrationData, options: RowOptions, seed: int, has_features: bool, has_groups: bool
) -> str:
    """Return the Python statement that fits the calibrator that the report evaluated."""
    init_args = ["logits=True"] if data.logits else []
    if options.get("classes") is not None:
        init_args.append(f"classes={data.class_names!r}")
    if data.is_multi_label:
        init_args.append('notion="multi-label"')
    if seed:
        init_args.append(f"seed={seed}")
    fit_args = ["probs", "y.within(by)" if data.sampling.is_censored and has_groups else "y"]
    fit_args += [f"{name}={name}" for name in ("sample_weight", "clusters") if options.get(name) is not None]
    if (ignore_label := options.get("ignore_label")) is not None:
        fit_args.append(f"ignore_label={ignore_label!r}")
    if (class_axis := options.get("class_axis")) is not None:
        fit_args.append(f"class_axis={class_axis}")
    if has_features:
        fit_args.append("features=features")
    return f"calibrator = calibrant.Calibrator({', '.join(init_args)}).fit({', '.join(fit_args)})"


@add_row_options
def report[Name: Label](
    probs: ArrayLike | Mapping[Name, ArrayLike],
    y: OutcomesLike,
    *,
    by: ArrayLike | None = None,
    time: ArrayLike | None = None,
    features: FeaturesLike | None = None,
    grades: ArrayLike | None = None,
    title: str = "Calibration report",
    notion: NotionName = "full",
    confidence_level: float = 0.95,
    seed: int = 0,
    **options: Unpack[RowOptions],
) -> Report:
    """Report whether the probabilities are calibrated, where they are not, and whether recalibration would help.

    Args:
        probs: Predictions of shape (n_samples,) or (n_samples, n_classes), or a dict of them by model name.
        y: Observed outcomes, shape (n_samples,).
        by: Group of each sample.
        time: Date or number for each sample, to test for changes over time.
        features: Data frame or array with one row per sample, to search for miscalibrated segments.
        grades: For binary predictions, the rating grade of each sample.
        title: Heading of the HTML page.
        notion: Notion of the status and the primary error: "full", "top-label", "class-wise" or "multi-label".
        confidence_level: Coverage of the intervals, and 1 minus the significance level of the tests.
        seed: Seed for the cross-validation folds, the resampling and the posterior draws.

    Returns:
        A report that can be printed, or saved as HTML or JSON.

    Examples:
        >>> import calibrant as cb
        >>> print(str(cb.report([0.9] * 1000, [0, 1] * 500)).splitlines()[0])
        Badly miscalibrated
    """
    limits.check_choice(notion, "notion", get_args(NotionName))
    level = limits.check_confidence_level(confidence_level)
    if time is not None:
        check_uncensored(y, "A report over time", "Pass the periods that have enough follow-up as by.")
    model_probs = probs.values() if isinstance(probs, Mapping) else [probs]
    check_alignment(*model_probs, *get_outcome_columns(y), by, time, features, grades)
    models, group_names, data = validate_grouped_models(probs, y, by, options, notion)
    config = ReportConfig(
        notion=resolve_notion(notion, data, fits_model=False),
        level=level,
        group_names=group_names,
        times=None if time is None else validate_times(align_column(time, "time", data)),
        features=attach_input_features(features, data).features,
        grades=None if grades is None else _validate_grades(grades, data, notion),
    )
    binary_notion = get_binary_notion(config.notion)
    summaries = {name: DataSummary.from_data(model_data, seed, binary_notion) for name, model_data in models.items()}
    fit_code = _format_fit_code(data, options, seed, has_features=features is not None, has_groups=by is not None)
    notes = [y.describe()] if isinstance(y, Censored) else []
    return replace(build_report(summaries, config), title=title, notes=notes, remedies=dict.fromkeys(models, fit_code))
