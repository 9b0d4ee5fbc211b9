"""Templates under each statistical model, against statsmodels, SciPy and ODRPACK.

See docs/benchmarks.md.
"""

import harness  # isort: skip

import warnings

import numpy as np
import odrpack
import statsmodels.api as sm
from harness import print_header, print_row
from scipy import optimize, stats
from statsmodels.base.model import GenericLikelihoodModel

from bharal import SymbolicRegressor

ROW_COUNTS, SEED_COUNT = (40, 400), 5
CURVE, START = "a*x/(b + x)", (7, 1.5)


def evaluate_curve(x, a, b):
    return a * x / (b + x)


def fit_template(template, x, y, loss="auto", **fit_options):
    """Return the values and the standard errors of the constants."""
    model = SymbolicRegressor(template=template, loss=loss, max_evaluations=5000)
    constants = model.fit({"x": x}, y, **fit_options).formula_.estimates.constants
    return np.transpose([constant[1:] for constant in constants])


def compare_censored(x, rng):
    y = (evaluate_curve(x, *START) + rng.normal(0, 0.4, len(x))).clip(4.5)

    class Tobit(GenericLikelihoodModel):
        def loglikeobs(self, parameters):
            z = (y - evaluate_curve(x, *parameters[:2])) / np.exp(parameters[2])
            return np.where(y > 4.5, stats.norm.logpdf(z) - parameters[2], stats.norm.logcdf(z))

    peer = Tobit(y).fit([*START, -1], "nm", maxiter=5000, xtol=1e-9, ftol=1e-12, disp=False)
    actual = fit_template(CURVE, x, y, "squared", censoring=-1 * (y == 4.5))
    return actual, (peer.params[:2], peer.bse[:2])


def compare_mixed(x, rng):
    groups = rng.integers(len(x) // 5, size=len(x))
    y = 2 * x + 30 + rng.normal(0, 3, len(x))[groups] + rng.normal(0, 1, len(x))
    peer = sm.MixedLM(y, sm.add_constant(x, prepend=False), groups).fit()
    return fit_template("a*x + b", x, y, "squared", groups=groups), (peer.fe_params, peer.bse_fe)


def compare_weighted(x, rng):
    sigma = rng.uniform(0.1, 0.6, len(x))
    y = rng.normal(evaluate_curve(x, *START), sigma)
    values, covariance = optimize.curve_fit(evaluate_curve, x, y, START, sigma, True)
    return fit_template(CURVE, x, y, sigma=sigma), (values, np.sqrt(covariance.diagonal()))


def compare_input_errors(x, rng):
    x, y = rng.normal(x, 0.2), rng.normal(evaluate_curve(x, *START), 0.1)
    peer = odrpack.odr_fit(
        lambda x, beta: evaluate_curve(x, *beta), x, y, START, weight_x=0.2**-2, weight_y=0.1**-2
    )
    actual = fit_template(CURVE, x, y, sigma=0.1, input_sigma={"x": 0.2})
    return actual, (peer.beta, np.sqrt(peer.cov_beta.diagonal()))


def measure_estimates(_):
    """the largest relative difference from the peer's constants and standard errors, in percent"""
    warnings.simplefilter("ignore")
    print_header("model", "rows", "constants", "errors")
    for compare in (compare_censored, compare_mixed, compare_weighted, compare_input_errors):
        for row_count in ROW_COUNTS:
            generators = map(np.random.default_rng, range(SEED_COUNT))
            pairs = [compare(rng.uniform(1, 10, row_count), rng) for rng in generators]
            differences = np.abs([np.divide(*pair) - 1 for pair in pairs]).max(axis=(0, 2))
            print_row(compare.__name__.removeprefix("compare_"), row_count, *100 * differences)


if __name__ == "__main__":
    harness.main(measure_estimates)
