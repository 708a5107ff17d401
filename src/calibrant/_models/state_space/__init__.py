"""The state-space model: a calibration map whose coefficients change over time.

    binary:      logit C_t(f) = logit f + w_t @ phi(f)
    multiclass:  C_t(f) = softmax((1 + 0.3 * w_t[-1]) * log f + 0.7 * w_t[:-1])
    w_t = level_t + reverting_t + noise_t

f is the prediction, C_t the calibration function at time step t, w_t its coefficients, and phi a basis of four smooth
functions. For each coefficient, level_t is a random walk, reverting_t a mean-reverting process that may oscillate,
and noise_t is independent between steps.

- `likelihoods`: reduces the labels of one step to a Gaussian likelihood of w_t, and converts a forecast to a map.
- `filters`: a bank of Kalman filters with different dynamics, averaged by their evidence.
- `tracker`: orders the steps by time and filters again when labels arrive late. `OnlineModel` is the entry point.
"""
