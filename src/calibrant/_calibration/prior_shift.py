"""The calibrator for a change in the class frequencies."""

from typing import Self, cast

import numpy as np

from calibrant._calibration.base import BaseCalibrator, FitNotion
from calibrant._calibration.binary import format_logistic, format_logit_term
from calibrant._calibration.class_ratios import ClassPrior, fit_prior_shift
from calibrant._data import OutcomesLike, RowOptions, validate_inputs
from calibrant._data.features import FeaturesLike
from calibrant._data.scores import convert_scores, resolve_class_axis
from calibrant._data.validation import is_multi_output
from calibrant._maps.formulas import TemperatureMap
from calibrant._utils.arrays import Array, ArrayLike, Label, to_host
from calibrant._utils.threads import set_thread_limit


class PriorShift(BaseCalibrator):
    """Prior-shift correction: multiply the probabilities by new prior / old prior, and normalize them.

    `fit` estimates the priors that are not specified:

    - With only `old_prior`, the new prior is the label frequencies. Without labels, it is the maximum-likelihood
      estimate from the predictions (Saerens, Latinne and Decaestecker, 2002).
    - With only `new_prior`, the old prior is the label frequencies.
    - With neither, the ratio is the one that makes the mean prediction equal the label frequencies.

    Args:
        old_prior: The class frequencies in the classifier's training data, after any undersampling.
        new_prior: The class frequencies in deployment. For two classes, either prior may be the positive class's alone.

    Examples:
        >>> import calibrant as cb
        >>> cb.PriorShift(old_prior=0.5, new_prior=0.1).fit([0.5]).predict_proba([0.9]).round(2)
        array([[0.5, 0.5]])
    """

    method = "prior-shift"

    def __init__(
        self,
        *,
        old_prior: ClassPrior | None = None,
        new_prior: ClassPrior | None = None,
        logits: bool = False,
        classes: ArrayLike | None = None,
        n_jobs: int | None = None,
    ) -> None:
        super().__init__(logits=logits, classes=classes, n_jobs=n_jobs)
        self.old_prior = old_prior
        self.new_prior = new_prior

    def fit(
        self,
        X: ArrayLike,
        y: OutcomesLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        classes: ArrayLike | None = None,
        clusters: ArrayLike | None = None,
        ignore_label: Label | None = None,
        class_axis: int | None = None,
        notion: FitNotion | None = None,
        features: FeaturesLike | None = None,
    ) -> Self:
        """Estimate the shift. The parameters are those of `BaseCalibrator.fit`, but `old_prior` makes `y` optional."""
        if notion not in (None, "full") or (y is not None and is_multi_output(X, y)):
            raise ValueError("PriorShift is for classes that exclude each other. Fit one to each label's column.")
        if y is not None:
            return super().fit(
                X,
                y,
                sample_weight,
                classes=classes,
                clusters=clusters,
                ignore_label=ignore_label,
                class_axis=class_axis,
                features=features,
            )
        if features is not None:
            raise ValueError("features requires labels; got y=None.")
        if self.old_prior is None:
            raise ValueError(
                "PriorShift requires y to be passed, but the target y is None. "
                "Without labels it needs old_prior: the class frequencies in the classifier's training data."
            )
        scores, _ = convert_scores(X, self.logits)
        axis = resolve_class_axis(scores, class_axis, self.logits, has_labels=False)
        classes = self.classes if classes is None else classes
        # Validation requires labels, so every sample gets the first class as a placeholder.
        first_class = 0 if classes is None else to_host(classes, "classes")[0]
        placeholders = np.full(scores.shape[:axis] + scores.shape[axis + 1 :], first_class)
        options = RowOptions(
            logits=self.logits, classes=classes, sample_weight=sample_weight, clusters=clusters, class_axis=axis
        )
        with set_thread_limit(self.n_jobs):
            data = validate_inputs(scores if classes is None else X, placeholders, options, purpose="fit")
            fitted_map = fit_prior_shift(data, self.old_prior, self.new_prior, has_labels=False)
        self.set_map(fitted_map, data.class_names, X)._set_class_axis(X, class_axis)
        return self

    @property
    def ratio_(self) -> Array:
        """New prior over old prior, up to a common factor, of shape (n_classes,)."""
        return np.exp(cast(Array, cast(TemperatureMap, self._get_fitted_map()).bias))

    def format_equation(self) -> str | None:
        if len(self.classes_) > 2:
            return None
        negative, positive = np.log(self.ratio_)
        return format_logistic({format_logit_term(self.logits): 1, "": positive - negative})
