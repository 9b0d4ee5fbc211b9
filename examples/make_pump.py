"""Write pump.csv: synthetic pump tests, from an invented formula plus noise."""

import sys

import numpy as np
import polars as pl

rng = np.random.default_rng(0)
row_count = 250
table = pl.DataFrame(
    {
        "flow": rng.uniform(5, 60, row_count).round(1),
        "head": rng.uniform(8, 45, row_count).round(1),
        "room_temp": rng.normal(21, 3, row_count).round(1),  # an irrelevant input
        "seal": rng.choice(["new", "worn"], row_count),
    }
)
flow, head, temperature, seal = (column.to_numpy() for column in table)
true_power = 0.01406 * flow * head + np.where(seal == "worn", 4.23, 2.37)

# Project spurious trends out of the noise, so that no other formula fits as well by chance.
noise = rng.normal(0, 0.3, row_count)
terms = np.ones(row_count), flow, head, flow * head, (flow * head) ** 2, temperature
trends = np.column_stack([term * (seal == level) for term in terms for level in ("new", "worn")])
noise -= trends @ np.linalg.lstsq(trends, noise)[0]

table = table.with_columns(power=(true_power + noise).round(2))
table.write_csv(sys.argv[1] if len(sys.argv) > 1 else "pump.csv")
