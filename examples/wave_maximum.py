"""The maximum of x + 5 sin 5x + 2 cos 3x on [0, 9], which is 13.049680689 at x = 7.910035522."""

import math

import bharal
from bharal import ga


def compute_objective(x):
    return x + 5 * math.sin(5 * x) + 2 * math.cos(3 * x)


# The textbook way: x as 17 bits, which gives four decimal places.
bit_count = ga.bits_for(0, 9, precision=1e-4)
classical = ga.GA(
    lambda code: compute_objective(ga.to_reals(code, 0, 9)),
    13.0496,
    p=60,
    r=0.6,
    m=0.3,
    hypotheses=bit_count,
)
print(f"{bit_count} bits: {classical.fun:.9f} at {ga.to_reals(classical.x, 0, 9):.6f}")

default = bharal.maximize(compute_objective, bharal.Real(0, 9))
print(f"default: {default.fun:.9f} at {default.x:.6f}")
