"""The multiclass model: a softmax regression on features of the predicted probability vector.

    C(f) = softmax(log f + r(f)),    r_c(f) = w @ psi_c(f) + v_c @ phi_c(f),    w ~ N(0, D),    v_c ~ N(0, S)

f is the predicted probability vector, C(f) = E[one-hot label | f] the calibration function, and r_c the offset of
class c. The *shared* features psi_c, such as log f_c for the temperature, have one coefficient vector w. The *class*
features phi_c have coefficients v_c for each class: a bias, a slope, and linear and kernel features in two embeddings
of f. S is diagonal with one scale for each of those groups, and D with one for each shared feature.
All scales are estimated from their evidence.

- `features`: the formulas of psi and phi, and the calibration map that applies them.
- `design`: chooses the features from the predictions, evaluates them, and samples classes if there are many.
- `evidence`: Hessian estimates, and the prior scales that follow from them.
- `solver`: finds the posterior mode by conjugate gradients, and draws from the Laplace approximation.
- `refinements`: corrections that the features cannot express, from neighbors, duplicates and confused classes.
- `variogram`: measures the variance of the error that the fit has not resolved, from neighboring samples.
- `posterior`: `MulticlassPosterior`, which combines these.

Unless stated otherwise, arrays are float32 and have the classes first, as in (n_classes, n_samples).
"""
