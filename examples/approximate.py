"""The cubic with the least worst-case error against sin(x) on [0, pi/2]."""

import numpy as np

import bharal

x = np.linspace(0, np.pi / 2, 200)
result = bharal.minimize(lambda c: np.abs(np.polyval(c, x) - np.sin(x)).max(), [(-2, 2)] * 4)
print(f"worst error {result.fun:.4f} with coefficients {result.x.round(4)}")
