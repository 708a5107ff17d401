"""Fitting, applying, saving and exporting a calibrator, without the import of scikit-learn that would slow commands."""

import copy
import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Self, cast, overload

import numpy as np

import calibrant
from calibrant._calibration.crossfit import fit_calibration_map, fit_feature_correction
from calibrant._calibration.methods import METHODS, CalibrationMethod
from calibrant._data import CalibrationData
from calibrant._data.columns import (
    check_alignment,
    get_column_names,
    has_default_names,
    match_names,
    resolve_column_order,
)
from calibrant._data.features import FeaturesLike, align_features
from calibrant._data.notions import MULTI_LABEL
from calibrant._data.scores import (
    check_scores,
    convert_scores,
    count_classes,
    flatten_scores,
    pad_values,
    resolve_class_axis,
)
from calibrant._data.validation import is_array_list, stack_positive_scores
from calibrant._export.onnx import FloatType, append_to_onnx_model, to_onnx
from calibrant._export.spec import ExportSpec
from calibrant._export.sql import DialectName, Quote, SqlDialect, resolve_sql_dialect, to_sql
from calibrant._maps.features import FeatureCorrectionMap, apply_with_features
from calibrant._maps.formulas import MaskedClassesMap, PerLabelMap
from calibrant._maps.input_spec import InputSpec, ScoreUnit
from calibrant._maps.primitives import CalibrationMap, apply_map, clip_probabilities
from calibrant._storage.document import write_document
from calibrant._storage.schema import Fields, from_fields, to_fields
from calibrant._utils import limits
from calibrant._utils.arrays import Array, ArrayLike, Label, count_columns, to_host, to_two_columns
from calibrant._utils.atomic import PathLike, replace_atomically
from calibrant._utils.text import format_list
from calibrant._utils.threads import set_thread_limit

if TYPE_CHECKING:
    from onnx import ModelProto
    from torch.nn import Module

    from calibrant._calibration.base import BaseCalibrator

FITTED_ATTRIBUTES = (
    *("map_", "feature_map_", "classes_", "score_classes_", "_order"),
    *("n_features_in_", "columns_", "input_spec_", "class_axis_"),
)

_MAX_TENSOR_NDIM = 64
_MAX_REVERSAL_CHECK_VALUES = 100_000
_REVERSAL_Z_THRESHOLD = -3


class ReversedScoresWarning(UserWarning):
    """Warns that the scores are negatively correlated with the labels, as when the classes are swapped."""


def get_calibrator_class(method: str) -> "type[BaseCalibrator]":
    """Import and return the public class of one of `CALIBRATOR_METHODS`."""
    return getattr(calibrant, METHODS[method].class_name)


def _has_one_class(data: CalibrationData) -> bool:
    return bool(data.labels.min() == data.labels.max())


def _warn_if_reversed(data: CalibrationData) -> None:
    """Run a one-sided z-test of the covariance of scores and labels on a subsample. Binary scores are ranked first."""
    data = data.subsample(data.n_samples * data.n_classes // _MAX_REVERSAL_CHECK_VALUES)
    sampling = data.sampling
    scores = np.unique(data.probs, return_inverse=True)[1].astype(float) if data.is_binary else data.probs
    scores = scores - np.average(scores, axis=0, weights=sampling.weights)
    products = scores * (data.labels - sampling.mean(data.labels)) if data.is_binary else data.gather_at_labels(scores)
    terms = sampling.normalized_weights * products
    if terms.sum() < _REVERSAL_Z_THRESHOLD * np.sqrt(sampling.scale_variance(np.square(terms)).sum()):
        warnings.warn(
            "The scores point the wrong way: higher scores go with fewer outcomes. "
            "Check which class is positive, or the order of the columns.",
            ReversedScoresWarning,
            skip_file_prefixes=(os.path.dirname(calibrant.__file__) + os.sep,),
        )


def check_labels(data: CalibrationData, method: CalibrationMethod) -> None:
    """Raise `ValueError` if `data` has too many or too few classes for `method`, and warn of reversed scores."""
    limits.check_limit(data.n_classes, method.max_classes, "classes")
    hint = "Use more rows, or Calibrator, which does not need every class."
    if data.is_multi_label:
        if method.needs_two_classes and any(is_constant := MULTI_LABEL.map_problems(data, _has_one_class)):
            label = data.class_names[is_constant.index(True)]
            raise ValueError(f"The label {label!r} is the same in every row. {hint}")
    elif method.needs_two_classes and _has_one_class(data):
        label = data.class_names[data.labels[0]]
        raise ValueError(f"There is only one class in the calibration labels ({label!r}). {hint}")
    else:
        _warn_if_reversed(data)


def _has_two_columns(X: ArrayLike | None) -> bool:
    """Return whether valid binary scores have a column per class, rather than one for the positive class."""
    first_sample = X[0] if isinstance(X, list | tuple) else None
    return np.size(first_sample) == 2 or 2 in getattr(X, "shape", ())[1:]  # type: ignore[arg-type]


def _to_class_probs(probs: Array) -> Array:
    return clip_probabilities(to_two_columns(probs))


def _sort_class_indices(classes: Sequence[Label]) -> list[int]:
    """Return the indices that sort `classes`, or the identity if the labels are not comparable."""
    try:
        return sorted(range(len(classes)), key=classes.__getitem__)  # type: ignore[arg-type]
    except TypeError:
        return list(range(len(classes)))


class FittedCalibrator:
    """The fitted state of a calibrator. `BaseCalibrator` adds scikit-learn's interface and documents the attributes.

    Input columns are in the order of `score_classes_`, and output columns in the order of `classes_`, which is sorted.
    A parameter `X` of the fitting methods is the caller's original scores, read only for its column count and names.
    """

    input_spec_: InputSpec | None = None
    class_axis_: int | None = None
    feature_map_: FeatureCorrectionMap | None = None

    def __init__(self, *, logits: bool = False, n_jobs: int | None = None) -> None:
        self.logits = logits
        self.n_jobs = n_jobs

    def fit_method(
        self, data: CalibrationData, method: CalibrationMethod, seed: int, X: ArrayLike | None = None
    ) -> Self:
        """Check the labels and fit `method`. If `data` has features, also fit their correction, using `seed`."""
        check_labels(data, method)
        fitted_map = fit_calibration_map(data, method.fit)
        feature_map = fit_feature_correction(data, fitted_map, seed) if data.features else None
        self.set_map(fitted_map, data.class_names, X)
        self.feature_map_ = feature_map
        return self

    def set_map(self, fitted_map: CalibrationMap, classes: Sequence[Label], X: ArrayLike | None = None) -> Self:
        """Replace the fitted state by `fitted_map`, whose score columns have the labels `classes`."""
        self.map_, self.input_spec_, self.class_axis_, self.feature_map_ = fitted_map, None, None, None
        self.set_classes(classes)
        has_one_column = len(classes) == 2 and not self.multi_label_ and not _has_two_columns(X)
        self.n_features_in_ = 1 if has_one_column else len(classes)
        self.columns_: list[str] | None = None
        if (columns := get_column_names(X)) is not None:
            order = None if has_default_names(columns) else match_names(columns, classes)
            self.columns_ = [str(columns[index]) for index in order or range(len(columns))]
        return self

    def set_classes(self, classes: Sequence[Label], should_sort: bool = True) -> None:
        """Set the labels. `classes_` is sorted, as scikit-learn's scorers assume, except for multi-label input."""
        self.score_classes_ = list(classes)
        is_sorted = should_sort and not self.multi_label_
        self._order = _sort_class_indices(classes) if is_sorted else list(range(len(classes)))
        self.classes_ = np.array(classes)[self._order]

    def _set_class_axis(self, X: ArrayLike, class_axis: int | None) -> None:
        """Record the class axis of the training scores, if it was specified or they have over two dimensions."""
        self.class_axis_ = 1 if class_axis is None and getattr(X, "ndim", 2) > 2 else class_axis

    def set_input_spec(self, spec: InputSpec) -> None:
        """Record how the training file was read, so that `calibrant apply` and the exports read input the same way."""
        self.input_spec_, self.columns_, self.n_features_in_ = spec, list(spec.prob), len(spec.classes) or 1
        if self.feature_map_:
            binnings = tuple(
                replace(binning, missing_values=spec.missing_numbers) if binning.kind == "number" else binning
                for binning in self.feature_map_.binnings
            )
            self.feature_map_ = replace(self.feature_map_, binnings=binnings)

    @property
    def unit_(self) -> ScoreUnit | None:
        """The unit of the scores in `calibrant fit`, or None for probabilities and logits."""
        return self.input_spec_.unit if self.input_spec_ else None

    @property
    def multi_label_(self) -> bool:
        """Whether the calibrator was fitted to multi-label input."""
        return isinstance(self._get_fitted_map(), PerLabelMap)

    @property
    def features_(self) -> list[str]:
        """The names of the features that `predict_proba` requires."""
        return list(self.feature_map_.feature_kinds) if self.feature_map_ else []

    def _get_fitted_map(self) -> CalibrationMap:
        if not hasattr(self, "map_"):
            from sklearn.exceptions import NotFittedError

            raise NotFittedError(f"This {type(self).__name__} has not been fitted. Call fit first.")
        return self.map_

    def resolve_columns(self, columns: Sequence[Label]) -> list[int]:
        """Return each class's index in `columns`: by the column names in `fit`, by class label, or by position."""
        classes = self.score_classes_
        if len(columns) == 1 and self.n_features_in_ == 2 and self.columns_ and str(columns[0]) == self.columns_[0]:
            raise ValueError(
                f"One column must hold the probability of {classes[1]!r}. {columns[0]!r} held that of {classes[0]!r}."
            )
        is_unnamed = has_default_names(columns) and set(map(str, columns)) != set(self.columns_ or ())
        order = None if len(columns) == 1 or is_unnamed else resolve_column_order(columns, self.columns_, classes)
        return order or list(range(len(columns)))

    def predict_proba(
        self, X: ArrayLike, *, class_axis: int | None = None, features: FeaturesLike | None = None
    ) -> Array:
        """Return calibrated probabilities.

        Args:
            X: Scores in the form that `fit` was given.
            class_axis: The class axis of `X`; by default the one in `fit`.
            features: Required if `fit` was given features. A data frame's columns are matched by name, and extra
                columns are ignored.

        Returns:
            Probabilities in the order of `classes_`, of shape (n_samples, n_classes) or the shape of `X`. Only the
            padded classes of multiple-choice input get exactly 0.
        """
        self._get_fitted_map()
        return self.calibrate_scores(X, class_axis, features, self._order)

    def calibrate_scores(
        self,
        X: ArrayLike,
        class_axis: int | None = None,
        features: FeaturesLike | None = None,
        order: Sequence[int] = (),
    ) -> Array:
        """Run `predict_proba`, with the output columns in `order`; by default in the order of `score_classes_`."""
        check_alignment(X, features)
        fitted_map, n_classes = self._get_fitted_map(), len(self.classes_)
        class_axis = self.class_axis_ if class_axis is None else class_axis
        if self.multi_label_ and class_axis is None and is_array_list(X):
            X = stack_positive_scores(X, logits=self.logits)
        original, _ = convert_scores(X, self.logits)
        axis = resolve_class_axis(original, class_axis, self.logits, has_labels=False)
        sample_shape = (*original.shape[:axis], *original.shape[axis + 1 :])
        scores = flatten_scores(original, axis)
        if (columns := get_column_names(X)) is not None:
            indices = self.resolve_columns(columns)
            scores = scores if indices == sorted(indices) else scores[:, indices]
        if isinstance(fitted_map, MaskedClassesMap) and scores.ndim == 2 and scores.shape[1] < n_classes:
            # Every sample of this batch has fewer options than the longest training sample.
            scores = pad_values(to_host(scores).ravel(), np.full(len(scores), scores.shape[1]), self.logits, n_classes)
        if count_classes(scores) != n_classes or (self.multi_label_ and scores.ndim == 1):
            hint = " Reshape your data with X.reshape(1, -1) if it is one sample." if original.ndim == 1 else ""
            raise ValueError(
                f"X has {count_columns(scores)} features, but {type(self).__name__} is expecting {self.n_features_in_} "
                f"features as input. It was fitted on {n_classes} classes, but these scores have shape "
                f"{tuple(original.shape)}.{hint}"
            )
        with set_thread_limit(self.n_jobs):
            scores = check_scores(scores, logits=self.logits, exclusive=not self.multi_label_)
            probs = self._apply_maps(scores, features, sample_shape)
        if isinstance(fitted_map, MaskedClassesMap):  # Clipping has made the zeros positive.
            probs *= fitted_map.compute_class_mask(to_host(scores))
        if list(order) != sorted(order):
            probs = probs[:, order]
        return probs if original.ndim == 1 else np.moveaxis(probs.reshape(*sample_shape, n_classes), -1, axis)

    def _apply_maps(self, scores: Array, features: FeaturesLike | None, sample_shape: tuple[int, ...]) -> Array:
        """Return the clipped probabilities of validated `scores`, shape (n_samples, n_classes)."""
        if self.feature_map_ is None:
            if features is not None:
                raise ValueError("This calibrator was fitted without features, so features must be None.")
            return apply_map(self.map_, scores, _to_class_probs)
        if features is None:
            names = format_list(self.features_, 8)
            raise ValueError(f"This calibrator was fitted with the features {names}. Pass features=.")
        columns = align_features(features, self.feature_map_.binnings, sample_shape)
        return _to_class_probs(apply_with_features(self.map_, self.feature_map_, scores, columns))

    def _build_content(self, method: str | None, options: Fields, subclass: str | None) -> Fields:
        """Return the content of a saved file. See `write_file` for the parameters."""
        fitted_map = self._get_fitted_map()
        return {
            "method": method,
            "subclass": subclass,
            "options": options,
            "classes": self.score_classes_,
            "sorted": self._order == _sort_class_indices(self.score_classes_),
            "width": self.n_features_in_,
            "columns": self.columns_,
            "input": to_fields(self.input_spec_),
            "class_axis": self.class_axis_,
            "map": to_fields(fitted_map),
            "feature_map": to_fields(self.feature_map_),
        }

    def _load_content(self, content: Fields) -> None:
        """Set the attributes in `FITTED_ATTRIBUTES` from the content of a saved file."""
        self.map_ = cast(CalibrationMap, from_fields(content["map"]))
        self.set_classes(content["classes"], should_sort=content.get("sorted", False))
        self.n_features_in_, self.columns_ = content["width"], content["columns"]
        self.input_spec_ = cast(InputSpec | None, from_fields(content["input"]))
        self.class_axis_ = content.get("class_axis")
        self.feature_map_ = cast(FeatureCorrectionMap | None, from_fields(content.get("feature_map")))

    def write_file(self, path: PathLike, method: str | None, options: Fields, subclass: str | None = None) -> None:
        """Save the calibrator.

        Args:
            method: A key of `METHODS`, which selects the class that `calibrant.load` returns.
            options: The constructor parameters of that class.
            subclass: The name of a user-defined class.
        """
        write_document(path, "calibrator", self._build_content(method, options, subclass))

    @classmethod
    def restore(cls, content: Fields) -> Self:
        """Build a calibrator from the content of a saved file."""
        options = content["options"]
        calibrator = cls(logits=options["logits"]) if cls is FittedCalibrator else cls(**options)
        calibrator._load_content(content)
        # Calibrate one sample, which raises if the shapes in a damaged file are inconsistent.
        shape = (1, len(calibrator.classes_))
        uniform = np.full(shape, 1 / shape[1])
        scores = check_scores(uniform, logits=calibrator.logits, exclusive=not calibrator.multi_label_)
        apply_map(calibrator.map_, scores, _to_class_probs).reshape(shape)
        return calibrator

    def _build_export_spec(self) -> ExportSpec:
        fitted_map, input_spec = self._get_fitted_map(), self.input_spec_ or InputSpec()
        return ExportSpec(fitted_map, self.feature_map_, self.score_classes_, self._order, self.logits, input_spec)

    def to_onnx(
        self,
        path: PathLike | None = None,
        *,
        dtype: FloatType | None = None,
        after: "ModelProto | PathLike | None" = None,
        output: str | None = None,
    ) -> "ModelProto":
        """Export the calibrator to ONNX.

        Args:
            path: If given, the model is also written to this file.
            dtype: The type of the numeric inputs and the output: "float64" (the default) or "float32".
            after: Your own ONNX model, or its path. The result is then a copy of it with an additional last output,
                `calibrated`, of the same type as its scores.
            output: The output of `after` that holds the scores, if that is ambiguous.

        Returns:
            A model with the input `scores`, of shape (n_samples, `n_features_in_`), an input for each feature, and the
            output `probabilities`.
        """
        if after is None and output is not None:
            raise ValueError(f"output requires after, the model that has this output; got output={output!r}.")
        if path is not None and isinstance(after, str | os.PathLike) and Path(path).resolve() == Path(after).resolve():
            raise ValueError(f"Writing {path} would overwrite your model. Choose another name.")
        if after is None:
            model = to_onnx(self._build_export_spec(), self.n_features_in_, dtype or "float64")
        else:
            model = append_to_onnx_model(self._build_export_spec(), self.n_features_in_, dtype, after, output)
        if path is not None:
            with replace_atomically(path) as temporary_path:
                temporary_path.write_bytes(model.SerializeToString())
        return model

    def build_sql_expressions(self, columns: list[str], dialect: SqlDialect) -> list[str]:
        """Return the expressions of `to_sql` in the order of `score_classes_`."""
        return to_sql(self._build_export_spec(), [columns[index] for index in self.resolve_columns(columns)], dialect)

    @overload
    def to_sql(self, columns: str, *, dialect: DialectName | None = ..., quote: Quote | None = ...) -> str: ...
    @overload
    def to_sql(
        self, columns: list[str] | tuple[str, ...], *, dialect: DialectName | None = ..., quote: Quote | None = ...
    ) -> list[str]: ...
    def to_sql(
        self, columns: str | Sequence[str], *, dialect: DialectName | None = None, quote: Quote | None = None
    ) -> str | list[str]:
        """Export the calibrator to SQL. Features are read from columns with their names.

        Args:
            columns: The column of the positive class's score, or a list with a column for each class.
            dialect: "sqlite", "duckdb", "postgresql", "mysql", "spark" or "standard". By default, the SQL runs in the
                first three, and is a syntax error in databases that would misinterpret it.
            quote: For another database, the character that quotes identifiers: '"' or "`".

        Returns:
            For one column name, an expression for the positive class's probability. For a list, an expression for each
            of `classes_`. A missing or out-of-range score gives NULL.
        """
        names = [columns] if isinstance(columns, str) else list(columns)
        expressions = self.build_sql_expressions(names, resolve_sql_dialect(dialect, quote))
        if len(expressions) > 1:
            return [expressions[index] for index in self._order]
        return expressions[0] if isinstance(columns, str) else expressions

    def to_torch(self, *, class_axis: int | None = None) -> "Module":
        """Export the calibrator as a differentiable PyTorch module.

        Args:
            class_axis: The class axis of the module's input and output. The default is the axis that `fit` was given,
                or else the last; the module then raises `ValueError` for an input whose axis 1 has that size too.

        Returns:
            A module that maps scores of shape (n_samples,) or (..., n_classes) to probabilities in the order of
            `classes_`, with the device and dtype of the scores. If there are features, pass it a dict of them too.
        """
        limits.import_optional("torch", "torch")
        from calibrant._export.torch import CalibratorModule

        if class_axis is None:
            class_axis = self.class_axis_
        else:
            limits.check_integer(class_axis, "class_axis", -_MAX_TENSOR_NDIM, _MAX_TENSOR_NDIM - 1)
        return CalibratorModule(self._build_export_spec(), class_axis, copy.copy(self))
