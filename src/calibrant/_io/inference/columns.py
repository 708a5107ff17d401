"""Inference of the prediction columns and the outcome columns, from their names and values.

A column is selected only if no other column is a plausible alternative. Name patterns match `to_column_key(name)`.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations

import numpy as np
import polars as pl

from calibrant._data.columns import iter_class_name_candidates, match_names, parse_class_names, to_label_key
from calibrant._io.ambiguity import AmbiguousInputError, Interpretation
from calibrant._io.inference.preview import (
    MIN_ASSOCIATION_EVENTS,
    MIN_SIGNIFICANT_Z,
    TablePreview,
    compute_association_z,
    is_predicted_class,
)
from calibrant._io.labels import YES_NO_CODES, encode_events
from calibrant._io.table import to_column_key
from calibrant._kernels.logistic import sigmoid, softmax
from calibrant._maps.input_spec import InputSpec, as_probabilities
from calibrant._utils.arrays import Array, to_two_columns
from calibrant._utils.text import format_list

_LABEL_PATTERN = re.compile(
    r"y|(y_?)?(true|test|obs|actual)|((true|actual|gold|observed|real)_?)?(labels?|class|targets?|outcome|y)|"
    r"observed|(ground_)?truth|gold|event|result|(is_)?correct"
)
_PREDICTED_PATTERN = re.compile(r"(y_?)?(pred|predicted|prediction|hat)(_?(label|class|answer))?")
_PROBABILITY_PATTERN = re.compile(r"((y|pred|predicted)_?)?(probs?|proba|probability|probabilities|confidence|logits?)")
_SCORE_PREFIX_PATTERN = re.compile(r"prob|conf|logit|odds|log_?prob")
_SCORE_WORD_PATTERN = re.compile(
    rf"(^|[_.])((p\d*|y_?hat|risk|values)($|[_.])|score|pred|forecast|{_SCORE_PREFIX_PATTERN.pattern})"
)
# Another column could also be the outcome if its association z-score is at least this fraction of the candidate's.
_MIN_ALTERNATIVE_Z_RATIO = 0.7
_MAX_SUGGESTED_SCORE_COLUMNS = 6
_MAX_COUNT_COLUMNS = 20  # Bounds the quadratic search for a pair of event and trial counts.


def is_predicted_class_name(name: str) -> bool:
    return bool(_PREDICTED_PATTERN.fullmatch(to_column_key(name)))


def _convert_unit(values: Array, spec: InputSpec) -> Array:
    """Convert from `spec.unit` to unnormalized probabilities, without checking the range."""
    with np.errstate(all="ignore"):
        return as_probabilities([values], spec.unit, exclusive=False)[0]


def _has_unit_row_sums(preview: TablePreview, spec: InputSpec, names: Sequence[str]) -> bool:
    """Return whether the probabilities in the columns `names` sum to about 1 in over 90% of the rows."""
    sums = _convert_unit(preview.stack_numbers(names), spec).sum(axis=1)
    sums = sums[np.isfinite(sums)]
    max_sum = 1.35 if spec.unit == "odds" else 1.03  # Odds include the bookmaker's margin.
    return len(sums) > 0 and bool(np.mean((sums > 0.96) & (sums < max_sum)) > 0.9)


@dataclass(frozen=True, eq=False)
class PredictionColumns:
    """The columns `spec.prob` in a preview, where `spec` may be otherwise incomplete."""

    preview: TablePreview
    spec: InputSpec

    @cached_property
    def n_scores(self) -> int:
        """The number of predicted values per row, counting each list item."""
        return sum(map(self.preview.get_width, self.spec.prob))

    @cached_property
    def is_normalized(self) -> bool:
        """Whether these are several columns of probabilities that sum to 1."""
        spec = self.spec
        return not spec.logits and len(spec.prob) > 1 and _has_unit_row_sums(self.preview, spec, spec.prob)

    @property
    def has_class_scores(self) -> bool:
        """Whether the spec or the values indicate one score per class, as opposed to one per model."""
        if self.spec.task or self.n_scores == 1:
            return self.spec.task == "classes" and self.n_scores > 1
        return len(self.spec.prob) == 1 or self.is_normalized or self.spec.logits or self.spec.unit == "odds"

    @property
    def unused_columns(self) -> list[str]:
        """The columns of the table that have no role in `spec`."""
        used = set(self.spec.columns)
        return [name for name in self.preview.table.columns if name not in used]

    def compute_probs(self, as_classes: bool = False) -> Array:
        """Return approximate probabilities, shape (n_rows, n_classes). A scalar column gives two classes.

        Args:
            as_classes: Whether to use all prediction columns, one per class, instead of only the first.
        """
        values = self.preview.stack_numbers(self.spec.prob if as_classes else self.spec.prob[:1])
        with np.errstate(all="ignore"):
            if values.shape[1] == 1:
                return to_two_columns((sigmoid(values) if self.spec.logits else _convert_unit(values, self.spec))[:, 0])
            if self.spec.logits or self.spec.unit == "log-probs":
                return softmax(np.nan_to_num(values, nan=-1e30))
            return np.nan_to_num(_convert_unit(values, self.spec)).clip(0)

    def compute_event_probs(self) -> Array:
        """Like `compute_probs`, but with the risk of the event in column 1 even for survival probabilities."""
        return self.compute_probs()[:, ::-1] if self.spec.survival else self.compute_probs()

    def match_classes(self, labels: frozenset[str]) -> tuple[tuple[str, ...], bool]:
        """Match the scores to the distinct `labels` of an outcome column.

        Returns:
            The class of each score, or () if there is no match; and whether the classes come from `spec.classes` or
            the column names, as opposed to the positions.
        """
        if classes := self.spec.classes:
            if not len(classes) == len(set(map(to_label_key, classes))) == self.n_scores:
                raise ValueError(f"--classes must name {self.n_scores} different classes; got {format_list(classes)}.")
            return classes, True

        def count_matches(names: Sequence[str]) -> int:
            return len(labels & set(map(to_label_key, names)))

        positions = tuple(map(str, range(self.n_scores)))
        are_positions = labels <= set(positions)
        if len(self.spec.prob) > 1:
            if names := parse_class_names(self.spec.prob, labels):
                return tuple(names), True
            # A partial match suffices, so that an invalid label is later reported with its line number.
            best_names = max(iter_class_name_candidates(self.spec.prob), key=count_matches, default=[])
            if count_matches(best_names) >= max(2, 0.6 * len(labels)) and not are_positions:
                return tuple(best_names), True
        is_binary = self.n_scores == 2 and labels <= YES_NO_CODES.keys()
        return positions if are_positions or is_binary else (), False

    def encode_outcomes(self, name: str) -> Array | None:
        """Return a column as class indices for `compute_probs(has_class_scores)`, or None if it cannot be outcomes."""
        if self.spec.event_if:
            return encode_events(self.preview.get_numbers(name)[:, 0], self.spec.event_if)
        labels = self.preview.get_labels(name)
        if len(labels) < 2 or self.spec.outcome != "labels":
            return None
        classes = self.match_classes(labels)[0] if self.has_class_scores else ()
        if classes and classes != ("0", "1"):
            return self.preview.encode_labels(name, classes)
        is_binary = len(labels) == 2 and (self.n_scores == 2 or not self.has_class_scores)
        return self.preview.encode_labels(name) if is_binary else None


def _is_score_candidate(preview: TablePreview, spec: InputSpec, name: str) -> bool:
    values = preview.get_finite_values(name)
    # A name such as "prob" suffices, so that values outside the range cause a specific error later.
    if _SCORE_PREFIX_PATTERN.match(to_column_key(name)) and len(values) and not preview.is_yes_no(name):
        return True
    is_continuous = preview.has_fractions(name) or (spec.unit == "percent" and len(np.unique(values)) > 2)
    return is_continuous and bool(spec.logits or np.mean(np.abs(_convert_unit(values, spec) - 0.5) < 0.501) > 0.9)


def _has_common_unit_prefix(names: Sequence[str]) -> bool:
    """Return whether all `names` start with the same word for a unit whose values need not sum to 1."""
    prefixes = {re.split(r"[_.(]|(?<=odds)", to_column_key(name))[0] for name in names}
    return len(prefixes) == 1 and prefixes.pop().startswith(("logit", "logprob", "odds"))


def find_score_columns(preview: TablePreview, spec: InputSpec) -> tuple[str, ...]:
    """Return the prediction column, or one column per class.

    With `spec.task` or `spec.classes`, several columns are accepted even if they do not sum to 1.
    """
    table = preview.table
    unused_columns = PredictionColumns(preview, spec).unused_columns
    candidates = tuple(name for name in unused_columns if _is_score_candidate(preview, spec, name))
    if not candidates:
        nested = [text.name for text in preview.frame.select(pl.col(pl.String)) if text.str.starts_with("[{").any()]
        hint = f" {nested[0]!r} holds lists of objects, whose values first need keys of their own." if nested else ""
        problem = f"None of {format_list(table.columns)} in {table.name} looks like predictions."
        raise ValueError(f"{problem}{hint} Pass --prob.")
    named = tuple(name for name in candidates if _SCORE_WORD_PATTERN.search(to_column_key(name)))
    has_task = spec.task or spec.classes
    for names in (named, candidates):
        if len(names) > 1 and (has_task or _has_common_unit_prefix(names) or _has_unit_row_sums(preview, spec, names)):
            return names
    if len(candidates) == 1 or (len(named) == 1 and _PROBABILITY_PATTERN.fullmatch(to_column_key(named[0]))):
        return named or candidates
    suggested = list(dict.fromkeys(named + candidates))[:_MAX_SUGGESTED_SCORE_COLUMNS]
    interpretations = [Interpretation("", {"prob": (name,)}) for name in suggested]
    if len(named) > 1:
        interpretations.append(Interpretation("together", {"prob": named}))
    raise AmbiguousInputError(f"Which column of {table.name} holds the predictions?", interpretations)


def find_paired_labels(preview: TablePreview, names: Sequence[str], score_names: Sequence[str]) -> tuple[str, ...]:
    """Return the yes/no column among `names` that is named after each of `score_names`, or () if one has none."""
    yes_no = list(filter(preview.is_yes_no, names))
    prefixes = [f"{to_column_key(name)}_" for name in score_names]
    matches_by_score = [[name for name in yes_no if to_column_key(name).startswith(prefix)] for prefix in prefixes]
    if all(len(matches) == 1 for matches in matches_by_score):
        return tuple(matches[0] for matches in matches_by_score)
    indices = match_names(yes_no, score_names) if len(score_names) > 1 else None
    return tuple(yes_no[index] for index in indices or ())


def _iter_count_pairs(predictions: PredictionColumns, names: Sequence[str]) -> Iterator[Interpretation]:
    """Yield the pairs of integer columns whose ratio is in [0, 1] and correlates positively with a single score."""
    preview = predictions.preview
    integer_names = [name for name in names if len(preview.get_labels(name)) > 2 and not preview.has_fractions(name)]
    if predictions.n_scores > 1 or len(integer_names) > _MAX_COUNT_COLUMNS:
        return
    probs = predictions.compute_probs()[:, 1]
    for events, trials in permutations(integer_names, 2):
        with np.errstate(all="ignore"):
            rates = (preview.get_numbers(events) / preview.get_numbers(trials))[:, 0]
            mask = np.isfinite(rates + probs)
            is_rate = mask.sum() > 2 and ((rates[mask] >= 0) & (rates[mask] <= 1)).all()
            is_event_rate = is_rate and np.corrcoef(rates[mask], probs[mask])[0, 1] > 0
        if is_event_rate:
            changes = {"label": (events,), "trials": trials, "outcome": "counts"}
            yield Interpretation(f"{events!r} counts the events among {trials!r}", changes)


def has_label_candidate(predictions: PredictionColumns) -> bool:
    """Return whether an unused column is named like an outcome or is significantly associated with the predictions."""
    names = predictions.unused_columns
    if any(_LABEL_PATTERN.fullmatch(to_column_key(name)) for name in names):
        return True
    if find_paired_labels(predictions.preview, names, predictions.spec.prob):
        return True
    probs = predictions.compute_probs(predictions.has_class_scores)
    return any(
        abs(compute_association_z(probs, codes)) >= MIN_SIGNIFICANT_Z and not is_predicted_class(probs, codes)
        for codes in map(predictions.encode_outcomes, names)
        if codes is not None
    )


def _find_single_label_column(predictions: PredictionColumns, names: Sequence[str]) -> str:
    """Return the only plausible outcome column among `names`, or raise an error that lists the alternatives."""
    preview, spec = predictions.preview, predictions.spec
    probs = predictions.compute_probs(predictions.has_class_scores)
    codes = {name: values for name in names if (values := predictions.encode_outcomes(name)) is not None}

    # A column that the scores determine is the predicted class, unless the model is expected to make almost no error.
    expects_errors = np.nansum(1 - probs.max(axis=1)) >= MIN_ASSOCIATION_EVENTS
    derived = [name for name in codes if expects_errors and is_predicted_class(probs, codes[name])]
    may_be_unique = spec.outcome != "labels" or spec.event_if or len(probs) <= MIN_ASSOCIATION_EVENTS
    plausible = [name for name in names if may_be_unique or preview.frame[name].n_unique() <= len(probs) / 2]
    plausible = [name for name in plausible if name not in derived and not is_predicted_class_name(name)]
    encodable = [name for name in plausible if name in codes]
    named = [name for name in names if _LABEL_PATTERN.fullmatch(to_column_key(name))]
    candidates = named or list(filter(preview.is_yes_no, encodable)) or encodable or plausible

    if len(candidates) == 1 and (best := candidates[0]) not in derived:
        z_scores = {name: abs(compute_association_z(probs, values)) for name, values in codes.items()}
        min_z = max(MIN_SIGNIFICANT_Z, _MIN_ALTERNATIVE_Z_RATIO * z_scores.get(best, 0))
        for name in encodable:
            is_associated = z_scores[name] >= min_z and not is_predicted_class(probs, codes[name])
            if is_associated and (preview.get_label_keys(name) != preview.get_label_keys(best)).any():
                candidates = [*candidates, name]
        if len(candidates) == 1:
            return best

    table_name = preview.table.name
    hint = "For counts, pass --events and --trials; for shares, --soft; for a measured value, --event-if."
    choices = sorted(dict.fromkeys([*candidates, *encodable, *derived]), key=lambda name: name in derived)
    if not choices:
        raise ValueError(f"{table_name} has no column of outcomes. If they are in another file, pass --labels. {hint}")
    message = f"Which column of {table_name} holds the outcomes?"
    if derived:
        message = f"{derived[0]!r} follows from the predictions, so it looks like the predicted class. {message}"
    descriptions = dict.fromkeys(derived, "if it really is the outcome")
    interpretations = [Interpretation(descriptions.get(name, ""), {"label": (name,)}) for name in choices]
    if codes:
        raise AmbiguousInputError(message, interpretations)
    raise AmbiguousInputError(f"{message} {hint}", list(_iter_count_pairs(predictions, names)) or interpretations)


def find_label_columns(predictions: PredictionColumns) -> tuple[str, ...]:
    """Return the outcome column, or one column per class or independent label."""
    preview, spec = predictions.preview, predictions.spec
    label_file_columns = tuple(preview.table.outcome_columns)
    names = [name for name in predictions.unused_columns if not label_file_columns or name in label_file_columns]
    if paired := find_paired_labels(preview, names, spec.prob):
        return paired
    yes_no = tuple(filter(preview.is_yes_no, names))
    if len(yes_no) == predictions.n_scores > 1 and (spec.task == "multi-label" or yes_no == label_file_columns):
        return yes_no
    if len(label_file_columns) == 1:
        return label_file_columns
    return (_find_single_label_column(predictions, names),)
