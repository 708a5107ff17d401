"""The hyperparameters of the static models.

The constants at the top are statistical conventions, and are not tuned. Each class holds the hyperparameters of one
component, and names the study in `benchmarks/studies.py` on which `benchmarks/tune.py` evaluates them. Limits on time
or memory and numerical tolerances are defined where they are used.

A scale is the prior standard deviation of a coefficient in log-odds. Each group of features has an unknown scale with
a log-normal prior, which is given by its median and by the standard deviation of its logarithm (`LOG_STD`).
"""

SIGNIFICANT_SQUARED_Z = 9.0  # three standard errors
STRONG_LOG_BAYES_FACTOR = 3.0  # a Bayes factor of about 20 (Kass and Raftery, 1995)
WEAK_PRIOR_SCALE = 2.5  # weakly informative for a logistic regression coefficient (Gelman et al., 2008)
DEFAULT_LOG_STD = 1.0  # a scale is known to within a factor of e


class BinaryPrior:
    """The bins and the prior of the offset r in logit C = logit f + r(f). Study: binary."""

    BIN_COUNT_FACTOR = 5.0  # the number of coarse bins is this times effective_n ** BIN_COUNT_POWER
    BIN_COUNT_POWER = 0.25
    MEDIAN = 0.125  # of the scales of the shift, the slope and the long-scale group
    TAIL_MEDIAN = 0.2
    SHORT_SCALE_MEDIAN = 0.025
    LOG_STD = 0.7  # of every scale but the slope's, and of a factor that all scales share
    SLOPE_LOG_STD = 2.2
    NULL_PROB = 0.02  # the prior probability that r is 0
    RARE_CASE_WEIGHT = 0.04  # the relative weight of each node for an unusual error
    BASE_RATE_WEIGHT = 2.0  # the relative weight of each node for a changed base rate
    PSEUDOCOUNT = 0.68  # of the probability 1/2 that is mixed into f. More would bias rare events under heavy weights.
    CENTER_FRACTION = 0.7  # the slope and the hinges are centered at this fraction of the mean log-odds
    LOGIT_UNIT = 2.0  # the distance in log-odds over which a slope or a hinge changes r by its coefficient
    MAX_SMOOTHING_GAP = 10.0  # the log-odds beyond the smoothed predictions that the tail features can follow
    LONG_LENGTH_SCALE = 0.25  # as a fraction of the range of predictions. The short one is a quarter of it.


class BinaryInterval:
    """The corrections to the binary posterior's credible interval. Study: binary."""

    ROBUST_LOG_ODDS = 4.3  # the robust prior's log weight on the nodes with a large short-scale error
    DISCRETIZATION_FACTOR = 0.25  # the error within bins, as a fraction of the curve's second differences
    JENSEN_GAP_FACTOR = 1.0  # the standard error that the prior adds, as a fraction of the Jensen gap


class BinaryTest:
    """The binary test, a mixture of Bayes factors on standardized scores. Study: binary test."""

    SAFETY_FACTOR = 1.1  # on the p-value, because normal resampling and weighted counts are approximations
    NORMAL_VARIANCE = 6.0  # a count with a larger variance is resampled from a normal distribution
    PRIOR_VARIANCE = 8.0  # of each score in an alternative with m scores, times sqrt(m)
    N_BASIS_FUNCTIONS = 24


class BinaryCalibrator:
    """The shrinkage of the default binary calibrator toward the identity. Study: binary calibrator."""

    HALF_SHRINKAGE_GAIN = 0.6  # the log likelihood ratio at which half of a correction or log temperature applies
    MIN_SHRINKAGE_FACTOR = 0.05


class Clusters:
    """The design effect of clusters. Study: clusters."""

    FEW_CLUSTERS_PENALTY = 1.8  # standard errors are multiplied by 1 + this / degrees of freedom
    RESIDUAL_PSEUDOCOUNT = 10.0  # shrinks the curve that the clusters' residuals are measured from
    CONTRAST_CYCLES = 3.0  # of the cosine contrast, between the probabilities 0 and 1


class MulticlassFeatures:
    """The features of r in log C = log f + r(f). A saved calibrator stores those it needs. Study: multiclass."""

    PSEUDOCOUNT = 0.02  # of the uniform distribution that is mixed into f, so that a probability of 0 can change
    POWER_WEIGHT = 2.0  # of the shared features that are powers of f. Those on the log scale have its reciprocal.
    HINGE_OFFSET = 2.5  # the distance of the hinge in log f below the log of the uniform probability
    MIN_LOGIT_UNIT = 4.0  # log probabilities are divided by their standard deviation, but by at least this
    KERNEL_LENGTH_SCALE = 0.8  # as a fraction of the standard deviation of a class's samples
    WHITENING_POWER = 0.33  # principal axes of log f are divided by their variance to this power
    SAMPLES_PER_CENTER = 6  # the minimum for each kernel center of a class
    CENTERS_PER_CLASS = 6  # with few classes, each class adds this many kernel centers
    N_NEIGHBORS = 16
    MIN_KNN_KERNEL_SCALE = 0.25  # the nearest-neighbor correction is skipped if all kernel scales are smaller


class MulticlassPrior:
    """The prior on the coefficients of those features, and on the unresolved error. Study: multiclass interval."""

    LINEAR_MEDIAN = 0.2  # of the scales of the shared features, and of a class's bias, slope and linear features
    KERNEL_MEDIAN = 0.7
    GROUP_LOG_STD = 0.7  # of each group's scale, given the factor that the groups share
    NONZERO_ODDS = 2.0  # the prior odds that the class features have a scale above 0
    NUGGET_RATIO = 0.25  # the nugget's usual prior median, divided by the mean posterior variance of r
    LARGE_NUGGET_ODDS = 0.1  # the prior odds that the nugget is instead about 1
    MIN_GAMMA_SHAPE = 0.5  # a draw's relative variance is at most that of its log-normal divided by this
    CONCENTRATION_MEDIAN = 30.0  # of the Dirichlet random effect for repeated predictions, in observations
    CONCENTRATION_LOG_STD = 2.0


class MulticlassInterval:
    """The corrections to the multiclass estimate and interval. Study: multiclass interval."""

    RESIDUAL_WEIGHT = 0.5  # of V-ECE's residual term in the estimate
    JENSEN_GAP_FACTOR = 0.8  # the standard error that the prior adds, as a fraction of the Jensen gap
    UNIQUE_FRACTION_POWER = 0.15  # the random effect's margin scales as the fraction of unique predictions to this


class MulticlassTest:
    """Three tests that divide the significance level by Bonferroni's rule. Study: multiclass test."""

    TOP_LABEL_FRACTION = 0.28  # for the binary test of the confidence
    LIKELIHOOD_FRACTION = 0.02  # for the out-of-fold likelihood ratio. The score tests get the remainder.
    N_LEADING_FEATURES = 5  # of each group, that the score tests use
    VARIANCE_POOLING = 0.2  # the fraction of the mean variance over classes that is added to each class's variance


class Censoring:
    """The risk strata within which censoring is estimated. Study: censoring."""

    STRATA_FACTOR = 0.25  # the number of strata is this times sqrt(n_subjects), as far as MIN_STRATUM_SIZE allows
    MIN_STRATUM_SIZE = 100
    MIN_UNCENSORED = 10.0  # a stratum that censoring alone leaves with fewer subjects is merged with its neighbor
    POOLED_VARIANCE_WEIGHT = 50.0  # in events: the weight of all strata in one stratum's variance inflation


class ChangeDetection:
    """The search for change points. Study: changes."""

    SAFETY_FACTOR = 1.3  # on the p-value, because even small counts are resampled from a normal distribution
    MIN_SIDE_VARIANCE = 4.0  # of the event count, that a split requires
    MIN_SIDE_FRACTION = 0.04  # of the total variance, that a split requires


class SerialCorrelation:
    """The model of autocorrelated residuals. Study: serial."""

    INDEPENDENT_ODDS = 4.0  # the prior odds of no autocorrelation
    DRIFT_PENALTY = 2.0  # the deviance that a drift term must explain, divided by log(n_blocks)


class Comparisons:
    """Differences between the errors of two models. Study: comparisons."""

    LABEL_VARIANCE_FRACTION = 0.8  # of an estimate's variance, that comes from the labels and so cancels in a pair


class FeatureModel:
    """The additive model, the boosted trees and their stacking, for corrections by features. Study: features."""

    ADDITIVE_MEDIAN = 0.2  # of each feature's scale
    N_COSINES = 6  # of a numeric feature's rank
    LEARNING_RATE = 0.1
    LEAF_PENALTY = 2.0  # the L2 penalty on each leaf's value
    MIN_LEAF_SAMPLES = 3
    SHALLOW_LEAVES = 6
    SHALLOW_FEATURE_FRACTION = 0.5
    STACKING_STD = 0.25  # the prior standard deviation of each learner's weight
    PRIOR_ODDS = 2.0  # that the features matter


class SegmentSearch:
    """The Bayes factor of a logit shift in one segment. Study: segments."""

    SHIFT_STD = 0.4  # of the prior on that shift
    MIN_Z_VARIANCE = 2.0  # bounds on the variance that this prior adds to the segment's z-score
    MAX_Z_VARIANCE = 30.0
