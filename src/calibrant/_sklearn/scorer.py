"""Calibrant's metrics as scikit-learn scorers."""

import dataclasses
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

import calibrant
from calibrant._data.features import FeaturesLike
from calibrant._storage.document import PublicPickleMixin, get_public_name
from calibrant._utils.arrays import ArrayLike, to_host

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator
    from sklearn.utils.metadata_routing import MetadataRequest

type _RoutingRequest = bool | str | None

_SCORER_METADATA = ("sample_weight", "features", "clusters")
_DEFAULT_SCORE_FIELDS = ("estimate", "miscalibration", "ici", "pvalue")
_GREATER_IS_BETTER = ("pvalue", "discrimination")
_NON_SCORING_FUNCTIONS = ("proper_loss", "recalibrate_oof")
_IDEAL_VALUES = {"observed_expected": 1.0, "slope": 1.0}


def _find_class_columns(classes: object, estimator_classes: ArrayLike) -> list[int]:
    """Return the column of `predict_proba` for each of `classes`."""
    expected, actual = to_host(classes, "classes").tolist(), to_host(estimator_classes).tolist()
    if set(expected) != set(actual):
        raise ValueError(f"The scorer has classes={expected!r}, but the estimator's classes_ are {actual!r}.")
    return [actual.index(label) for label in expected]


@dataclass(eq=False)
class Scorer(PublicPickleMixin):
    """A scikit-learn scorer, as returned by `make_scorer`. Call it with a fitted classifier, its input and the labels.

    Attributes:
        function: The metric or test.
        field: The attribute of its result that is scored, or None for the default.
        options: Keyword arguments for `function`.
    """

    function: Callable[..., object]
    field: str | None
    options: dict[str, object]
    _requests: dict[str, _RoutingRequest] = dataclasses.field(default_factory=dict)

    def __call__(
        self,
        estimator: "BaseEstimator",
        X: object,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        features: FeaturesLike | None = None,
        clusters: ArrayLike | None = None,
    ) -> float:
        """Return the score of `estimator.predict_proba(X)`, passing it any `features`. Greater is better."""
        probs = estimator.predict_proba(X, **({} if features is None else {"features": features}))
        metadata = {"sample_weight": sample_weight, "clusters": clusters}
        options: dict[str, object] = {name: value for name, value in metadata.items() if value is not None}
        classes = estimator.classes_
        if isinstance(classes, list) and np.ndim(classes[0]):  # A multi-output classifier has classes per label.
            y = to_host(y, "y") == np.array([label_classes[-1] for label_classes in classes])
            options["notion"] = "multi-label"
        elif getattr(estimator, "multi_label_", False) or getattr(estimator, "multilabel_", False):
            options["notion"] = "multi-label"
        elif "classes" in self.options:
            probs = probs[:, _find_class_columns(self.options["classes"], classes)]
        else:
            options["classes"] = classes
        result = self.function(probs, y, **options | self.options)
        if isinstance(result, float | int):
            return -float(result)
        field = self.field or next(name for name in _DEFAULT_SCORE_FIELDS if hasattr(result, name))
        value = getattr(result, field)
        value = float(getattr(value, "estimate", value))
        if field in _GREATER_IS_BETTER or self.function is calibrant.auroc:
            return value
        return -abs(value - _IDEAL_VALUES.get(field, 0.0))

    def set_score_request(self, **requests: _RoutingRequest) -> Self:
        """Set whether metadata routing passes `sample_weight`, `features` and `clusters`, or under which alias."""
        if unknown := requests.keys() - set(_SCORER_METADATA):
            raise TypeError(f"set_score_request takes sample_weight, features and clusters; got {min(unknown)!r}.")
        self._requests = self._requests | requests
        return self

    def get_metadata_routing(self) -> "MetadataRequest":
        """Request `sample_weight` and `features` automatically, as scikit-learn's scorers request weights."""
        from sklearn.utils.metadata_routing import MetadataRequest, MethodMetadataRequest

        names = _SCORER_METADATA if self._accept_sample_weight() else ("features",)
        request = MetadataRequest(owner=self)
        request.score = MethodMetadataRequest(self, "score", dict.fromkeys(names)).add_auto_request(*names)
        for name, alias in self._requests.items():
            request.score.add_request(param=name, alias=alias)
        return request

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"function": get_public_name(self.function) or self.function}

    def __setstate__(self, state: dict[str, Any]) -> None:
        function = state["function"]
        vars(self).update(state, function=getattr(calibrant, function) if isinstance(function, str) else function)

    def _accept_sample_weight(self) -> bool:
        """Return whether the metric takes weights. scikit-learn's searches call this method by name."""
        return "sample_weight" in inspect.signature(self.function).parameters


def _is_metric(name: str) -> bool:
    function = getattr(calibrant, name, None)
    return inspect.isfunction(function) and "._metrics." in function.__module__ and name not in _NON_SCORING_FUNCTIONS


def make_scorer(function: str | Callable[..., object], /, *, field: str | None = None, **options: object) -> Scorer:
    """Make a scorer for `cross_validate` and `GridSearchCV`. Greater is better, so errors are negated.

    Args:
        function: A Calibrant metric or test, or its name.
        field: The attribute of its result to score, such as "slope" of `clinical_panel`. The score is minus the
            distance from the ideal value, except that a p-value or a discrimination is used directly.
        options: Keyword arguments for `function`.

    Returns:
        A callable of a fitted classifier, its input and the labels.

    Raises:
        TypeError: `function` does not accept one of `options`.

    Examples:
        >>> import calibrant as cb
        >>> from sklearn.dummy import DummyClassifier
        >>> X, y = [[0]] * 4, [0, 0, 1, 1]
        >>> cb.make_scorer("brier_score")(DummyClassifier().fit(X, y), X, y)
        -0.25
    """
    if isinstance(function, str) and not _is_metric(function):
        names = ", ".join(filter(_is_metric, dir(calibrant)))
        raise ValueError(f"The metric must be one of {names}; got {function!r}.")
    if options.get("logits"):
        raise ValueError("A scorer calls predict_proba, so it does not take logits=True.")
    metric = getattr(calibrant, function) if isinstance(function, str) else function
    inspect.signature(metric).bind(None, None, **options)  # A search would turn a typo into NaN scores.
    return Scorer(metric, field, options)
