"""The scikit-learn interface that all calibrators share, and the default calibrator."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self, get_args

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
from sklearn.utils.metadata_routing import AutoRequestMixin, MetadataRequest

from calibrant._calibration.fitted import FITTED_ATTRIBUTES, FittedCalibrator
from calibrant._calibration.methods import METHODS, CalibrationMethod
from calibrant._data import CalibrationData, OutcomesLike, RowOptions, validate_inputs
from calibrant._data.features import FeaturesLike
from calibrant._maps.formulas import MaskedClassesMap, OneVsAllMap, PerLabelMap
from calibrant._maps.primitives import CalibrationMap
from calibrant._storage.document import PublicPickleMixin, get_public_name, unwrap_content, wrap_content
from calibrant._utils import limits
from calibrant._utils.arrays import Array, ArrayLike, Label, to_host
from calibrant._utils.atomic import PathLike
from calibrant._utils.threads import set_thread_limit

FitNotion = Literal["full", "multi-label"]


class BaseCalibrator(
    FittedCalibrator, PublicPickleMixin, AutoRequestMixin, ClassifierMixin, TransformerMixin, BaseEstimator
):
    """The base class of all calibrators, which map a classifier's scores to calibrated probabilities.

    Args:
        logits: Whether the scores are logits or decision scores rather than probabilities.
        classes: The label of each score column; [negative, positive] for a single column.
        n_jobs: The number of threads; all cores by default.

    Attributes:
        classes_: The label of each output column, sorted as scikit-learn expects.
        score_classes_: The same labels in the order of the score columns. Of two, the second is the positive class.
        map_: The fitted calibration map.
        feature_map_: The feature-dependent correction to `map_`, or None if `fit` was given no features.
        unit_: The unit of the scores in `calibrant fit`: "percent", "log-probs", "odds" or None. `calibrant apply` and
            the exports take scores in that unit, but `predict_proba` takes probabilities.
    """

    method: ClassVar[str | None] = None  # A key of `METHODS`. A subclass without one overrides `fit_map`.

    def __init__(self, *, logits: bool = False, classes: ArrayLike | None = None, n_jobs: int | None = None) -> None:
        super().__init__(logits=logits, n_jobs=n_jobs)
        self.classes = classes

    def fit_map(self, data: CalibrationData) -> CalibrationMap:
        """Return the map for validated binary or multiclass `data`, without changing the calibrator."""
        if self.method not in METHODS:
            raise NotImplementedError(f"{type(self).__name__} must implement fit_map.")
        return METHODS[self.method].configure(vars(self)).fit(data)

    def _get_method(self) -> CalibrationMethod:
        """Return this class's method with `fit_map` as its fit function, since a subclass may override that."""
        if self.method not in METHODS:
            return CalibrationMethod(type(self).__name__, self.fit_map)
        return replace(METHODS[self.method], fit=self.fit_map)

    def fit(
        self,
        X: ArrayLike,
        y: OutcomesLike,
        sample_weight: ArrayLike | None = None,
        *,
        classes: ArrayLike | None = None,
        clusters: ArrayLike | None = None,
        ignore_label: Label | None = None,
        class_axis: int | None = None,
        notion: FitNotion | None = None,
        features: FeaturesLike | None = None,
    ) -> Self:
        """Fit the calibrator on samples that the classifier was not trained on.

        Args:
            X: Scores, of shape (n_samples,) for the positive class or (n_samples, n_classes).
            y: Labels, of shape (n_samples,), or other outcomes such as `Counts`.
            sample_weight: Relative weights, of shape (n_samples,).
            classes: Overrides the constructor's `classes`.
            clusters: An identifier for each sample. Samples that share one are treated as dependent.
            ignore_label: Samples with this label are dropped.
            class_axis: The class axis of `X`, if not 1. `predict_proba` then expects the same axis.
            notion: "multi-label" for independent labels, which are calibrated separately.
            features: A data frame or array of covariates on which the calibration may depend. `predict_proba` then
                requires them too.

        Returns:
            This calibrator.
        """
        fit_notion = limits.check_choice(notion or getattr(self, "notion", "full"), "notion", get_args(FitNotion))
        options = RowOptions(logits=self.logits, classes=self.classes if classes is None else classes)
        options |= RowOptions(
            sample_weight=sample_weight, clusters=clusters, ignore_label=ignore_label, class_axis=class_axis
        )
        with set_thread_limit(self.n_jobs):
            self.fit_data(validate_inputs(X, y, options, fit_notion, purpose="fit", features=features), X)
        self._set_class_axis(X, class_axis)
        return self

    def fit_data(self, data: CalibrationData, X: ArrayLike | None = None) -> Self:
        """Fit the calibrator to `data`, the result of validating the scores `X`."""
        return self.fit_method(data, self._get_method(), getattr(self, "seed", 0), X)

    def predict(self, X: ArrayLike, *, features: FeaturesLike | None = None) -> Array:
        """Return the most probable class after calibration; for multi-label input, 1 for probabilities over 0.5."""
        probs = self.predict_proba(X, features=features)
        if self.multi_label_:
            return (probs > 0.5).astype(int)
        return self.classes_[probs.argmax(axis=1 if self.class_axis_ is None else self.class_axis_)]

    def transform(self, X: ArrayLike, *, features: FeaturesLike | None = None) -> Array:
        """Return `predict_proba(X)`, so that the calibrator can be an intermediate step of a pipeline."""
        return self.predict_proba(X, features=features)

    def fit_transform(
        self, X: ArrayLike, y: OutcomesLike | None = None, *, features: FeaturesLike | None = None, **fit_params: Any
    ) -> Array:
        """Call `fit` and return `transform` of the same scores, passing `features` to both."""
        metadata = {} if features is None else {"features": features}
        return self.fit(X, y, **metadata, **fit_params).transform(X, **metadata)  # type: ignore[arg-type]

    def score(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        features: FeaturesLike | None = None,
    ) -> float:
        """Return the accuracy of `predict`, as scikit-learn's classifiers do. `make_scorer` scores calibration."""
        from sklearn.metrics import accuracy_score

        return float(accuracy_score(y, self.predict(X, features=features), sample_weight=sample_weight))

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> Array:
        """Return the names of the columns of `transform`: "calibrated_<class>" for each of `classes_`."""
        self._get_fitted_map()
        if input_features is not None and (n_names := len(to_host(input_features))) != self.n_features_in_:
            raise ValueError(
                f"input_features should have length equal to n_features_in_={self.n_features_in_}; got {n_names}."
            )
        return np.array([f"calibrated_{label}" for label in self.classes_], dtype=object)

    def get_metadata_routing(self) -> MetadataRequest:
        """Request `sample_weight` and `features` automatically, unless a `set_*_request` call overrides that."""
        request = super().get_metadata_routing()
        for method in ("fit", "predict", "predict_proba", "transform", "score"):
            if "features" in (method_request := getattr(request, method)).requests:
                method_request.add_auto_request("features")
        return request

    def save(self, path: PathLike) -> None:
        """Write the calibrator to `path` as versioned JSON. `calibrant.load` restores bit-identical predictions."""
        options = {name: to_host(value).tolist() for name, value in self.get_params(deep=False).items()}
        subclass = None if get_public_name(type(self)) else type(self).__name__
        self.write_file(path, self.method, options, subclass)

    def __getstate__(self) -> dict[str, Any]:
        """Return the attributes, with the fitted state in the saved format so that later releases can load it."""
        if not hasattr(self, "map_"):
            return dict(vars(self))
        attributes = {name: value for name, value in vars(self).items() if name not in FITTED_ATTRIBUTES}
        content = self._build_content(self.method, {"logits": self.logits}, None)
        return attributes | {"_document": wrap_content("calibrator", content)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if document := self.__dict__.pop("_document", None):
            self._load_content(unwrap_content(document))

    def _get_map_parameter(self, get_value: Callable[[Any], Any], is_ragged: bool = False) -> Any:
        """Return `get_value(map)`. With a map per class, return an array of the values, or a list if `is_ragged`."""
        fitted_map = self._get_fitted_map()
        if isinstance(fitted_map, MaskedClassesMap):
            fitted_map = fitted_map.base_map
        if not isinstance(fitted_map, OneVsAllMap | PerLabelMap):
            return get_value(fitted_map)
        values = [get_value(class_map) for class_map in fitted_map.maps]
        return values if is_ragged else np.array(values)

    def format_equation(self) -> str | None:
        """Return the fitted map as a one-line formula, or None if it has too many parameters."""
        return None

    def __str__(self) -> str:
        equation = self.format_equation() if hasattr(self, "map_") and not self.multi_label_ else None
        if equation is None:
            return repr(self)
        return f"{self!r}: {equation}, then by the features" if self.features_ else f"{self!r}: {equation}"

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "map_")


class Calibrator(BaseCalibrator):
    """The default calibrator: the posterior mean of the Calibrant model.

    The prior is centered on the input probabilities, so they change little when the labels carry little evidence. With
    over 25,000 classes, the map is that of `EnsembleTemperatureScaling`. See `BaseCalibrator` for the other parameters.

    Args:
        monotone: For binary input, make the map strictly increasing, which preserves the ranking and the AUC.
        keep_predicted_class: For three or more classes, preserve each sample's most probable class.
        notion: "multi-label" for independent labels, which are calibrated separately.
        seed: The random seed. The same input and seed give the same fit.

    Examples:
        >>> import calibrant as cb
        >>> scores, labels = [0.1, 0.9] * 500, [0, 1, 0, 1, 0, 1, 1, 0] * 125
        >>> cb.Calibrator().fit(scores, labels).predict_proba([0.9]).round(2)
        array([[0.25, 0.75]])
    """

    method = "calibrant"

    def __init__(
        self,
        *,
        logits: bool = False,
        classes: ArrayLike | None = None,
        monotone: bool = True,
        keep_predicted_class: bool = False,
        notion: FitNotion = "full",
        seed: int = 0,
        n_jobs: int | None = None,
    ) -> None:
        super().__init__(logits=logits, classes=classes, n_jobs=n_jobs)
        self.monotone = monotone
        self.keep_predicted_class = keep_predicted_class
        self.notion = notion
        self.seed = seed
