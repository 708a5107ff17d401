"""Estimator classes of the multiclass methods: temperature scaling and the maps that are linear in ln p."""

from collections.abc import Sequence
from typing import Any, Self, cast

from calibrant._calibration.base import BaseCalibrator
from calibrant._calibration.binary import format_logit_term
from calibrant._calibration.fit_scaling import TemperatureLossProfile
from calibrant._data import OutcomesLike, RowOptions, validate_inputs
from calibrant._maps.formulas import RescaledMap, TemperatureMap
from calibrant._maps.primitives import CalibrationMap
from calibrant._storage.schema import from_fields, to_fields
from calibrant._utils.arrays import Array, ArrayLike, Label
from calibrant._utils.threads import set_thread_limit


class TemperatureScaling(BaseCalibrator):
    """Temperature scaling (Guo, Pleiss, Sun and Weinberger, 2017): softmax(x / T), with T > 0.

    x is the logits, or the log of the input probabilities. The predicted class is preserved.

    Examples:
        >>> import calibrant as cb
        >>> scores, labels = [0.1, 0.9] * 500, [0, 1, 0, 1, 0, 1, 1, 0] * 125
        >>> cb.TemperatureScaling().fit(scores, labels).predict_proba([0.9]).round(2)
        array([[0.25, 0.75]])
    """

    method = "temperature"

    _profile: TemperatureLossProfile | None = None  # Set only by `partial_fit`.

    def set_map(self, fitted_map: CalibrationMap, classes: Sequence[Label], X: ArrayLike | None = None) -> Self:
        self._profile = None
        return super().set_map(fitted_map, classes, X)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        profile = state.pop("_profile", None)
        return state if profile is None else state | {"_profile_fields": to_fields(profile)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if profile_fields := self.__dict__.pop("_profile_fields", None):
            self._profile = cast(TemperatureLossProfile, from_fields(profile_fields))

    def partial_fit(
        self,
        X: ArrayLike,
        y: OutcomesLike,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        ignore_label: Label | None = None,
        class_axis: int | None = None,
    ) -> Self:
        """Add a batch, and set the temperature to the optimum over all batches so far. No batch is stored.

        The parameters are those of `fit`, and `sample_weight` must be on the same scale in all batches.

        Returns:
            This calibrator.
        """
        if self._profile is None and hasattr(self, "map_"):
            raise ValueError("partial_fit cannot continue after fit or load. Create a new TemperatureScaling.")
        if classes is None:
            classes = self.score_classes_ if self._profile else self.classes
        options = RowOptions(logits=self.logits, classes=classes, class_axis=class_axis)
        options |= RowOptions(sample_weight=sample_weight, ignore_label=ignore_label)
        with set_thread_limit(self.n_jobs):
            data = validate_inputs(X, y, options, is_batch=True, purpose="fit")
            if data.is_multi_label:
                raise ValueError("partial_fit does not support multi-label input. Call fit.")
            if not data.n_samples:
                return self
            if self._profile and data.class_names != self.score_classes_:
                raise ValueError("This batch has other classes than the earlier ones.")
            profile = TemperatureLossProfile.from_batch(data, self._profile)
        fitted_map = TemperatureMap(self.logits, data.is_binary, profile.find_inverse_temperature())
        self.set_map(fitted_map, data.class_names, X)._set_class_axis(X, class_axis)
        self._profile = profile
        return self

    @property
    def temperature_(self) -> float:
        """The temperature T; for multi-label input, one per label."""
        return self._get_map_parameter(lambda temperature_map: 1 / temperature_map.inverse_temperature)

    def format_equation(self) -> str | None:
        if len(self.classes_) == 2:
            return f"sigmoid({format_logit_term(self.logits)} / {self.temperature_:.4g})"
        return f"softmax({'scores' if self.logits else 'ln(p)'} / {self.temperature_:.4g})"


class EnsembleTemperatureScaling(BaseCalibrator):
    """Ensemble temperature scaling (Zhang, Kailkhura and Han, 2020): w1 softmax(ln p / T) + w2 p + w3 / k.

    p is the input probabilities, k is the number of classes, and the weights sum to 1. The predicted class is
    preserved.

    Examples:
        >>> import calibrant as cb
        >>> scores, labels = [0.1, 0.9] * 500, [0, 1, 0, 1, 0, 1, 1, 0] * 125
        >>> cb.EnsembleTemperatureScaling().fit(scores, labels).predict_proba([0.9]).round(2)
        array([[0.25, 0.75]])
    """

    method = "ets"

    @property
    def temperature_(self) -> float:
        """The temperature T."""
        return self._get_map_parameter(lambda mixture: 1 / mixture.temperature_map.inverse_temperature)

    @property
    def weights_(self) -> Array:
        """The mixture weights w1, w2 and w3."""
        return self._get_map_parameter(lambda mixture: mixture.mixture_weights)

    def format_equation(self) -> str | None:
        (w1, w2, w3), n_classes = self.weights_, len(self.classes_)
        return f"{w1:.3f} softmax(ln(p) / {self.temperature_:.4g}) + {w2:.3f} p + {w3:.3f} / {n_classes}"


def _get_linear_map(fitted_map: Any) -> Any:
    return fitted_map.base_map if isinstance(fitted_map, RescaledMap) else fitted_map


def _get_temperature(fitted_map: Any) -> float:
    if isinstance(fitted_map, RescaledMap):
        return 1 / fitted_map.factor
    return 1 / fitted_map.temperature_map.inverse_temperature if fitted_map.temperature_map else 1.0


class LinearCalibrator(BaseCalibrator):
    """The fitted attributes of softmax(W ln p + b), in the order of `score_classes_`.

    p is the input after temperature scaling by `temperature_` and smoothing by `mixing_`.
    """

    @property
    def weights_(self) -> Array:
        """The matrix W, of shape (n_classes, n_classes); for a vector method, its diagonal."""
        return self._get_map_parameter(lambda fitted_map: _get_linear_map(fitted_map).weights)

    @property
    def bias_(self) -> Array:
        """The intercept b, of shape (n_classes,)."""
        return self._get_map_parameter(lambda fitted_map: _get_linear_map(fitted_map).bias)

    @property
    def temperature_(self) -> float:
        """The temperature that is applied first. For the unstructured methods it is 1, unless the logits saturate."""
        return self._get_map_parameter(_get_temperature)

    @property
    def mixing_(self) -> float:
        """The weight of the uniform distribution that is mixed in after temperature scaling."""
        return self._get_map_parameter(lambda fitted_map: _get_linear_map(fitted_map).smoothing)


class VectorScaling(LinearCalibrator):
    """Vector scaling (Guo, Pleiss, Sun and Weinberger, 2017): softmax(v * ln p + b), for input probabilities p.

    Examples:
        >>> import calibrant as cb
        >>> scores, labels = [0.1, 0.9] * 500, [0, 1, 0, 1, 0, 1, 1, 0] * 125
        >>> cb.VectorScaling().fit(scores, labels).predict_proba([0.9]).round(2)
        array([[0.25, 0.75]])
    """

    method = "vector"


class MatrixScaling(LinearCalibrator):
    """Matrix scaling (Guo, Pleiss, Sun and Weinberger, 2017): softmax(W ln p + b), for input probabilities p.

    W has n_classes^2 free parameters, so the fit needs many samples per class.

    Examples:
        >>> import calibrant as cb
        >>> scores, labels = [0.1, 0.9] * 500, [0, 1, 0, 1, 0, 1, 1, 0] * 125
        >>> cb.MatrixScaling().fit(scores, labels).predict_proba([0.9]).round(2)
        array([[0.25, 0.75]])
    """

    method = "matrix"


class StructuredVectorScaling(LinearCalibrator):
    """Structured vector scaling, or SVS (Berta, Holzmüller, Jordan and Bach, 2026): softmax(z + v * z + b).

    z is the log of the temperature-scaled probabilities. For k classes and n samples, the penalty
    (k / n)(|b|^2 + |v|^2) is added to the mean log loss.

    Examples:
        >>> import calibrant as cb
        >>> scores, labels = [0.1, 0.9] * 500, [0, 1, 0, 1, 0, 1, 1, 0] * 125
        >>> cb.StructuredVectorScaling().fit(scores, labels).predict_proba([0.9]).round(2)
        array([[0.25, 0.75]])
    """

    method = "svs"


class StructuredMatrixScaling(LinearCalibrator):
    """Structured matrix scaling, or SMS (Berta, Holzmüller, Jordan and Bach, 2026): softmax(z + v * z + M z + b).

    It extends `StructuredVectorScaling` by a matrix M with a zero diagonal and the penalty (k (k - 1) / n) |M|^2.

    Examples:
        >>> import calibrant as cb
        >>> scores, labels = [0.1, 0.9] * 500, [0, 1, 0, 1, 0, 1, 1, 0] * 125
        >>> cb.StructuredMatrixScaling().fit(scores, labels).predict_proba([0.9]).round(2)
        array([[0.25, 0.75]])
    """

    method = "sms"
