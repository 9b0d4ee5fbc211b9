"""Objectives that both bharal and the Python 3.14 peers minimise."""

import numpy as np


def count_ones(x):
    return x.sum(axis=-1)


def compute_rastrigin(x):
    return (x * x - 10 * np.cos(2 * np.pi * x)).sum(axis=-1)


def compute_valley(x):
    return float(np.sum((x[1:] - np.sin(x[:-1])) ** 2) + np.sum(np.abs(x - 0.3)) / 10)
