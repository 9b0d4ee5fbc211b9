"""Print seals.csv: synthetic inspections of pump seals, which leak by two hidden rules."""

import numpy as np

rng = np.random.default_rng(0)
print("material,hours,temperature,vibration,leaks")
for _ in range(400):
    material = rng.choice(["carbon", "ceramic", "rubber"])
    hours, temperature = rng.integers(100, 9000), rng.uniform(20, 120)
    vibration = rng.uniform(0.5, 9)
    leaks = (material == "rubber" and temperature > 80) or (hours > 6000 and vibration > 5)
    is_reported = leaks != (rng.random() < 0.03)
    print(f"{material},{hours},{temperature:.0f},{vibration:.1f},{'yes' if is_reported else 'no'}")
