"""Estimator classes of the binary methods. With more classes, each fits one-vs-rest maps and normalizes the output."""

from collections.abc import Mapping

from calibrant._calibration.base import BaseCalibrator
from calibrant._maps.formulas import PolynomialMap
from calibrant._summary.bins import DEFAULT_N_BINS, BinStrategy
from calibrant._utils.arrays import Array, ArrayLike


def format_logistic(coefficients: Mapping[str, float]) -> str:
    """Format "sigmoid(...)" of a linear combination, from the coefficient of each term. The intercept's key is ""."""
    # Adding 0 turns a negative zero into a positive one.
    terms = " + ".join(f"{value + 0:.4g} {term}".strip() for term, value in coefficients.items())
    return f"sigmoid({terms.replace('+ -', '- ')})"


def format_logit_term(logits: bool) -> str:
    """Return the name of the log-odds in an equation."""
    return "score" if logits else "logit(p)"


def _format_polynomial(fitted_map: object) -> str | None:
    if not isinstance(fitted_map, PolynomialMap):  # There is one polynomial per class.
        return None
    x = format_logit_term(fitted_map.scale.logits)
    return format_logistic(dict(zip(("", x, f"{x}^2"), fitted_map.coefficients, strict=False)))


class PlattScaling(BaseCalibrator):
    """Platt scaling (Platt, 1999): sigmoid(a x + b), where x is the logit of the input probability.

    Because x is the logit, the family includes the identity, and calibrated input can be returned unchanged.

    Examples:
        >>> import calibrant as cb
        >>> scores, labels = [0.1, 0.9] * 500, [0, 1, 0, 1, 0, 1, 1, 0] * 125
        >>> cb.PlattScaling().fit(scores, labels).predict_proba([0.9]).round(2)
        array([[0.25, 0.75]])
    """

    method = "platt"

    @property
    def slope_(self) -> float | Array:
        """The coefficient a; with more than two classes, one per class."""
        return self._get_map_parameter(lambda polynomial: float(polynomial.coefficients[1]))

    @property
    def intercept_(self) -> float | Array:
        """The intercept b; with more than two classes, one per class."""
        return self._get_map_parameter(lambda polynomial: float(polynomial.coefficients[0]))

    def format_equation(self) -> str | None:
        return _format_polynomial(self._get_fitted_map())


class QuadraticScaling(BaseCalibrator):
    """Quadratic scaling: sigmoid(a + b x + c x^2), where x is the logit of the input probability.

    The map may decrease within the range of the training scores, but not outside it.

    Examples:
        >>> import calibrant as cb
        >>> scores, labels = [0.1, 0.9] * 500, [0, 1, 0, 1, 0, 1, 1, 0] * 125
        >>> cb.QuadraticScaling().fit(scores, labels).predict_proba([0.9]).round(2)
        array([[0.25, 0.75]])
    """

    method = "quadratic"

    @property
    def coefficients_(self) -> Array:
        """The coefficients a, b and c, of shape (3,); with more than two classes, of shape (n_classes, 3)."""
        return self._get_map_parameter(lambda polynomial: polynomial.coefficients)

    def format_equation(self) -> str | None:
        return _format_polynomial(self._get_fitted_map())


class BetaCalibration(BaseCalibrator):
    """Beta calibration (Kull, Silva Filho and Flach, 2017): sigmoid(a ln p - b ln(1 - p) + c), with a, b >= 0.

    Examples:
        >>> import calibrant as cb
        >>> scores, labels = [0.1, 0.9] * 500, [0, 1, 0, 1, 0, 1, 1, 0] * 125
        >>> cb.BetaCalibration().fit(scores, labels).predict_proba([0.9]).round(2)
        array([[0.25, 0.75]])
    """

    method = "beta"

    @property
    def a_(self) -> float | Array:
        """The exponent of the input probability p; with more than two classes, one per class."""
        return self._get_map_parameter(lambda beta_map: float(beta_map.weights[1]))

    @property
    def b_(self) -> float | Array:
        """The exponent of 1 - p; with more than two classes, one per class."""
        return self._get_map_parameter(lambda beta_map: float(beta_map.weights[0]))

    @property
    def c_(self) -> float | Array:
        """The intercept; with more than two classes, one per class."""
        return self._get_map_parameter(lambda beta_map: float(beta_map.bias[1]))

    def format_equation(self) -> str | None:
        if len(self.classes_) > 2:
            return None
        return format_logistic({"ln(p)": float(self.a_), "ln(1 - p)": -float(self.b_), "": float(self.c_)})


class IsotonicCalibration(BaseCalibrator):
    """Isotonic calibration (Zadrozny and Elkan, 2002): the non-decreasing least-squares fit to the labels.

    The map is linear between the constant blocks, and constant outside the range of the training scores. For n samples,
    its output is at least 1 / (2 (n + 1)) away from 0 and 1.

    Examples:
        >>> import calibrant as cb
        >>> scores, labels = [0.1, 0.9] * 500, [0, 1, 0, 1, 0, 1, 1, 0] * 125
        >>> cb.IsotonicCalibration().fit(scores, labels).predict_proba([0.9]).round(2)
        array([[0.25, 0.75]])
    """

    method = "isotonic"

    @property
    def knots_(self) -> Array | list[Array]:
        """The scores at the knots of the piecewise-linear map; with more than two classes, an array per class."""
        return self._get_map_parameter(lambda isotonic_map: isotonic_map.knots, is_ragged=True)

    @property
    def values_(self) -> Array | list[Array]:
        """The calibrated probability at each of `knots_`."""
        return self._get_map_parameter(lambda isotonic_map: isotonic_map.values, is_ragged=True)


class HistogramBinning(BaseCalibrator):
    """Histogram binning (Zadrozny and Elkan, 2001): the observed event rate in each bin of the input probability.

    An empty bin gets the base rate. For n samples, the output is at least 1 / (2 (n + 1)) away from 0 and 1.

    Args:
        bins: The number of bins.
        strategy: "uniform" for bins of equal width, or "quantile" for bins of equal mass.

    Examples:
        >>> import calibrant as cb
        >>> scores, labels = [0.1, 0.9] * 500, [0, 1, 0, 1, 0, 1, 1, 0] * 125
        >>> cb.HistogramBinning().fit(scores, labels).predict_proba([0.9]).round(2)
        array([[0.25, 0.75]])
    """

    method = "histogram"

    def __init__(
        self,
        *,
        logits: bool = False,
        classes: ArrayLike | None = None,
        bins: int = DEFAULT_N_BINS,
        strategy: BinStrategy = "uniform",
        n_jobs: int | None = None,
    ) -> None:
        super().__init__(logits=logits, classes=classes, n_jobs=n_jobs)
        self.bins = bins
        self.strategy = strategy

    @property
    def edges_(self) -> Array | list[Array]:
        """The lower edge of each bin; with more than two classes, an array per class."""
        return self._get_map_parameter(lambda histogram: histogram.edges, is_ragged=True)

    @property
    def values_(self) -> Array | list[Array]:
        """The calibrated probability of each bin, in the shape of `edges_`."""
        return self._get_map_parameter(lambda histogram: histogram.values, is_ragged=True)
