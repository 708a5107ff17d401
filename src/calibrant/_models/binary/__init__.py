"""The binary model: a Gaussian process on the log-odds of the calibration function.

    logit C(f) = logit f + r(f),    r(f) = sum over groups g of s_g * w_g @ phi_g(f),    w_g ~ N(0, I)

f is the predicted probability, C(f) = P(y = 1 | f) the calibration function, and r the offset. Each group g has basis
functions phi_g, coefficients w_g and an unknown scale s_g. The posterior averages over a grid of scales by their
evidence (marginal likelihood), so the data choose between no error, a simple one such as a slope, and a complex one.

- `bins`: merges the fine histogram into the coarse bins on which r is fitted, and builds the piecewise-linear map.
- `prior`: the bases phi_g and the grid of scales s_g.
- `laplace`: the Laplace approximation to a binomial likelihood, its evidence and its posterior draws.
- `posterior`: `BinaryPosterior`, which combines these.
"""
