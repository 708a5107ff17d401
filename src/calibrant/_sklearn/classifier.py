"""A scikit-learn meta-estimator that fits a classifier and calibrates it on held-out predictions."""

import inspect
import warnings
from typing import Any, ClassVar, Self

import numpy as np
from sklearn import config_context, get_config
from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin, clone
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV
from sklearn.multiclass import OneVsOneClassifier, OneVsRestClassifier, OutputCodeClassifier
from sklearn.pipeline import Pipeline
from sklearn.utils import Tags, _safe_indexing, get_tags, indexable
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, get_routing_for_object, process_routing
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d

from calibrant._calibration.base import BaseCalibrator, Calibrator
from calibrant._data.columns import factorize, validate_column, validate_weights
from calibrant._sklearn.splitting import CrossValidation, Split, make_calibration_splits, select_known_classes
from calibrant._storage.document import PublicPickleMixin
from calibrant._utils.arrays import Array, ArrayLike
from calibrant._utils.threads import map_parallel, set_thread_limit


def _find_weight_parameter(estimator: BaseEstimator) -> str | None:
    """Return the `fit` keyword through which `estimator` accepts sample weights without metadata routing, or None."""
    if isinstance(estimator, Pipeline):
        step_name, final_step = estimator.steps[-1]
        parameter = _find_weight_parameter(final_step)
        return parameter and f"{step_name}__{parameter}"
    if isinstance(estimator, GridSearchCV | RandomizedSearchCV):
        return _find_weight_parameter(estimator.estimator)
    if isinstance(estimator, OneVsRestClassifier | OneVsOneClassifier | OutputCodeClassifier):
        return None  # These accept fit parameters only with metadata routing.
    parameters = inspect.signature(estimator.fit).parameters
    has_keywords = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return "sample_weight" if "sample_weight" in parameters or has_keywords else None


def _get_final_estimator(model: Any) -> Any:
    """Return the fitted estimator whose `decision_function` a pipeline, search or other wrapper delegates to."""
    if isinstance(model, FrozenEstimator):
        return _get_final_estimator(model.estimator)
    if isinstance(model, Pipeline):
        return _get_final_estimator(model[-1])
    for attribute in ("best_estimator_", "final_estimator_", "estimator_"):
        if hasattr(model, attribute):
            return _get_final_estimator(getattr(model, attribute))
    return model


def _predict_class_scores(model: BaseEstimator, X: object, classes: Array) -> Array:
    """Return the probabilities of `model`, or its decision scores if it has none, shape (n_samples, n_classes).

    Args:
        model: A fitted classifier. A class that it was not trained on gets 0, or a decision score of -inf.
        classes: The sorted label of each output column.
    """
    if hasattr(model, "predict_proba"):
        model_scores, fill_value = model.predict_proba(X), 0.0
    else:
        is_one_vs_one = getattr(_get_final_estimator(model), "decision_function_shape", None) == "ovo"
        if is_one_vs_one and len(model.classes_) > 2:
            raise ValueError(
                'decision_function_shape="ovo" gives a score for each pair of classes, but calibration needs one for '
                'each class. Set decision_function_shape="ovr".'
            )
        model_scores, fill_value = model.decision_function(X), -np.inf
        if model_scores.ndim == 1:
            model_scores = np.column_stack([np.zeros(len(model_scores)), model_scores])
    if model_scores.shape[1:] != (len(model.classes_),):
        raise ValueError(
            f"{type(model).__name__} has {len(model.classes_)} classes, but its scores have shape {model_scores.shape}."
        )
    scores = np.full((len(model_scores), len(classes)), fill_value)
    scores[:, np.searchsorted(classes, model.classes_)] = model_scores
    return scores


def _select_samples(values: Any, indices: Array | None, n_samples: int) -> object:
    """Index `values` if it has an entry for each sample. Any other `fit` parameter is returned unchanged."""
    shape = getattr(values, "shape", (len(values),) if isinstance(values, list | tuple) else ())
    return _safe_indexing(values, indices) if indices is not None and shape[:1] == (n_samples,) else values


def _select_columns(X: object, indices: Array | None) -> object:
    """Return the columns of a precomputed kernel for the training samples at `indices`, or all of `X` if None."""
    if indices is None:
        return X
    return _safe_indexing(np.asarray(X) if isinstance(X, list | tuple) else X, indices, axis=1)


def _check_kernel_width(X: Any, n_samples: int) -> None:
    if np.shape(X)[1:] != (n_samples,):
        raise ValueError(
            f"A precomputed X needs a column for each of the {n_samples:,} samples in fit; got shape {np.shape(X)}."
        )


def _encode_metadata(values: ArrayLike | None, name: str, n_samples: int) -> Array | None:
    """Return `groups` or `time` as integer codes from 0, in sorted order."""
    if values is None:
        return None
    column = validate_column(values, name, (n_samples,))
    if name == "time" and isinstance(column[0], str):
        raise ValueError("time holds strings, which may not sort chronologically. Convert it to dates or numbers.")
    return factorize(column, name)[1]


class CalibratedClassifier(PublicPickleMixin, ClassifierMixin, MetaEstimatorMixin, BaseEstimator):
    """A classifier that is calibrated on its predictions for samples that it was not trained on.

    Args:
        estimator: A classifier with `predict_proba` or `decision_function`. To calibrate one that is already fitted,
            wrap it in `sklearn.frozen.FrozenEstimator` and pass only new samples to `fit`.
        calibrator: An unfitted Calibrant calibrator; `Calibrator()` by default.
        cv: A number of folds, a scikit-learn splitter or a list of splits: calibrate on out-of-fold predictions, then
            train on all samples. Or a fraction such as 0.25: calibrate on that fraction and train on the remainder.
        seed: The random seed of the splits.
        n_jobs: The number of threads for the folds; all cores by default.

    Attributes:
        estimator_: The fitted classifier.
        calibrator_: The fitted calibrator. It takes the classifier's scores, and can be saved and exported separately.
        classes_: The sorted class labels.

    Examples:
        >>> import calibrant as cb
        >>> from sklearn.datasets import load_iris
        >>> from sklearn.naive_bayes import GaussianNB
        >>> X, y = load_iris(return_X_y=True)
        >>> cb.CalibratedClassifier(GaussianNB()).fit(X, y).predict(X[::50])
        array([0, 1, 2])
    """

    # If X is a precomputed kernel and `estimator_` was trained on a subset, the indices of that subset.
    _kernel_columns: Array | None = None

    __metadata_request__fit: ClassVar[dict[str, bool]] = {"sample_weight": True, "groups": True, "time": True}

    def __init__(
        self,
        estimator: BaseEstimator,
        calibrator: BaseCalibrator | None = None,
        *,
        cv: CrossValidation = 5,
        seed: int = 0,
        n_jobs: int | None = None,
    ) -> None:
        self.estimator = estimator
        self.calibrator = calibrator
        self.cv = cv
        self.seed = seed
        self.n_jobs = n_jobs

    @property
    def _is_pairwise(self) -> bool:
        return get_tags(self.estimator).input_tags.pairwise

    def _fit_estimator(
        self, X: object, y: Array, indices: Array | None, fit_params: dict[str, object]
    ) -> BaseEstimator:
        """Fit a clone of the classifier on the samples at `indices`, or on all of them."""
        params = {name: _select_samples(value, indices, len(y)) for name, value in fit_params.items()}
        if indices is not None:
            X, y = _select_columns(_safe_indexing(X, indices), indices if self._is_pairwise else None), y[indices]
        return clone(self.estimator).fit(X, y, **params)

    def _cross_fit(
        self, X: object, y: Array, classes: Array, splits: list[Split], fit_params: dict[str, object]
    ) -> tuple[BaseEstimator, Array]:
        """Return the final classifier, and the scores of the held-out samples in the order of `splits`."""
        config = get_config()  # The configuration is thread-local, so each worker must restore it.

        def train_split(split: Split) -> BaseEstimator:
            with config_context(**config):
                return self._fit_estimator(X, y, split[0], fit_params)

        models, scores = map_parallel(train_split, splits), []
        for model, (train, test) in zip(models, splits, strict=True):
            held_out = _select_columns(_safe_indexing(X, test), train if self._is_pairwise else None)
            scores.append(_predict_class_scores(model, held_out, classes))
        return models[0] if len(splits) == 1 else self._fit_estimator(X, y, None, fit_params), np.concatenate(scores)

    def _split_metadata(
        self, metadata: dict[str, Any], fit_params: dict[str, object]
    ) -> tuple[dict[str, Any], dict[str, object]]:
        """Return the entries of `metadata` that this estimator consumes, and the classifier's `fit` parameters."""
        metadata = {name: value for name, value in metadata.items() if value is not None}
        if get_config()["enable_metadata_routing"]:
            requests = super().get_metadata_routing().fit.requests
            calibrator_requests = get_routing_for_object(self.calibrator).fit.requests
            if calibrator_requests.get("sample_weight") is False:
                requests = requests | {"sample_weight": False}
            consumed = {name: value for name, value in metadata.items() if requests[name] is not False}
            return consumed, process_routing(self, "fit", **metadata, **fit_params).estimator.fit
        if "sample_weight" in metadata:
            if parameter := _find_weight_parameter(self.estimator):
                return metadata, {parameter: metadata["sample_weight"]} | fit_params
            message = "fit does not accept sample_weight, so only the calibrator is weighted."
            warnings.warn(f"{type(self.estimator).__name__}.{message}", stacklevel=3)
        return metadata, fit_params

    def fit(
        self,
        X: object,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
        time: ArrayLike | None = None,
        **fit_params: object,
    ) -> Self:
        """Fit the classifier and the calibrator.

        Args:
            X: The classifier's input, with n_samples rows.
            y: Class labels, of shape (n_samples,).
            sample_weight: Passed to the classifier, and to the calibrator as relative weights.
            groups: An identifier for each sample. No group is split between training and calibration.
            time: A date or number for each sample. Each classifier is then tested only on later samples.
            fit_params: Passed to the classifier's `fit`. With metadata routing, only those that it requests.

        Returns:
            This estimator.
        """
        if y is None:
            raise ValueError("CalibratedClassifier requires y to be passed, but the target y is None.")
        labels = column_or_1d(y, warn=True)
        if labels.dtype.kind == "f" and not np.isfinite(labels).all():
            raise ValueError("Input y contains NaN or infinity.")
        check_classification_targets(labels)
        X, labels = indexable(X, labels)
        is_frozen, n_samples = isinstance(self.estimator, FrozenEstimator), len(labels)
        classes = np.unique(self.estimator.classes_ if is_frozen else labels)
        if len(classes) < 2:
            raise ValueError(f"Two classes are needed, but y has {n_samples} sample(s) of at most one class.")
        if sample_weight is not None:
            sample_weight = validate_weights(validate_column(sample_weight, "sample_weight", (n_samples,)))
        metadata = {"sample_weight": sample_weight, "groups": groups, "time": time}
        metadata, fit_params = self._split_metadata(metadata, fit_params)
        clusters, times = (_encode_metadata(metadata.get(name), name, n_samples) for name in ("groups", "time"))
        kernel_columns = None
        with set_thread_limit(self.n_jobs):
            if is_frozen:
                model, indices = self.estimator, np.arange(n_samples)
                scores = _predict_class_scores(model, X, classes)
            else:
                if self._is_pairwise:
                    _check_kernel_width(X, n_samples)
                splits = make_calibration_splits(self.cv, X, labels, clusters, times, self.seed)
                splits = select_known_classes(splits, labels)
                model, scores = self._cross_fit(X, labels, classes, splits, fit_params)
                indices = np.concatenate([test for _, test in splits])
                if self._is_pairwise and len(splits) == 1:
                    kernel_columns = splits[0][0]
            # A splitter may test a sample several times, and those predictions are not independent.
            if clusters is None and len(np.unique(indices)) < len(indices):
                clusters = np.arange(n_samples)
            calibrator = Calibrator() if self.calibrator is None else clone(self.calibrator)
            calibrator.set_params(logits=not hasattr(model, "predict_proba"), classes=classes)
            weights = np.asarray(sample_weight)[indices] if "sample_weight" in metadata else None
            clusters = None if clusters is None else clusters[indices]
            self.calibrator_: BaseCalibrator = calibrator.fit(scores, labels[indices], weights, clusters=clusters)
        self.estimator_, self.classes_, self._kernel_columns = model, classes, kernel_columns
        for name in ("n_features_in_", "feature_names_in_"):
            self.__dict__.pop(name, None)
            if kernel_columns is None and hasattr(model, name):
                setattr(self, name, getattr(model, name))
        if kernel_columns is not None:
            self.n_features_in_ = n_samples
        return self

    def predict_proba(self, X: object) -> Array:
        """Return calibrated probabilities, of shape (n_samples, n_classes), in the order of `classes_`."""
        check_is_fitted(self, "calibrator_")
        if self._kernel_columns is not None:
            _check_kernel_width(X, self.n_features_in_)
        with set_thread_limit(self.n_jobs):
            scores = _predict_class_scores(self.estimator_, _select_columns(X, self._kernel_columns), self.classes_)
            return self.calibrator_.predict_proba(scores)

    def predict(self, X: object) -> Array:
        """Return the most probable class after calibration, of shape (n_samples,)."""
        probs = self.predict_proba(X)  # Raises NotFittedError before `classes_` is read.
        return self.classes_[probs.argmax(axis=1)]

    def get_metadata_routing(self) -> MetadataRouter:
        """Return a router that consumes `sample_weight`, `groups` and `time`, and routes to the classifier."""
        router = MetadataRouter(owner=self).add_self_request(self)
        return router.add(estimator=self.estimator, method_mapping=MethodMapping().add(caller="fit", callee="fit"))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags = get_tags(self.estimator).input_tags
        return tags
