"""Print fermenter.csv: five synthetic batches of yeast, sampled at irregular times.

Yeast grows on sugar at a rate that levels off, as in Monod's law, and dies slowly. Each gram of
growth uses up 2.4 g of sugar. Readings have about 2% noise, and 10% of them are missing.
"""

import numpy as np
from scipy.integrate import solve_ivp

INITIAL_STATES = {"A": (0.3, 20), "B": (1.5, 8), "C": (0.6, 40), "D": (3.0, 30), "E": (0.8, 14)}


def compute_derivatives(_, state):
    yeast, sugar = state
    growth = 0.43 * yeast * sugar / (11 + sugar)
    return growth - 0.035 * yeast, -2.4 * growth


def main():
    rng, lines = np.random.default_rng(0), ["batch,hours,yeast,sugar"]
    for batch, initial_state in INITIAL_STATES.items():
        hours = np.r_[0, np.cumsum(rng.uniform(0.3, 0.9, 27))].round(1)
        trajectory = solve_ivp(
            compute_derivatives, (0, hours[-1]), initial_state, t_eval=hours, rtol=1e-9, atol=1e-12
        ).y.T
        readings = trajectory * (1 + 0.02 * rng.standard_normal(trajectory.shape))
        for hour, row in zip(hours, readings, strict=True):
            cells = ["" if hour and rng.random() < 0.1 else f"{value:.3g}" for value in row]
            lines.append(",".join([batch, f"{hour:g}", *cells]))
    print("\n".join(lines))


main()
