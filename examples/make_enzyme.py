"""Print enzyme.csv: synthetic rates of a reaction, from the Michaelis-Menten law plus noise."""

import numpy as np

rng = np.random.default_rng(0)
print("conc,state,rate")
for state, max_rate in (("control", 160), ("treated", 212)):
    for conc in (0.02, 0.05, 0.1, 0.2, 0.5, 1, 2):
        for _ in range(2):
            print(f"{conc},{state},{max_rate * conc / (0.13 + conc) + rng.normal(0, 4):.1f}")
