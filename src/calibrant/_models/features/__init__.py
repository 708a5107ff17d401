"""The model given the samples' features: a stacked ensemble that corrects a calibrator's log-odds.

    logit C(f, x) = logit g(f) + r(f, x),    r = sum over learners j of a_j * r_j,    a_j >= 0

f is the predicted probability, x the features, C(f, x) = P(y = 1 | f, x), and g a calibrator that uses f alone. Each
learner fits an offset r_j, and the stacking weights a_j are fitted to the learners' out-of-fold predictions.

- `problem`: the learners' input and output, and the discretization of each feature into integer codes.
- `additive`: one learner, a Bayesian additive model.
- `boosting`: two learners, gradient-boosted trees from LightGBM.
- `stacking`: `fit_correction`, which runs the learners and fits a_j. All a_j are 0 unless the features help.
"""
