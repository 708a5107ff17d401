"""Detection of clustered, aggregated and censored rows, and inference of the status codes of censored outcomes.

Treating such rows as independent, complete observations would give incorrect estimates or intervals, so each check
raises `AmbiguousInputError` for the user to confirm the design. Name patterns match `to_column_key(name)`.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations, islice

import numpy as np

from calibrant._data.columns import to_label_key
from calibrant._data.validation import has_count_weights
from calibrant._io.ambiguity import AmbiguousInputError, Interpretation
from calibrant._io.inference.columns import PredictionColumns
from calibrant._io.inference.preview import MIN_SIGNIFICANT_Z, compute_association_z
from calibrant._io.labels import MISSING_CODE
from calibrant._io.table import to_column_key
from calibrant._maps.input_spec import InputSpec
from calibrant._utils.arrays import TINY, Array
from calibrant._utils.text import format_list

_MIN_CLUSTERS = 8
_MIN_DESIGN_EFFECT = 3
_MAX_PAIRED_COLUMNS = 8  # Bounds the quadratic search for a cluster key of two columns.
_MAX_CLUSTER_FRACTION = 0.2  # A larger fraction of the rows with one outcome indicates a subclass or a reason code.

_TIME_UNIT_PATTERN = r"(time|duration|days?|weeks?|months?|years?|yrs)"
_TIME_PATTERN = re.compile(
    rf"{_TIME_UNIT_PATTERN}|fol|surv|^t([t2]|$)|^(fu|os|dfs|pfs|rfs|efs|aval|stop|exit|end|tenure)($|[_.])"
)
_FOLLOW_UP_PATTERN = re.compile(
    rf"^(fu|surv(ival)?|os|dfs|pfs|rfs|efs|cens\w*)[_.]?{_TIME_UNIT_PATTERN}|follow.?up|last.?(contact|seen)|"
    rf"{_TIME_UNIT_PATTERN}_to_|^tte$"
)
_EVENT_PATTERN = re.compile(r"(.*[_.])?(event|death|dead|died|recur(rence)?|relapse|default|delta)|e")
_NO_EVENT_PATTERN = re.compile(r"cens|cnsr|alive|surviv|_free")
_SURVIVAL_PATTERN = re.compile(r"surv|alive|_free")
_CENSORED_LABELS = "censored", "alive"
_MAX_STATUS_INTERPRETATIONS = 20
_MIN_DISTINCT_DURATIONS = 5
_MAX_DURATION = 1e5  # Larger numbers are timestamps.
# A column may be a follow-up time if its partial correlation with the event is below a threshold. The index is the
# number of suggestive names among that column and the outcome column.
_CORRELATION_THRESHOLDS = -0.4, -0.15, 0.0


def _find_cluster_keys(predictions: PredictionColumns, codes: Array, has_long_runs: bool) -> list[tuple[str, ...]]:
    """Return the columns, or pairs of columns, that best explain a dependence among the outcomes.

    Args:
        codes: Non-negative class index of each row, shape (n_rows,).
        has_long_runs: Whether consecutive rows tend to have equal outcomes. If not, the outcome must be constant
            within each cluster.
    """
    spec, frame = predictions.spec, predictions.preview.frame
    class_counts = np.bincount(codes)
    modal_class = class_counts.argmax()
    modal_probs = np.nan_to_num(predictions.compute_probs(predictions.has_class_scores))[:, modal_class]
    residuals = (codes == modal_class) - modal_probs
    residuals -= residuals.mean()

    max_clusters = len(codes) / 3
    names = list(dict.fromkeys([*spec.by, *spec.features, *predictions.unused_columns]))
    names = [name for name in names if not frame[name].dtype.is_nested()]
    if has_long_runs:
        names = [name for name in names if 1 < frame[name].rle().len() <= max_clusters]
        candidates = [*combinations(names, 1), *combinations(names[:_MAX_PAIRED_COLUMNS], 2)]
    else:
        candidates = [(name,) for name in names if 2 * len(class_counts) < frame[name].n_unique() <= max_clusters]

    within_variances = {}
    for key in candidates:
        row_hashes = frame.select(key).hash_rows().to_numpy()
        _, clusters, sizes = np.unique(row_hashes, return_inverse=True, return_counts=True)
        within_variance = np.var(codes - (np.bincount(clusters, codes) / sizes)[clusters])
        design_effect = np.square(np.bincount(clusters, residuals)).sum() / (residuals @ residuals + TINY)
        is_outcome_id = within_variance == 0 and sizes.max() <= _MAX_CLUSTER_FRACTION * len(codes) and np.ptp(codes) > 0
        if len(sizes) >= _MIN_CLUSTERS and design_effect >= _MIN_DESIGN_EFFECT and (has_long_runs or is_outcome_id):
            within_variances[key] = within_variance
    best = [key for key, variance in within_variances.items() if variance <= min(within_variances.values()) + 0.01]
    # Omit a pair if one of its columns suffices.
    return [key for key in best if len(key) == 1 or not any((name,) in best for name in key)]


def check_undeclared_clusters(predictions: PredictionColumns) -> None:
    """Raise if the outcome is constant per value of a column, or has long runs that one or two columns explain."""
    spec = predictions.spec
    if len(spec.label) > 1 or spec.pred or (codes := predictions.encode_outcomes(spec.label[0])) is None:
        return
    codes = codes.clip(0)
    class_fractions = np.bincount(codes) / len(codes)
    n_runs = 1 + np.count_nonzero(np.diff(codes))
    # Independent outcomes have about n * (1 - sum(p ** 2)) runs. Very few runs only indicate a file sorted by label.
    has_long_runs = 2 * len(class_fractions) < n_runs <= len(codes) / 3 * (1 - class_fractions @ class_fractions)
    if keys := _find_cluster_keys(predictions, codes, bool(has_long_runs)):
        template = "rows with the same {} are related"
        choices = [Interpretation(template.format(format_list(key)), {"cluster": key}) for key in keys]
        pattern = f"come in {n_runs:,} long runs" if has_long_runs else f"are constant for each {format_list(keys[0])}"
        message = f"The outcomes in {spec.label[0]!r} {pattern}. Do several rows predict one outcome?"
        independent = Interpretation("the rows are independent", {"independent": True})
        raise AmbiguousInputError(message, [*choices[:5], independent])


def check_undeclared_counts(predictions: PredictionColumns) -> None:
    """Raise if an unused column looks like frequency weights."""
    preview, spec = predictions.preview, predictions.spec
    scores = np.nan_to_num(preview.stack_numbers(spec.prob))
    _, codes = np.unique(preview.get_label_keys(spec.label[0]), return_inverse=True)
    for name in predictions.unused_columns:
        counts = preview.get_finite_values(name)
        is_row_id = (np.diff(counts) > 0).all()
        if len(counts) == len(codes) and not is_row_id and has_count_weights(scores, codes, counts):
            aggregated = Interpretation("it does", {"trials": name})
            # Specifying both columns disables this check.
            individual = Interpretation("it does not", {"prob": spec.prob, "label": spec.label})
            message = f"Does {name!r} say how many rows each line stands for?"
            raise AmbiguousInputError(message, [aggregated, individual])


def _compute_partial_correlation(x: Array, y: Array, control: Array) -> float:
    """Return the correlation of the residuals of `x` and `y` after linear regression on `control`."""
    design = np.column_stack([np.ones(len(control)), control])
    x, y = (values - design @ np.linalg.lstsq(design, values)[0] for values in (x, y))
    return float(x @ y / np.sqrt((x @ x) * (y @ y) + 1e-12))


def _is_follow_up_candidate(predictions: PredictionColumns, name: str) -> bool:
    """Return whether a column is named like a follow-up time, or has smaller values in the rows with an event."""
    preview = predictions.preview
    (label,) = predictions.spec.label
    key, label_key = to_column_key(name), to_column_key(label)
    is_censoring_indicator = bool(_NO_EVENT_PATTERN.search(label_key))
    has_status_name = is_censoring_indicator or bool(_EVENT_PATTERN.fullmatch(label_key)) or "stat" in label_key
    has_follow_up_name = bool(_FOLLOW_UP_PATTERN.search(key))
    has_time_name = bool(_TIME_PATTERN.search(key)) and not re.search(r"(^|[_.])age", key)

    times = preview.get_numbers(name)[:, 0]
    scores = predictions.compute_probs()[:, 1]
    is_valid = np.isfinite(times + scores)
    if not is_valid.any():  # The column may hold dates.
        return has_follow_up_name and has_status_name and len(preview.get_labels(name)) >= _MIN_DISTINCT_DURATIONS
    distinct, ranks = np.unique(times[is_valid], return_inverse=True)
    if len(distinct) < _MIN_DISTINCT_DURATIONS or distinct[0] < 0 or distinct[-1] > _MAX_DURATION:
        return False
    is_time_axis = name == predictions.spec.time or bool((np.diff(ranks) >= 0).all())
    if has_follow_up_name or (has_status_name and not is_time_axis and re.fullmatch(f"{_TIME_UNIT_PATTERN}|t", key)):
        return True
    if is_time_axis and not has_status_name:
        return False

    if preview.is_yes_no(label):
        events = [preview.encode_labels(label) == (0 if is_censoring_indicator else 1)]
    else:
        events = [preview.get_label_keys(label) == status for status in sorted(preview.get_labels(label))[:5]]
    controls = [scores[is_valid]]
    if has_time_name and has_status_name:  # Then an association suffices even if the scores explain it.
        controls.append(np.zeros(len(ranks)))
    min_z = MIN_SIGNIFICANT_Z if has_time_name else 2 * MIN_SIGNIFICANT_Z
    threshold = min(_CORRELATION_THRESHOLDS[has_time_name + has_status_name], -min_z / len(ranks) ** 0.5)
    pairs = ((event[is_valid], control) for event in events for control in controls)
    return any(_compute_partial_correlation(ranks, event, control) < threshold for event, control in pairs)


def check_undeclared_censoring(predictions: PredictionColumns) -> None:
    """Raise if a column may be a follow-up time, because censored rows would otherwise count as non-events."""
    spec = predictions.spec
    for name in [*predictions.unused_columns, *filter(None, [spec.time])]:
        if _is_follow_up_candidate(predictions, name):
            instruction = "Replace T by the time that the risks are for."
            if not len(predictions.preview.get_finite_values(name)):
                instruction = f"First replace its dates by durations. {instruction}"
            censored = Interpretation(f"{name!r} is a follow-up time", {"duration": name, "horizon": "T"}, instruction)
            message = f"Is {name!r} a follow-up time, so that some rows of {spec.label[0]!r} are censored?"
            raise AmbiguousInputError(message, [censored, Interpretation("no row is censored", {"no_censoring": True})])


def _iter_status_roles(spec: InputSpec, statuses: list[str]) -> Iterator[Interpretation]:
    """Yield each partition of `statuses` into the cause, censoring values and competing events that `spec` allows."""
    has_integer_codes = "0" in statuses and all(map(str.isdecimal, statuses))
    conventional = ("0",) if has_integer_codes else _CENSORED_LABELS
    known_censored = spec.censored or [name for name in statuses if to_label_key(name) in conventional]
    known_censored = [name for name in known_censored if to_label_key(name) != to_label_key(spec.cause)]
    undecided = [name for name in statuses if to_label_key(name) not in map(to_label_key, known_censored)]
    for cause in [spec.cause] if spec.cause else undecided:
        remaining = [name for name in undecided if to_label_key(name) != to_label_key(cause)]
        max_added = 0 if spec.censored or (has_integer_codes and known_censored) else len(remaining)
        for added in (subset for size in range(max_added, -1, -1) for subset in combinations(remaining[:8], size)):
            if censored := (*known_censored, *added):
                description = f"the event is {cause!r}, censored is {format_list(censored)}"
                if competing := [name for name in remaining if name not in added]:
                    description += f", and competing is {format_list(competing)}"
                yield Interpretation(description, {"cause": cause, "censored": censored})


def _assign_status_roles(predictions: PredictionColumns) -> InputSpec:
    """Return the spec with `cause` and `censored`, or raise `AmbiguousInputError` if it does not determine both."""
    preview, spec = predictions.preview, predictions.spec
    (label,) = spec.label
    labels = preview.get_labels(label)
    # A value of --censored is a comma-separated list, unless it is itself a label.
    name_lists = [[value] if to_label_key(value) in labels else value.split(",") for value in spec.censored]
    spec = replace(spec, censored=tuple(name for names in name_lists for name in names))
    if spec.cause and spec.censored:
        if to_label_key(spec.cause) in map(to_label_key, spec.censored):
            raise ValueError(f"{spec.cause!r} cannot be both --cause and --censored.")
        return replace(spec, has_competing_events=True)
    if spec.cause and labels <= {to_label_key(spec.cause)}:  # The preview has no censored row.
        return spec
    statuses = [preview.get_cell_text(label, status) for status in sorted(labels)]
    choices = list(islice(_iter_status_roles(spec, statuses), _MAX_STATUS_INTERPRETATIONS))
    if len(choices) == 1:
        changes = choices[0].changes
        is_conventional = to_label_key(changes["censored"][0]) in ("0", *_CENSORED_LABELS)
        if spec.censored or (spec.cause and is_conventional):
            return replace(spec, has_competing_events=changes["censored"] == ("0",) and not spec.censored, **changes)
    raise AmbiguousInputError(f"What does each of {format_list(statuses, 8)} mean in {label!r}?", choices)


def infer_status_roles(predictions: PredictionColumns) -> InputSpec:
    """Complete the spec of censored outcomes with the role of each status.

    Raises:
        AmbiguousInputError: The event's status is unclear, or the scores may be survival probabilities.
    """
    preview, spec = predictions.preview, predictions.spec
    (label,) = spec.label
    if spec.positive is None and (spec.cause or spec.censored or not preview.is_yes_no(label)):
        spec = _assign_status_roles(predictions)

    # Higher risks should be associated with shorter follow-up times and with events.
    probs = predictions.compute_event_probs()
    times = preview.get_numbers(spec.duration)[:, 0]
    is_short = np.where(np.isnan(times), MISSING_CODE, times < np.median(np.nan_to_num(times)))
    increases_with_time = compute_association_z(probs, is_short) < -MIN_SIGNIFICANT_Z
    event = spec.cause or spec.positive
    is_event = preview.get_label_keys(label) == to_label_key(event) if event else preview.encode_labels(label) == 1
    event_z = compute_association_z(probs, is_event.astype(int))

    label_key = to_column_key(label)
    marks_event = _EVENT_PATTERN.fullmatch(label_key) or (event_z > MIN_SIGNIFICANT_Z and not increases_with_time)
    if not event and (_NO_EVENT_PATTERN.search(label_key) or not marks_event):
        choices = [Interpretation(f"{value} marks the event", {"positive": value}) for value in ("1", "0")]
        raise AmbiguousInputError(f"Which value of {label!r} marks the event, and which a censored row?", choices)
    has_survival_name = any(_SURVIVAL_PATTERN.search(to_column_key(name)) for name in spec.prob)
    is_reversed = event_z < -MIN_SIGNIFICANT_Z or (increases_with_time and event_z < MIN_SIGNIFICANT_Z)
    if spec.survival is None and (has_survival_name or is_reversed):
        message = f"Is {format_list(spec.prob)} the probability of surviving to the horizon, or the risk of the event?"
        survival = Interpretation("a survival probability", {"survival": True})
        raise AmbiguousInputError(message, [survival, Interpretation("a risk", {"survival": False})])
    return spec
