"""Validity penalties: for singularities, spurious periodicity and violated shape constraints.

They are measured at probe points and charged for each row, so a formula must reduce its error by a
constant factor to offset one, as a true law does.
"""

import math

from bharal.data.table import Floats
from bharal.expression.primitives import Op
from bharal.formula.config import PenaltyRates
from bharal.formula.scoring.structure_prior import INFEASIBLE_COST, StructurePrior
from bharal.inference.estimation import evaluate_block
from bharal.inference.fit_data import ProbeLayout
from bharal.inference.program import POW, NodeOrigin, has_free_parameter
from bharal.inference.workspace import BLOCK_SIZE, FitContext
from bharal.runtime.kernels.jit import jitable

_NONLINEAR_BIT, _FITTED_BIT = 1, 2  # properties of a periodic function's argument


@jitable
def scale_penalty(rate: float, weight_sum: float, rates: PenaltyRates) -> float:
    """Convert `rate`, in nats for each row, to nats for rows of total weight `weight_sum`."""
    return rate * (weight_sum + rates.extra_row_count)


@jitable
def compute_validity_penalty(fit: FitContext, prior: StructurePrior) -> tuple[float, bool]:
    """Return a fitted program's penalty in nats, and whether it is singular in the input ranges."""
    probes, values = fit.data.probes, fit.workspace.tape.values[len(fit.nodes) - 1]
    interior_count = probes.margin_start - probes.interior_start
    probe_count, rates = probes.line_start - probes.interior_start, prior.penalty_rates
    evaluate_block(fit, probes.interior_start, probe_count)
    is_singular, rate = _is_singular(fit, interior_count), prior.singularity_rate
    if not is_singular:
        rate = rates.margin_singularity * _is_singular(fit, probe_count)
    rate += _sum_periodic_penalties(fit, interior_count, rates)
    violation_count = count_violations(values[:interior_count], probes.signs[:0], probes)
    for start in range(0, len(probes.signs), BLOCK_SIZE):
        signs = probes.signs[start : start + BLOCK_SIZE]
        evaluate_block(fit, probes.line_start + start, len(signs))
        violation_count += count_violations(values[: len(signs)], signs, probes)
    rate += compute_violation_penalty(violation_count / (interior_count + len(probes.signs)), rates)
    return min(scale_penalty(rate, fit.data.weight_sum, rates), INFEASIBLE_COST), is_singular


@jitable
def compute_violation_penalty(fraction: float, rates: PenaltyRates) -> float:
    """Return the nats for each row if a `fraction` of the probes violate a constraint."""
    return rates.violation * (1 + fraction) / 2 if fraction else 0.0  # graded, to guide the search


@jitable
def count_violations(values: Floats, signs: Floats, probes: ProbeLayout) -> int:
    """Count the `values` that are out of bounds, and the successive changes that oppose `signs`."""
    violation_count = 0
    for i in range(len(values)):
        violation_count += values[i] < probes.low or values[i] > probes.high
    for i in range(len(signs) - 1):
        violation_count += signs[i] * (values[i + 1] - values[i]) < -1e-6 * abs(values[i])
    return violation_count


@jitable
def _compute_range(values: Floats) -> tuple[float, float]:
    low, high = math.inf, -math.inf
    for i in range(len(values)):
        low, high = min(low, values[i]), max(high, values[i])
    return low, high


@jitable
def _is_singular(fit: FitContext, probe_count: int) -> bool:
    """Return whether a value is not finite, or a divisor changes sign, at the leading probes."""
    nodes, values = fit.nodes, fit.workspace.tape.values
    for i in range(probe_count):
        if not math.isfinite(values[len(nodes) - 1, i]):
            return True
    for index in range(len(nodes)):
        node = nodes[index]
        if node.op == Op.DIV or (node.op == POW and values[node.right, 0] < 0):
            divisor = node.left if node.op == POW else node.right
            low, high = _compute_range(values[divisor][:probe_count])
            if low < 0 < high:
                return True
        for slot in range(1, node.slot_count if node.op < 0 else 0):
            column = fit.data.inputs[node.inputs[slot]]
            if node.values[slot] < 0 and column.low < 0 < column.high:
                return True
    return False


@jitable
def _sum_periodic_penalties(fit: FitContext, probe_count: int, rates: PenaltyRates) -> float:
    """`scratch_count` holds the number of unique values of each node's inputs."""
    nodes, inputs, noise, total = fit.nodes, fit.data.inputs, fit.workspace.noise, 0.0
    target_variance = fit.data.variance_models[noise.variance_model].target_variance
    unexplained_fraction = min(noise.variance / target_variance, 1.0)
    for index in range(len(nodes)):
        node, bits, unique_count = nodes[index], 0, 1
        left, right = nodes[node.left], nodes[node.right]
        if node.op >= 0:
            bits = left.scratch_bits | right.scratch_bits | _NONLINEAR_BIT * (node.op >= POW)
            unique_count = max(left.scratch_count, right.scratch_count)
        for slot in range(1, node.slot_count if node.op < 0 else 0):
            bits |= _NONLINEAR_BIT if node.values[slot] % 1 else 0
            bits |= _FITTED_BIT if has_free_parameter(node) else 0
            unique_count = max(unique_count, int(inputs[node.inputs[slot]].unique_count))
        node.scratch_bits, node.scratch_count = bits, unique_count
        if Op.SIN <= node.op <= Op.TAN and node.origin == NodeOrigin.EVOLVED:
            total += rates.periodic * (left.scratch_bits & _NONLINEAR_BIT)
            low, high = _compute_range(fit.workspace.tape.values[node.left][:probe_count])
            weight = 1.0 if left.scratch_bits & _FITTED_BIT else unexplained_fraction
            total += compute_periodic_penalty(high - low, float(unique_count), weight, rates)
    return total


@jitable
def compute_periodic_penalty(
    phase_range: float, unique_value_count: float, weight: float, rates: PenaltyRates
) -> float:
    """Return the nats for each row for a periodic term whose phase spans `phase_range` radians.

    `weight` scales the penalty for too few periods. It is 1 for a fitted frequency, and otherwise
    the unexplained fraction of the variance, since an input that is an angle need not repeat.
    """
    period_count = phase_range / math.tau
    if period_count * rates.min_values_per_period > unique_value_count:
        return rates.periodic
    return rates.periodic * weight * min(max(rates.min_period_count - period_count, 0.0), 1.0)
