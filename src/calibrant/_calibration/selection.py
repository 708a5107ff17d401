"""Comparison of calibrators by cross-validation."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Unpack

from calibrant._calibration.crossfit import (
    Gain,
    Learner,
    Recalibrator,
    compute_loss_reduction,
    cross_predict,
    make_learner,
    make_map_learner,
)
from calibrant._calibration.methods import METHODS
from calibrant._data import CalibrationData, OutcomesLike, RowOptions, add_row_options, validate_inputs
from calibrant._data.notions import resolve_notion
from calibrant._statistics.sampling import N_FOLDS
from calibrant._utils import limits
from calibrant._utils.arrays import ArrayLike

if TYPE_CHECKING:
    import polars as pl

_UNCALIBRATED_NAME = "leave it alone"
_MAX_SMS_CLASSES = 200  # With more, structured matrix scaling would dominate the running time.


@dataclass(frozen=True)
class CalibratorComparison:
    """The result of `compare_calibrators`.

    Attributes:
        gains: The out-of-fold losses and gains by calibrator name, in increasing order of Brier score. The entry
            "leave it alone" is the uncalibrated input.
    """

    gains: dict[str, Gain]

    @property
    def best(self) -> str:
        """The calibrator with the lowest Brier score among those with a significant gain, or else "leave it alone"."""
        return next((name for name, gain in self.gains.items() if gain.brier_gain.low > 0), _UNCALIBRATED_NAME)

    def to_frame(self) -> "pl.DataFrame":
        """Return the losses and gains as a Polars data frame, with a row per calibrator."""
        import polars as pl

        def build_row(name: str, gain: Gain) -> dict[str, object]:
            row: dict[str, object] = {"calibrator": name}
            for loss in ("brier", "log_loss"):
                reduction = getattr(gain, f"{loss}_gain")
                row |= {loss: getattr(gain, loss), f"{loss}_gain": reduction.estimate}
                row |= {f"{loss}_gain_low": reduction.low, f"{loss}_gain_high": reduction.high}
            return row | {"best": name == self.best}

        return pl.DataFrame([build_row(name, gain) for name, gain in self.gains.items()])

    def __str__(self) -> str:
        width = max(map(len, self.gains))
        lines = [f"{name:{width}}  Brier {gain.brier:.4f}  gain {gain.brier_gain}" for name, gain in self.gains.items()]
        lowest = next(iter(self.gains))
        reason = "" if self.best == lowest else f" The Brier score of {lowest} is lower, but its gain could be 0."
        return "\n".join([*lines, f"Best: {self.best}.{reason}"])


def _make_default_learners(data: CalibrationData, seed: int) -> dict[str, Learner]:
    if data.is_binary:
        names = ["calibrant", "temperature", "platt", "quadratic", "beta", "isotonic"]
    elif data.n_classes > limits.MAX_MODELED_CLASSES:
        names = ["temperature", "ets"]
    else:
        names = ["calibrant", "temperature", "ets", "svs", *(["sms"] if data.n_classes <= _MAX_SMS_CLASSES else [])]
    return {name: make_map_learner(METHODS[name].configure({"seed": seed}).fit) for name in names}


@add_row_options
def compare_calibrators(
    probs: ArrayLike,
    y: OutcomesLike,
    *,
    calibrators: Mapping[str, Recalibrator] | None = None,
    notion: Literal["full", "top-label"] = "full",
    confidence_level: float = 0.95,
    n_outer: int = N_FOLDS,
    seed: int = 0,
    **options: Unpack[RowOptions],
) -> CalibratorComparison:
    """Compare calibrators with each other and with the uncalibrated probabilities, by cross-validation.

    Args:
        probs: Predictions, of shape (n_samples,) or (n_samples, n_classes).
        y: Labels, of shape (n_samples,), or other outcomes such as `Counts`.
        calibrators: Unfitted calibrators or classifiers, by name. The default depends on the number of classes.
        notion: "top-label" calibrates only the probability of the predicted class.
        confidence_level: The level of the intervals around the gains.
        n_outer: The number of folds.
        seed: The random seed of the folds and of the default calibrators.

    Returns:
        The out-of-fold losses and gains, and the best calibrator.

    Examples:
        >>> import calibrant as cb
        >>> scores, labels = [0.1, 0.9] * 500, [0, 1, 0, 1, 0, 1, 1, 0] * 125
        >>> cb.compare_calibrators(scores, labels, calibrators={"platt": cb.PlattScaling()}).best
        'platt'
    """
    limits.check_choice(notion, "notion", ("full", "top-label"))
    data = validate_inputs(probs, y, options)
    confidence_level = limits.check_confidence_level(confidence_level)
    if data.is_multi_label:
        raise ValueError("compare_calibrators does not support multi-label input. Pass one label at a time.")
    data = resolve_notion(notion, data, fits_model=False).reduce(data)
    if calibrators is None:
        learners = _make_default_learners(data, seed)
    else:
        learners = {name: make_learner(calibrator, seed) for name, calibrator in calibrators.items()}
    gains = {_UNCALIBRATED_NAME: compute_loss_reduction(data, None, confidence_level)}
    for name, learner in learners.items():
        gains[name] = compute_loss_reduction(data, cross_predict(data, learner, n_outer, seed), confidence_level)
    return CalibratorComparison(dict(sorted(gains.items(), key=lambda item: item[1].brier)))
