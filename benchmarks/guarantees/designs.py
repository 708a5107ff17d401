"""Sampling designs with known population values: the columns of the guarantee matrix."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, logit, ndtr, ndtri, softmax

GRID_SIZE = 20_000
GRADE_EDGES = np.array([-1.5, -0.9, -0.3, 0.3, 0.9, 1.5])  # in standard deviations of the score


@dataclass(frozen=True)
class Design:
    """A population of scores, and how rows are drawn from it.

    Attributes:
        n_samples: Rows before any undersampling.
        mean_logit: With `logit_std`, the normal distribution of the predicted log-odds.
        cluster_count: Clusters of equal size; 0 for independent rows.
        score_correlation: Of the latent scores within a cluster.
        residual_correlation: Of the latent label noise within a cluster.
        negative_weight: Negatives are kept with the inverse of this probability.
        low_score_weight: The same for rows whose score is in the lower half.
        stratum_weight: The same for a random half of the rows.
        hard_negatives: Whether `negative_weight` applies only to the lower four fifths of the scores.
        log_weight_std: Of further log-normal weights that are independent of everything else.
    """

    n_samples: int = 1000
    mean_logit: float = -1.0
    logit_std: float = 1.2
    is_graded: bool = False
    cluster_count: int = 0
    score_correlation: float = 0.0
    residual_correlation: float = 0.0
    negative_weight: float = 1.0
    low_score_weight: float = 1.0
    stratum_weight: float = 1.0
    hard_negatives: bool = False
    log_weight_std: float = 0.0

    def discretize(self, z):
        """Replace standard normal scores by the center of their grade, if the design is graded."""
        return (np.searchsorted(GRADE_EDGES, z) - 3) * 0.6 if self.is_graded else z

    def compute_true_logits(self, logits, is_calibrated):
        return logits if is_calibrated else self.mean_logit + 0.3 + 0.75 * (logits - self.mean_logit)

    def draw_normals(self, rng, correlation, width=1):
        """Return standard normals, shape (n_samples, width), with this correlation within a cluster."""
        normals = rng.normal(size=(self.n_samples, width))
        if not correlation:
            return normals
        shared = rng.normal(size=(self.cluster_count, width))[np.arange(self.n_samples) % self.cluster_count]
        return np.sqrt(correlation) * shared + np.sqrt(1 - correlation) * normals

    def select_rows(self, rng, z, is_negative):
        """Return the mask of sampled rows, and their `sample_weight` and `clusters`."""
        weights = np.where(is_negative & (z < (0.84 if self.hard_negatives else np.inf)), self.negative_weight, 1.0)
        weights = weights * np.where(z < 0, self.low_score_weight, 1.0)
        if self.stratum_weight != 1:
            weights = weights * np.where(rng.random(self.n_samples) < 0.5, self.stratum_weight, 1.0)
        mask, options = rng.random(self.n_samples) * weights < 1, {}
        weights = weights * np.exp(self.log_weight_std * rng.normal(size=self.n_samples))
        if np.ptp(weights):
            options["sample_weight"] = weights[mask]
        if self.cluster_count:
            options["clusters"] = (np.arange(self.n_samples) % self.cluster_count)[mask]
        return mask, options

    def draw_binary(self, rng, is_calibrated):
        """Return predictions, labels and options."""
        z = self.discretize(self.draw_normals(rng, self.score_correlation)[:, 0])
        logits = self.mean_logit + self.logit_std * z
        uniforms = ndtr(self.draw_normals(rng, self.residual_correlation)[:, 0])
        y = uniforms < expit(self.compute_true_logits(logits, is_calibrated))
        mask, options = self.select_rows(rng, z, ~y)
        return expit(logits[mask]), y[mask].astype(int), options

    def compute_class_probs(self, z, is_calibrated):
        """Return predicted and true probabilities of three classes, from scores of shape (n, 2)."""
        logits = self.mean_logit + self.logit_std * z
        return tuple(
            softmax(np.column_stack([np.zeros(len(z)), class_logits - np.log(2)]), axis=1)
            for class_logits in (logits, self.compute_true_logits(logits, is_calibrated))
        )

    def draw_multiclass(self, rng, is_calibrated):
        """`draw_binary` for three classes, of which class 0 is the negative one."""
        z = self.discretize(self.draw_normals(rng, self.score_correlation, 2))
        probs, true_probs = self.compute_class_probs(z, is_calibrated)
        y = (true_probs.cumsum(axis=1)[:, :-1] < ndtr(self.draw_normals(rng, self.residual_correlation))).sum(axis=1)
        mask, options = self.select_rows(rng, z[:, 0], y == 0)
        return probs[mask], y[mask], options

    @cached_property
    def multiclass_error(self):
        """The population's full L1 error when it is miscalibrated."""
        axis = self.discretize(ndtri((np.arange(400) + 0.5) / 400))
        probs, true_probs = self.compute_class_probs(np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2), False)
        return np.abs(probs - true_probs).sum(axis=1).mean()

    @cached_property
    def population(self):
        """The miscalibrated binary population, on a grid of equally likely scores."""
        logits = self.mean_logit + self.logit_std * self.discretize(ndtri((np.arange(GRID_SIZE) + 0.5) / GRID_SIZE))
        return Population(expit(logits), expit(self.compute_true_logits(logits, False)))


@dataclass(frozen=True, eq=False)
class Population:
    """Equally likely predictions in rising order, and the true probability at each."""

    probs: np.ndarray
    true_probs: np.ndarray

    def compute_brier(self, probs):
        return np.mean((probs - self.true_probs) ** 2 + self.true_probs * (1 - self.true_probs))

    def compute_log_loss(self, probs):
        return -np.mean(self.true_probs * np.log(probs) + (1 - self.true_probs) * np.log1p(-probs))

    def compute_rate(self, low, high):
        """Return the event rate among predictions from `low` up to `high`."""
        return self.true_probs[(self.probs >= low) & (self.probs < high)].mean()

    def compute_recall(self, threshold):
        return self.true_probs[self.probs >= threshold].sum() / self.true_probs.sum()

    @cached_property
    def panel(self):
        """The value of each measure of `clinical_panel`."""
        f, c = self.probs, self.true_probs
        codes = np.unique(f, return_inverse=True)[1]
        positives, negatives, gaps = np.bincount(codes, c), np.bincount(codes, 1 - c), np.abs(c - f)
        return {
            "ici": gaps.mean(),
            "e50": np.median(gaps),
            "e90": np.quantile(gaps, 0.9),
            "observed_expected": c.mean() / f.mean(),
            "intercept": brentq(lambda shift: expit(logit(f) + shift).mean() - c.mean(), -5, 5),
            "slope": 0.75,
            "auroc": positives @ (negatives.cumsum() - negatives / 2) / positives.sum() / negatives.sum(),
            "brier": self.compute_brier(f),
            "skill": 1 - self.compute_brier(f) / self.compute_brier(c.mean()),
        }


def cluster(design, count, shared):
    """Return `design` in `count` clusters that share their "scores", their "residuals" or "both"."""
    return replace(
        design,
        cluster_count=count,
        score_correlation=0.0 if shared == "residuals" else 1.0 if shared == "scores" else 0.5,
        residual_correlation=0.0 if shared == "scores" else 0.2,
    )


BASE, RARE = Design(), Design(mean_logit=-5.3)
LABEL_WEIGHTS = Design(8000, mean_logit=-2.5, negative_weight=500)
DESIGNS = {
    "independent": BASE,
    "50 rows": replace(BASE, n_samples=50),
    "1% events": RARE,
    "label weights 500": LABEL_WEIGHTS,
    "label weights 20": Design(4000, mean_logit=-2.5, negative_weight=20),
    "score weights 500": Design(10_000, low_score_weight=500),
    "score weights 20": Design(2000, low_score_weight=20),
    "survey weights": replace(BASE, log_weight_std=1.0),
    **{
        f"{count} clusters, {shared}": cluster(Design(1500), count, shared)
        for count in (10, 30, 300)
        for shared in ("scores", "residuals")
    },
    "graded": replace(BASE, is_graded=True),
    "50 rows + 1% events": replace(RARE, n_samples=50),
    "50 rows + graded": replace(BASE, n_samples=50, is_graded=True),
    "1% events + graded": replace(RARE, is_graded=True),
    "1% events + label weights": replace(RARE, n_samples=10_000, negative_weight=200),
    "1% events + score weights": replace(RARE, n_samples=4000, low_score_weight=50),
    "1% events + survey weights": replace(RARE, n_samples=2000, log_weight_std=1.0),
    "1% events + stratum weights": replace(RARE, n_samples=4000, stratum_weight=50),
    "1% events + 10 clusters": cluster(RARE, 10, "residuals"),
    "1% events + 30 clusters": cluster(replace(RARE, n_samples=1500), 30, "both"),
    "label + score weights": replace(LABEL_WEIGHTS, n_samples=6000, negative_weight=200, hard_negatives=True),
    "label + survey weights": replace(LABEL_WEIGHTS, negative_weight=100, log_weight_std=0.7),
    "label weights + graded": replace(LABEL_WEIGHTS, is_graded=True),
    "label weights + 30 clusters": cluster(replace(LABEL_WEIGHTS, negative_weight=100), 30, "both"),
    "score weights + 30 clusters": cluster(Design(3000, low_score_weight=50), 30, "both"),
    "graded + 30 clusters": cluster(Design(1500, is_graded=True), 30, "both"),
}
