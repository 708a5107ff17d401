"""Inference of what the scores predict.

Several scores belong either to the classes of one model or to separate models. A single score is either the
probability of the positive label or the confidence in a predicted class.
"""

import re
from dataclasses import replace

import numpy as np

from calibrant._data.columns import (
    NEGATIVE_LABELS,
    POSITIVE_LABELS,
    has_unsorted_numbers,
    iter_class_name_candidates,
    resolve_column_order,
    to_label_key,
)
from calibrant._io.ambiguity import AmbiguousInputError, Interpretation
from calibrant._io.inference.columns import PredictionColumns, find_paired_labels, is_predicted_class_name
from calibrant._io.inference.preview import (
    MIN_SIGNIFICANT_Z,
    compute_association_z,
    is_predicted_class,
    select_labeled_rows,
)
from calibrant._io.table import to_column_key
from calibrant._maps.input_spec import InputSpec
from calibrant._utils.text import format_list

_MIN_PATTERN_ROWS = 20  # With fewer rows, a pattern that holds in every row may be coincidental.
_GENERIC_LABEL_KEYS = "label", "class"  # Names that are common for both the true and the predicted class.


def is_correctness_name(name: str) -> bool:
    """Return whether `name` denotes an indicator that the predicted class is correct."""
    return to_column_key(name) in ("correct", "is_correct")


def _check_not_ranked(predictions: PredictionColumns, classes: tuple[str, ...]) -> None:
    """Raise `AmbiguousInputError` if the scores may be ordered by rank within each row, instead of by class."""
    preview, spec = predictions.preview, predictions.spec
    probs = predictions.compute_probs(as_classes=True)
    if spec.classes or len(probs) < _MIN_PATTERN_ROWS or (np.diff(probs, axis=1) > 0).any():
        return
    has_class_lists = any(preview.get_width(name) == len(classes) for name in predictions.unused_columns)
    has_rank_names = all(re.search(r"(^|_)(top|rank)", to_column_key(name)) for name in spec.prob)
    if has_class_lists or has_rank_names or (len(classes) > 2 and all(map(str.isdecimal, classes))):
        raise AmbiguousInputError(
            f"Every row of {format_list(spec.prob, 8)} is in falling order, so the scores may be ranked. "
            "If so, save them in one order of classes for all rows.",
            [Interpretation("each position is for one class in every row", {"classes": classes})],
        )


def _check_class_order(predictions: PredictionColumns, classes: tuple[str, ...]) -> None:
    """Raise `AmbiguousInputError` if the column names or values suggest another order than that of `classes`."""
    preview, names = predictions.preview, predictions.spec.prob
    (label,) = predictions.spec.label
    descriptions = {}  # Keyed by the order of classes.
    name_suffixes = iter_class_name_candidates(names) if len(names) > 1 else ()
    if numbers := next((suffixes for suffixes in name_suffixes if all(map(str.isdecimal, suffixes))), None):
        if has_unsorted_numbers(names):
            ranks = tuple(str(sorted(numbers, key=int).index(number)) for number in numbers)
            descriptions[ranks] = "the lowest number is for 0"
        if preview.get_labels(label) <= set(map(to_label_key, numbers)):
            descriptions[tuple(numbers)] = "each column is for the label in its name"

    codes = preview.encode_labels(label, classes if len(classes) > 2 else ())
    probs, codes = select_labeled_rows(predictions.compute_probs(as_classes=True), codes)
    if len(np.unique(codes)) == len(classes):
        # Assign each column to the class in whose rows its mean is highest.
        best_codes = np.array([probs[codes == code].mean(axis=0) for code in range(len(classes))]).argmax(axis=0)
        z_increase = compute_association_z(probs, np.argsort(best_codes)[codes]) - compute_association_z(probs, codes)
        if len(set(best_codes)) == len(classes) and z_increase >= MIN_SIGNIFICANT_Z:
            descriptions.setdefault(tuple(classes[code] for code in best_codes), "as the values suggest")
    if descriptions:
        descriptions.setdefault(classes, "in the order of the columns")
        interpretations = [Interpretation(text, {"classes": order}) for order, text in descriptions.items()]
        raise AmbiguousInputError(f"Which label is each of {format_list(names, 8)} for?", interpretations)


def infer_classes(predictions: PredictionColumns) -> tuple[str, ...]:
    """Return the class of each score, given one label column; or () if each score is a binary model's."""
    preview, spec = predictions.preview, predictions.spec
    (label,) = spec.label
    if predictions.n_scores == 1 or spec.task == "models":
        return ()
    if spec.task == "multi-label":
        raise ValueError("Independent labels need an outcome column for each. Name them all with --label.")
    labels = preview.get_labels(label)
    classes, is_named = predictions.match_classes(labels)
    has_class_labels = len(labels) > 2 and not preview.has_fractions(label)
    has_class_scores = len(spec.prob) == 1 or (predictions.is_normalized and (is_named or predictions.n_scores > 2))
    if not (spec.task or spec.classes or has_class_labels or has_class_scores):
        if not (predictions.is_normalized or is_named or spec.logits or spec.unit in ("odds", "log-probs")):
            return ()
        message = f"Are {format_list(spec.prob)} the classes of one model, or separate models?"
        raise AmbiguousInputError(message, [Interpretation("", {"task": task}) for task in ("classes", "models")])
    if not classes:
        raise ValueError(
            f"The labels in {label!r} ({format_list(sorted(labels), 8)}) do not match the columns "
            f"{format_list(spec.prob, 8)}. Pass --classes with the label of each column, in order."
        )
    _check_not_ranked(predictions, classes)
    if not is_named:
        _check_class_order(predictions, classes)
    return classes


def infer_paired_outcomes(predictions: PredictionColumns) -> InputSpec:
    """Complete a spec whose outcomes have one column, or one list item, per class or independent label."""
    spec, n_scores = predictions.spec, predictions.n_scores
    n_outcomes = sum(map(predictions.preview.get_width, spec.label))
    if n_outcomes != n_scores:
        counts = f"{n_outcomes} outcome columns for {n_scores} prediction columns"
        raise ValueError(f"There are {counts}. Each class needs both.")
    names = spec.prob if len(spec.prob) > 1 else spec.label
    default_classes = next(iter_class_name_candidates(names), names) if len(names) > 1 else map(str, range(n_scores))
    classes = spec.classes or tuple(default_classes)
    labels = spec.label
    if len(spec.prob) > 1 and len(labels) > 1:
        by_name = tuple(labels[index] for index in resolve_column_order(labels, spec.prob, classes) or ())
        labels = by_name or find_paired_labels(predictions.preview, labels, spec.prob) or labels
    return replace(spec, task="multi-label" if spec.task == "multi-label" else "classes", label=labels, classes=classes)


def move_positive_last(spec: InputSpec) -> InputSpec:
    """Swap two classes and their columns if `spec.positive` is the first, or by default if they are "yes" and "no"."""
    if len(spec.classes) != 2 or spec.task != "classes":
        return spec
    first, second = map(to_label_key, spec.classes)
    default = first if first in POSITIVE_LABELS and second in NEGATIVE_LABELS else second
    positive = default if spec.positive is None else to_label_key(spec.positive)
    if positive == second:
        return spec
    if positive != first:
        raise ValueError(f"--positive {spec.positive!r} is neither of the classes {format_list(spec.classes)}.")
    if len(spec.prob) == 1:
        raise ValueError(f"In a list of two, the second is the positive class, and that is {spec.classes[1]!r}.")
    return replace(spec, prob=spec.prob[::-1], label=spec.label[::-1], classes=spec.classes[::-1])


def _find_class_columns(predictions: PredictionColumns) -> list[str]:
    """Return the other columns that contain all the outcome's labels, or whose labels are at least 60% among them."""
    preview, spec = predictions.preview, predictions.spec
    classes = preview.get_normalized_labels(spec.label[0])

    def has_same_classes(name: str) -> bool:
        labels = preview.get_normalized_labels(name)
        return len(labels & classes) >= min(len(classes), 0.6 * len(labels)) > 0

    return [name for name in preview.table.columns if name not in spec.prob + spec.label and has_same_classes(name)]


def _is_thresholded(predictions: PredictionColumns, name: str) -> bool:
    """Return whether a column results from thresholding the score, in either direction."""
    labels = predictions.preview.get_labels(name)
    if len(labels) != 2:
        return len(labels) == 1 and labels <= set(POSITIVE_LABELS)
    probs = predictions.compute_probs()
    codes = predictions.preview.encode_labels(name)
    return is_predicted_class(probs, codes) or is_predicted_class(probs[:, ::-1], codes)


def _compute_fraction_above_half(predictions: PredictionColumns) -> float:
    """Return the fraction of scores that are at least 0.5, which is 1 for the confidence of a binary classifier."""
    scores = predictions.compute_probs()[:, 1]
    return float((scores >= 0.5).sum() / np.isfinite(scores).sum().clip(1))


def _list_positive_label_choices(predictions: PredictionColumns) -> list[Interpretation]:
    preview, label = predictions.preview, predictions.spec.label[0]
    names = [preview.get_cell_text(label, key) for key in sorted(preview.get_labels(label), reverse=True)]
    return [Interpretation(f"the probability of {name!r}", {"positive": name}) for name in names]


def _list_pred_choices(names: list[str]) -> list[Interpretation]:
    return [Interpretation(f"the confidence in {name!r}", {"pred": name}) for name in names]


def _check_confidence(predictions: PredictionColumns) -> None:
    """Given a correctness outcome, raise `AmbiguousInputError` if the score looks like a class probability.

    The predicted class is a thresholded class probability, but is not a thresholded confidence.
    """
    preview = predictions.preview
    (score,), (label,) = predictions.spec.prob, predictions.spec.label
    binary_names = [name for name in predictions.unused_columns if len(preview.get_labels(name)) == 2]
    for name in binary_names:
        if not _is_thresholded(predictions, name):
            continue
        # The predicted class and its correctness determine the true class, up to which label is positive.
        true_classes = preview.encode_labels(name) == preview.encode_labels(label)
        outcomes = [other for other in binary_names if np.mean(preview.encode_labels(other) == true_classes) in (0, 1)]
        if outcomes or is_predicted_class_name(name):
            interpretations = [Interpretation("a class's probability", {"label": (other,)}) for other in outcomes]
            raise AmbiguousInputError(
                f"{name!r} is {score!r} cut at a threshold. Is {score!r} a class's probability, or a confidence?",
                [*interpretations, Interpretation(f"the probability of {label!r}", {"positive": "1"})],
            )


def _find_binary_predicted_class(predictions: PredictionColumns, names: list[str], is_named: bool) -> str | None:
    """Implement `find_predicted_class` for a binary outcome, where the score can also be a class probability.

    Args:
        names: The columns that hold the same classes as the outcome.
        is_named: Whether those columns are named like predicted classes.
    """
    preview = predictions.preview
    (score,) = predictions.spec.prob
    fraction_above_half = _compute_fraction_above_half(predictions)
    binary_names = [name for name in names if len(preview.get_labels(name)) <= 2]
    candidates = [name for name in binary_names if not _is_thresholded(predictions, name)]
    if len(candidates) == 1 and is_named and fraction_above_half == 1:
        return candidates[0]
    if not candidates and fraction_above_half == 1 and len(preview.frame) >= _MIN_PATTERN_ROWS:
        # The predicted class may use other labels than the outcome.
        names = candidates = [
            name
            for name in predictions.unused_columns
            if is_predicted_class_name(name) or to_column_key(name) in _GENERIC_LABEL_KEYS
            if len(preview.get_labels(name)) == 2 and not _is_thresholded(predictions, name)
        ]
    if candidates and (fraction_above_half > 0.9 or (is_named and "conf" in to_column_key(score))):
        message = f"Is {score!r} the confidence in a predicted class, or the probability of one class?"
        raise AmbiguousInputError(message, _list_pred_choices(names) + _list_positive_label_choices(predictions))
    return None


def find_predicted_class(predictions: PredictionColumns) -> str | None:
    """Return the column of predicted classes if the single score is the confidence in them, or else None."""
    preview, spec = predictions.preview, predictions.spec
    (score,), (label,) = spec.prob, spec.label
    if spec.pred and not preview.get_normalized_labels(spec.pred) & preview.get_normalized_labels(label):
        hint = f"If {spec.pred!r} is the predicted class, spell them alike and pass --pred {spec.pred}."
        raise ValueError(f"{spec.pred!r} and {label!r} have no value in common. {hint}")
    if spec.pred or spec.positive is not None or spec.task == "binary":
        return spec.pred
    if is_correctness_name(label):
        _check_confidence(predictions)
        return None
    class_columns = [name for name in _find_class_columns(predictions) if not is_correctness_name(name)]
    named = list(filter(is_predicted_class_name, class_columns))
    candidates = named or class_columns
    classes = preview.get_normalized_labels(label).union(*map(preview.get_normalized_labels, named))
    if len(classes) <= 2 or preview.has_fractions(label):
        return _find_binary_predicted_class(predictions, candidates, is_named=bool(named))
    if len(candidates) > 1:
        message = f"Which column has the class that {score!r} is the confidence in?"
        raise AmbiguousInputError(message, _list_pred_choices(candidates))
    return next(iter(candidates), None)


def _check_soft_labels(predictions: PredictionColumns, labels: list[str]) -> None:
    """Raise `AmbiguousInputError` if the distinct `labels` include fractions and all numeric ones are in [0, 1]."""
    preview, spec = predictions.preview, predictions.spec
    (label,) = spec.label
    fractions = [key for key in labels if key not in ("0", "1")]
    if fractions and preview.has_fractions(label) and (np.abs(preview.get_finite_values(label) - 0.5) <= 0.5).all():
        interpretations = [Interpretation("a draw or a share of votes", {"outcome": "shares"})]
        if len(fractions) == 1:
            changes = {"missing": (*spec.missing, *fractions), "drop_missing": True}
            interpretations.append(Interpretation("leave those rows out", changes))
        hint = "If --prob and --label are not swapped, is it a share?"
        raise AmbiguousInputError(f"{label!r} holds {fractions[0]}, which is no class. {hint}", interpretations)


def check_positive_label(predictions: PredictionColumns, is_inferred: bool) -> None:
    """Raise `ValueError` unless the scores are clearly probabilities of `spec.positive`, or of the label "yes".

    Args:
        is_inferred: Whether the prediction column or the outcome column was inferred instead of specified.
    """
    preview, spec = predictions.preview, predictions.spec
    score, (label,) = spec.prob[0], spec.label
    labels = sorted(preview.get_labels(label), key=lambda key: (key not in POSITIVE_LABELS, key))
    _check_soft_labels(predictions, labels)
    if spec.positive is not None or not 0 < len(labels) <= 2:
        return
    if not preview.is_yes_no(label) and len(labels) == 1:
        raise ValueError(
            f"{label!r} holds only {preview.get_cell_text(label, labels[0])!r} in its first rows, so it looks like a "
            f"placeholder. If it is an outcome, name the label that {score!r} is the probability of with --positive."
        )
    z_score = compute_association_z(predictions.compute_event_probs(), preview.encode_labels(label))
    # The class in a name such as "prob_no", "probability(0)" or "p0".
    suffix = to_label_key(re.split(r"[_.(\[=]|(?<=[a-z])(?=\d)", to_column_key(score).strip(")]"))[-1])
    may_be_confidence = is_inferred and _compute_fraction_above_half(predictions) == 1
    may_be_predicted = to_column_key(label) in _GENERIC_LABEL_KEYS and len(preview.frame) >= _MIN_PATTERN_ROWS
    if not preview.is_yes_no(label):
        reason = f"It is unclear which of {format_list(labels)} is the positive label."
    elif spec.task == "binary" and suffix in labels and suffix in NEGATIVE_LABELS and len(to_column_key(score)) > 1:
        reason = f"It seems to be named after {suffix!r}."
    elif is_inferred and z_score < -MIN_SIGNIFICANT_Z:
        reason = f"Higher values go with {labels[-1]!r}."
    elif may_be_confidence and may_be_predicted and z_score < MIN_SIGNIFICANT_Z:
        reason = f"It is never under a half, so {label!r} may be the predicted class and not the outcome."
    else:
        return
    interpretations = _list_positive_label_choices(predictions)
    for name in _find_class_columns(predictions) if may_be_confidence else ():
        description = f"the confidence in {label!r}, and {name!r} is the outcome"
        interpretations.append(Interpretation(description, {"label": (name,), "pred": label}))
    raise AmbiguousInputError(f"Which label is {score!r} the probability of? {reason}", interpretations)
