"""Multiple shooting from every row: the kernels that simulate and fit a system.

The unknowns are the parameters and the path, which is the true states on each row. A measurement
residual is a measurement minus the path. A defect is the path minus the simulation from the
previous row. Large weights on the defects make the path one trajectory, yet no simulation is long,
so chaos and bad initial values do no harm. The path's part of the normal equations is banded.

All intervals are integrated together by the classical Runge-Kutta method, each as one entry of the
evaluator's blocks. A value is followed by its derivatives by the initial states and the parameters,
and `depth` is how many of those components are computed.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bharal.data.table import Floats
from bharal.expression import tree as trees
from bharal.expression.primitives import Op
from bharal.gep.evaluator import STEP, Tape, fill_array, run_backward_pass, run_forward_pass
from bharal.inference import levenberg_marquardt as solver
from bharal.inference.levenberg_marquardt import NormalEquations, SolverOptions, factorize_cholesky
from bharal.runtime.kernels.jit import (
    Record,
    as_reference,
    compute_dot,
    copy_into,
    jitable,
    kernel,
    to_int64,
)

BLOCK_SIZE = 128
# `source` indexes the initial states, then the inputs, then the parameters; -1 means a literal.
# `stride` is 1 for a parameter with a value for each run, which follow `source`, and otherwise 0.
LEAF = np.dtype(
    [*((name, np.int64) for name in ("step", "state", "source", "stride")), ("literal", float)]
)
STATUS = np.dtype([("step_length", np.float64), ("pass_count", np.int64)])

_STAGE_TIMES = (0.0, 0.5, 0.5, 1.0, 0.0)  # as fractions of a Runge-Kutta step
_STAGE_WEIGHTS = (1 / 6, 1 / 3, 1 / 3, 1 / 6)
_BACKTRACKING_FACTOR = 0.4  # shortens a rejected step, since the path is not damped
_RIDGE = 1e-6
_BOUND_STIFFNESS = 2.0**40  # multiplies the curvature of a parameter whose limit is active

type Limits = Mapping[str, tuple[float, float]]  # by parameter name


class Equations(NamedTuple):
    """One tape for all rates. It ends in their sum, so one backward pass differentiates each."""

    tape: Tape
    leaves: NDArray[np.void]
    roots: NDArray[np.int64]  # the tape index of each state's rate
    parameters: Floats
    limits: Floats  # by parameter: the lowest and the highest value


class Intervals(NamedTuple):
    """The intervals between rows, in descending order of substep count unless `is_chained`."""

    rows: NDArray[np.int64]  # at which each starts
    durations: Floats
    substep_counts: NDArray[np.int64]  # 0 in discrete time
    forcing: Floats  # by input and power: a cubic in the fraction of the interval minus 0.5
    run_indices: NDArray[np.int64]  # which select the values of parameters that vary by run
    lag_count: int
    is_chained: bool  # whether they are in order of time, and each writes its end to the path


class Stages(NamedTuple):
    """The Runge-Kutta workspace, by state, then value or derivative, then interval."""

    point: Floats  # with the lagged states first
    rate: Floats
    start: Floats
    total: Floats
    timing: Floats  # by interval: the stage's time as in `forcing`, and the substep's duration


class ShootingProblem(NamedTuple):
    """Vectors are by row and then by state. A defect belongs to the row at which it ends."""

    equations: Equations
    intervals: Intervals
    stages: Stages
    system: NormalEquations
    status: Record
    observed: Floats
    weights: Floats  # of the measurement residuals, and of the defects
    residuals: Floats  # in the same layout, weighted
    leverages: Floats  # in the same layout
    path: Floats
    step_scales: Floats  # what a step of 1 adds to each parameter
    base_point: Floats  # the path and the parameters at the last linearization
    endpoints: Floats  # the simulated value and its derivatives, by interval and state


def allocate_stages(state_count: int, width: int, parameter_count: int) -> Stages:
    """Return a workspace for intervals that start from `width` states, counting their lags."""
    depth = 1 + width + parameter_count
    rate, start, total = (np.empty((state_count, depth, BLOCK_SIZE)) for _ in range(3))
    return Stages(
        np.empty((width, depth, BLOCK_SIZE)), rate, start, total, np.empty((2, BLOCK_SIZE))
    )


def compile_equations(
    rates: Sequence[trees.Expression], sources: Sequence[int], limits: Limits
) -> Equations:
    """Compile `rates`, with variable i read from `sources[i]`. Equally named parameters are one."""
    steps: list[tuple[int, int, int, bool]] = []
    leaves: list[tuple[int, int, int, int, float]] = []
    roots: list[int] = []
    parameter_sources: dict[str, int] = {}
    entries: list[tuple[float, float, float]] = []  # each parameter's value and limits

    def emit_leaf(source: int, literal: float = 0.0, stride: int = 0) -> int:
        leaves.append((len(steps), len(roots), source, stride, literal))
        steps.append((-1, 0, 0, source >= 0))
        return len(steps) - 1

    def emit_call(op: Op, args: list[int]) -> int:
        steps.append((int(op), args[0], args[-1], steps[args[0]][3] or steps[args[-1]][3]))
        return len(steps) - 1

    def emit_parameter(parameter: trees.Parameter) -> int:
        if parameter.name not in parameter_sources:
            parameter_sources[parameter.name] = len(sources) + len(entries)
            low, high = limits.get(parameter.name, (-math.inf, math.inf))
            values = parameter.levels or [parameter.value]
            entries.extend((min(max(value, low), high), low, high) for value in values)
        return emit_leaf(parameter_sources[parameter.name], stride=bool(parameter.levels))

    emit_literal, emit_variable = (lambda x: emit_leaf(-1, x)), (lambda i: emit_leaf(sources[i]))
    for rate in rates:
        roots.append(trees.fold(rate, emit_literal, emit_variable, emit_call, emit_parameter))
    total = roots[0]
    for root in roots[1:]:
        total = emit_call(Op.ADD, [total, root])
    tape = Tape(np.array(steps, STEP), *np.empty((2, len(steps), BLOCK_SIZE + 8)))
    table = np.array(entries, np.float64).reshape(-1, 3)
    return Equations(
        tape, np.array(leaves, LEAF), np.array(roots), table[:, 0].copy(), table[:, 1:].copy()
    )


def list_system_parameters(rates: Sequence[trees.Expression]) -> list[trees.Parameter]:
    """Return the parameters of `rates` in order of first appearance, each name once.

    One that varies by run is listed for each run, with names such as `k[0]`.
    """
    parameters = trees.list_parameters(trees.Call(Op.ADD, tuple(rates)))
    return [scalar for parameter in parameters for scalar in _split_by_run(parameter)]


def _split_by_run(parameter: trees.Parameter) -> list[trees.Parameter]:
    values = enumerate(parameter.levels)
    return [trees.Parameter(f"{parameter.name}[{run}]", x) for run, x in values] or [parameter]


def set_system_values(rate: trees.Expression, values: Mapping[str, float]) -> trees.Expression:
    """Return `rate` with `values`, which are by the names that `list_system_parameters` gives."""

    def update(parameter: trees.Parameter) -> trees.Parameter:
        if not parameter.levels:
            return parameter._replace(value=values.get(parameter.name, parameter.value))
        levels = [values[scalar.name] for scalar in _split_by_run(parameter)]
        return parameter._replace(value=sorted(levels)[len(levels) // 2], levels=tuple(levels))

    return trees.replace_parameters(rate, update)


@jitable
def _simulate_intervals(problem: ShootingProblem, depth: int) -> None:
    """Write `depth` components of `problem.endpoints`, starting each interval from the path."""
    equations, intervals, stages = problem.equations, problem.intervals, problem.stages
    state_count, point = len(equations.roots), stages.point
    block_size = 1 if intervals.is_chained else BLOCK_SIZE
    for first in range(0, len(intervals.rows), block_size):
        size = active_count = min(block_size, len(intervals.rows) - first)
        for source in range(len(point)):
            for i in range(size):
                row = intervals.rows[first + i] - intervals.lag_count
                point[source, 0, i] = problem.path[row * state_count + source]
            for layer in range(1, depth):
                fill_array(point[source, layer][:size], 1.0 if layer == 1 + source else 0.0)
        for substep in range(intervals.substep_counts[first]):
            while intervals.substep_counts[first + active_count - 1] <= substep:
                active_count -= 1
            _step_runge_kutta(equations, intervals, stages, (first, active_count, depth), substep)
        if not intervals.substep_counts[first]:
            fill_array(stages.timing[0], 0.0)
            _evaluate_rates(equations, intervals, stages, (first, size, depth))
        result = point if intervals.substep_counts[first] else stages.rate
        for i in range(size):
            for state in range(state_count):
                for layer in range(depth):
                    problem.endpoints[first + i, state, layer] = result[state, layer, i]
        for state in range(state_count if intervals.is_chained else 0):
            problem.path[(intervals.rows[first] + 1) * state_count + state] = result[state, 0, 0]


Block = tuple[int, int, int]  # the first interval, the interval count and the depth


@jitable
def _step_runge_kutta(
    equations: Equations, intervals: Intervals, stages: Stages, block: Block, substep: int
) -> None:
    first, size, depth = block
    times, durations = stages.timing[0], stages.timing[1]
    for stage in range(4):
        for i in range(size):
            times[i] = (substep + _STAGE_TIMES[stage]) / intervals.substep_counts[first + i] - 0.5
            durations[i] = intervals.durations[first + i] / intervals.substep_counts[first + i]
        _evaluate_rates(equations, intervals, stages, block)
        weight, advance = _STAGE_WEIGHTS[stage], _STAGE_TIMES[stage + 1]
        for state in range(len(equations.roots)):
            for layer in range(depth):
                point, rate = stages.point[state, layer][:size], stages.rate[state, layer]
                start, total = stages.start[state, layer], stages.total[state, layer]
                if stage == 0:
                    copy_into(point, start)
                    copy_into(point, total)
                for i in range(size):
                    total[i] += weight * durations[i] * rate[i]
                for i in range(size):
                    point[i] = start[i] + advance * durations[i] * rate[i] if advance else total[i]


@jitable
def _evaluate_rates(
    equations: Equations, intervals: Intervals, stages: Stages, block: Block
) -> None:
    """Write `stages.rate` from `stages.point`."""
    first, size, depth = block
    tape = equations.tape
    times = stages.timing[0]
    width = len(stages.point)
    variable_count = width + len(intervals.forcing)
    for index in range(len(equations.leaves)):
        leaf = equations.leaves[index]
        out = tape.values[leaf.step][:size]
        if leaf.stride:
            values = equations.parameters[leaf.source - variable_count :]
            for i in range(size):
                out[i] = values[intervals.run_indices[first + i]]
        elif leaf.source < 0 or leaf.source >= variable_count:
            parameter = leaf.source - variable_count
            fill_array(out, leaf.literal if leaf.source < 0 else equations.parameters[parameter])
        elif leaf.source < width:
            copy_into(stages.point[leaf.source, 0][:size], out)
        else:
            fill_array(out, 0.0)
            for power in range(3, -1, -1):
                coefficients = intervals.forcing[leaf.source - width, power][first:]
                for i in range(size):
                    out[i] = out[i] * times[i] + coefficients[i]
    run_forward_pass(tape.steps, tape.values, tape.values, first, size)
    for state in range(len(equations.roots)):
        copy_into(tape.values[equations.roots[state]][:size], stages.rate[state, 0])
        for layer in range(1, depth):
            fill_array(stages.rate[state, layer][:size], 0.0)
    if depth > 1:
        fill_array(tape.adjoints[len(tape.steps) - 1][:size], 1.0)
        run_backward_pass(tape, len(tape.steps), tape.values, first, size)
        _apply_chain_rule(equations, intervals, stages, block)


@jitable
def _apply_chain_rule(
    equations: Equations, intervals: Intervals, stages: Stages, block: Block
) -> None:
    first, size, depth = block
    width = len(stages.point)
    variable_count = width + len(intervals.forcing)
    for index in range(len(equations.leaves)):
        leaf = equations.leaves[index]
        adjoint = equations.tape.adjoints[leaf.step][:size]
        for i in range(size):  # avoids 0 times infinity, as at sqrt(0)
            adjoint[i] = adjoint[i] if abs(adjoint[i]) < np.inf else 0.0
        first_layer = 1 + width + leaf.source - variable_count
        if leaf.stride:
            for i in range(size):
                layer = first_layer + intervals.run_indices[first + i]
                stages.rate[leaf.state, layer, i] += adjoint[i]
        elif leaf.source >= variable_count:
            out = stages.rate[leaf.state, first_layer]
            for i in range(size):
                out[i] += adjoint[i]
        for layer in range(1, depth if 0 <= leaf.source < width else 0):
            out, sensitivity = stages.rate[leaf.state, layer], stages.point[leaf.source, layer]
            for i in range(size):
                out[i] += adjoint[i] * sensitivity[i]


@jitable
def _compute_cost(problem: ShootingProblem) -> float:
    state_count = len(problem.equations.roots)
    errors = problem.residuals[0]
    defects = problem.residuals[1]
    _simulate_intervals(problem, to_int64(1))
    for i in range(len(errors)):
        errors[i] = problem.weights[0, i] * (problem.observed[i] - problem.path[i])
    for interval in range(len(problem.endpoints)):
        for state in range(state_count):
            end = (problem.intervals.rows[interval] + 1) * state_count + state
            defect = problem.path[end] - problem.endpoints[interval, state, 0]
            defects[end] = problem.weights[1, end] * defect
    return (compute_dot(errors, errors) + compute_dot(defects, defects)) / 2


@jitable
def _linearize(problem: ShootingProblem) -> None:
    matrix, path_size, size = problem.system.matrix, len(problem.path), problem.system.counts[1]
    copy_into(problem.path, problem.base_point)
    copy_into(problem.equations.parameters, problem.base_point[path_size:])
    problem.status.step_length, problem.status.pass_count = 1.0, problem.status.pass_count + 1
    _simulate_intervals(problem, problem.endpoints.shape[2])
    for row in range(size + 1):
        fill_array(matrix[row][problem.system.first_columns[row] : row + 1], 0.0)
    for i in range(path_size):
        matrix[i, i] = problem.weights[0, i] ** 2 + problem.weights[1, i] ** 2
        matrix[size, i] = problem.weights[0, i] * problem.residuals[0, i]
        matrix[size, i] -= problem.weights[1, i] * problem.residuals[1, i]
    for interval in range(len(problem.endpoints)):
        for state in range(len(problem.equations.roots)):
            _add_defect(problem, interval, state)
    _scale_active_limits(problem, _BOUND_STIFFNESS)


@jitable
def _scale_active_limits(problem: ShootingProblem, factor: float) -> None:
    """Multiply the curvature of each parameter that the gradient pushes beyond its limit."""
    matrix, size = problem.system.matrix, problem.system.counts[1]
    for row in range(len(problem.path), size):
        limits = problem.equations.limits[row - len(problem.path)]
        if problem.base_point[row] == limits[1 if matrix[size, row] > 0 else 0]:
            matrix[row, row] *= factor


@jitable
def _add_defect(problem: ShootingProblem, interval: int, state: int) -> None:
    """Add one defect's derivatives to the normal equations, whose last row is the gradient."""
    matrix, path_size = problem.system.matrix, len(problem.path)
    state_count, width = len(problem.equations.roots), len(problem.stages.point)
    row, parameter_count = problem.intervals.rows[interval], len(problem.step_scales)
    start, end = (row - problem.intervals.lag_count) * state_count, (row + 1) * state_count + state
    weight, derivatives = problem.weights[1, end], problem.endpoints[interval, state][1:]
    for i in range(len(derivatives)):
        derivatives[i] *= weight if i < width else weight * problem.step_scales[i - width]
    for i in range(width):
        out = matrix[start + i][start:]
        for j in range(i + 1):
            out[j] += derivatives[i] * derivatives[j]
        matrix[end, start + i] -= weight * derivatives[i]
    for i in range(parameter_count + 1):
        factor = derivatives[width + i] if i < parameter_count else problem.residuals[1, end]
        path_entries = matrix[path_size + i][start:]
        parameter_entries = matrix[path_size + i][path_size:]
        parameter_derivatives = derivatives[width:]
        for j in range(width):
            path_entries[j] += factor * derivatives[j]
        for j in range(min(i + 1, len(parameter_derivatives))):
            parameter_entries[j] += factor * parameter_derivatives[j]
        if i < parameter_count:
            matrix[path_size + i, end] -= weight * factor


@jitable
def _apply_step(problem: ShootingProblem) -> None:
    step = problem.system.step
    path_size, length = len(problem.path), problem.status.step_length
    for i in range(path_size):
        problem.path[i] = problem.base_point[i] + length * step[i]
    for i in range(len(problem.step_scales)):
        change = length * step[path_size + i] * problem.step_scales[i]
        value, limits = problem.base_point[path_size + i] + change, problem.equations.limits[i]
        problem.equations.parameters[i] = min(max(value, limits[0]), limits[1])
    problem.status.step_length *= _BACKTRACKING_FACTOR


@jitable
def _invert_band(system: NormalEquations, state_count: int, lag_count: int) -> None:
    """Overwrite the path's band of the matrix with its inverse's, by Takahashi's recurrence."""
    inverse, factor, path_size = system.matrix, system.factor, system.counts[0]
    for i in range(path_size - 1, -1, -1):
        end = min((i // state_count + lag_count + 2) * state_count, path_size)
        for j in range(end - 1, i - 1, -1):
            total = 1 / factor[i, i] if j == i else 0.0
            for k in range(i + 1, end):
                total -= factor[k, i] * inverse[max(k, j), min(k, j)]
            inverse[j, i] = total / factor[i, i]


@jitable
def _compute_leverages(problem: ShootingProblem) -> None:
    """Use the inverse from `_invert_band`, and the weighted derivatives from `_add_defect`."""
    inverse = problem.system.matrix
    state_count, width = len(problem.equations.roots), len(problem.stages.point)
    for i in range(len(problem.path)):
        problem.leverages[0, i] = problem.weights[0, i] ** 2 * inverse[i, i]
    for interval in range(len(problem.endpoints)):
        row = problem.intervals.rows[interval]
        start = (row - problem.intervals.lag_count) * state_count
        for state in range(state_count):
            end = (row + 1) * state_count + state
            jacobian = problem.endpoints[interval, state][1:]
            weight = problem.weights[1, end]
            total = weight * (
                weight * inverse[end, end] - 2 * compute_dot(jacobian[:width], inverse[end][start:])
            )
            for i in range(width):
                entries = inverse[start + i][start:]
                cross_term = compute_dot(jacobian[:i], entries)
                total += jacobian[i] * (2 * cross_term + jacobian[i] * entries[i])
            problem.leverages[1, end] = total


_minimize = solver.make_levenberg_marquardt(_compute_cost, _linearize, _apply_step)


@kernel
def solve_shooting_problem(problem: ShootingProblem, options: SolverOptions) -> float:
    """Fit `problem` in place and return its cost. A negative `max_steps` only evaluates it."""
    reference = as_reference(problem)
    if options.max_steps < 0:
        return _compute_cost(reference)
    if not _minimize(reference, problem.system, options) < np.inf:
        return np.inf
    _scale_active_limits(reference, 1 / _BOUND_STIFFNESS)
    factorize_cholesky(problem.system, _RIDGE)
    _invert_band(problem.system, len(problem.equations.roots), problem.intervals.lag_count)
    _compute_leverages(reference)
    return _compute_cost(reference)
