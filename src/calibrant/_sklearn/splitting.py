"""Splits into the samples that train a classifier and those that calibrate it, built on scikit-learn's splitters.

Throughout, `groups` and `time` are integer codes from 0, of shape (n_samples,), and `time` is in chronological order.
"""

from collections.abc import Iterable
from numbers import Integral
from typing import Protocol

import numpy as np
from sklearn import model_selection

from calibrant._utils import limits
from calibrant._utils.arrays import Array

type Split = tuple[Array, Array]  # Training indices and test indices.
type CrossValidation = int | float | Splitter | Iterable[Split]

_MIN_TEST_FRACTION, _MAX_TEST_FRACTION = 0.02, 0.9
_MAX_RARE_CLASS_SIZE = 4  # A class with at most this many test samples may be missing from the training set.


class Splitter(Protocol):
    def split(self, X: object, y: Array, groups: Array | None, /) -> Iterable[Split]: ...


def _make_time_series_splits(cv: int | float, time: Array, groups: Array | None) -> list[Split]:
    """Return expanding-window splits in which no time and no group is in both the training and the test set."""
    sorted_times = np.sort(time)
    if isinstance(cv, float):
        first_indices = [int((1 - cv) * len(time))]
    else:
        first_indices = [test[0] for _, test in model_selection.TimeSeriesSplit(cv).split(time)]
    starts = np.unique(np.maximum(sorted_times[first_indices], 1))  # Nothing precedes time 0, so it is never tested.
    splits = []
    for start, stop in zip(starts, [*starts[1:], time.max() + 1], strict=True):
        is_train, is_test = time < start, (time >= start) & (time < stop)
        if groups is not None:
            is_train &= ~np.isin(groups, groups[is_test])
        splits.append((np.flatnonzero(is_train), np.flatnonzero(is_test)))
    return splits


def _make_shuffled_splitter(cv: int | float, y: Array, groups: Array | None, seed: int) -> Splitter:
    """Return a grouped splitter, or else a stratified one where possible, to keep rare classes in training."""
    if groups is not None and isinstance(cv, float):
        return model_selection.GroupShuffleSplit(1, test_size=cv, random_state=seed)
    if groups is not None:
        return model_selection.GroupKFold(min(cv, max(2, groups.max() + 1)), shuffle=True, random_state=seed)
    _, class_counts = np.unique(y, return_counts=True)
    if isinstance(cv, float):
        can_stratify = class_counts.min() >= 2 and min(cv, 1 - cv) * len(y) >= len(class_counts)
        splitter_class = model_selection.StratifiedShuffleSplit if can_stratify else model_selection.ShuffleSplit
        return splitter_class(1, test_size=cv, random_state=seed)
    splitter_class = model_selection.StratifiedKFold if class_counts.max() >= cv else model_selection.KFold
    return splitter_class(min(cv, len(y)), shuffle=True, random_state=seed)


def _resolve_custom_splits(cv: Splitter | Iterable[Split], X: object, y: Array, groups: Array | None) -> list[Split]:
    """Return the splits of `cv` as arrays of non-negative indices."""
    if hasattr(cv, "split"):
        cv = list(cv.split(X, y, groups))
    indices = np.arange(len(y))
    try:
        return [(indices[train], indices[test]) for train, test in cv]
    except (IndexError, ValueError, TypeError) as error:
        raise ValueError(f"cv must give (train, test) pairs of sample indices under {len(y):,}: {error}") from None


def _check_splits(splits: list[Split], n_samples: int, groups: Array | None) -> None:
    """Raise `ValueError` if a split leaks or has an empty side, or if only one group is ever tested."""
    units, unit_name = (np.arange(n_samples), "sample") if groups is None else (groups, "group")
    if any(np.isin(units[test], units[train]).any() for train, test in splits):
        raise ValueError(
            f"cv puts a {unit_name} on both sides of a split, so the calibrator would learn from training data."
        )
    is_empty = not splits or not all(len(train) and len(test) for train, test in splits)
    if is_empty or (groups is not None and np.ptp(np.concatenate([groups[test] for _, test in splits])) == 0):
        raise ValueError(
            "cv leaves too little to train or to calibrate on. There are too few splits, samples, groups or times, "
            "or every group spans the times of a split."
        )


def make_calibration_splits(
    cv: CrossValidation, X: object, y: Array, groups: Array | None, time: Array | None, seed: int
) -> list[Split]:
    """Validate the `cv` parameter of `CalibratedClassifier`, and return its splits."""
    if isinstance(cv, float):
        if not _MIN_TEST_FRACTION <= cv <= _MAX_TEST_FRACTION:
            raise ValueError(f"A fractional cv must be from {_MIN_TEST_FRACTION} to {_MAX_TEST_FRACTION}; got {cv!r}.")
    elif isinstance(cv, Integral):
        cv = limits.check_integer(cv, "cv", 2, limits.MAX_FOLDS)
    elif isinstance(cv, str) or not (hasattr(cv, "split") or isinstance(cv, Iterable)):
        raise ValueError(
            f"cv must be a number of folds, a fraction, a splitter or a list of splits; got {cv!r}. "
            "Wrap a classifier that is already fitted in FrozenEstimator."
        )
    if not isinstance(cv, int | float):
        if time is not None:
            raise ValueError("Pass time or a splitter as cv, not both: the splitter would ignore time.")
        splits = _resolve_custom_splits(cv, X, y, groups)
    elif time is not None:
        splits = _make_time_series_splits(cv, time, groups)
    else:
        splits = list(_make_shuffled_splitter(cv, y, groups, seed % 2**32).split(y, y, groups))
    _check_splits(splits, len(y), groups)
    return splits


def select_known_classes(splits: list[Split], y: Array) -> list[Split]:
    """Drop each test sample whose class is missing from its training set, provided that several splits remain.

    With several splits, the final classifier is trained on all samples, so such a sample's score of 0 for its own class
    is not representative.

    Raises:
        ValueError: Most test samples of a class would be dropped, so the class would never be predicted.
    """
    classes, codes = np.unique(y, return_inverse=True)
    known_masks = [np.isin(codes[test], codes[train]) for train, test in splits]
    test_codes = codes[np.concatenate([test for _, test in splits])]
    test_counts = np.bincount(test_codes, minlength=len(classes))
    unknown_counts = np.bincount(test_codes[~np.concatenate(known_masks)], minlength=len(classes))
    is_missing = (unknown_counts > _MAX_RARE_CLASS_SIZE) & (2 * unknown_counts > test_counts)
    if is_missing.any():
        index = is_missing.argmax()
        raise ValueError(
            f"cv leaves class {classes.tolist()[index]!r} out of the training set for {unknown_counts[index]:,} of its "
            f"{test_counts[index]:,} held-out samples. Use stratified splits, such as cv=5, and check that the "
            "class occurs in several groups and at early times."
        )
    selected = [(train, test[mask]) for (train, test), mask in zip(splits, known_masks, strict=True) if mask.any()]
    return selected if len(selected) > 1 else splits
