"""The simulation of rates: by LSODA in continuous time, and by iteration in discrete time."""

import math
import operator
import warnings
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, TypeGuard

import numpy as np
lazy from scipy.integrate import LSODA
lazy from scipy.interpolate import PPoly

from bharal.data.table import Floats
from bharal.expression.primitives import PRIMITIVES, Op
from bharal.expression.tree import Expression, fold

Function = Callable[[Any], Any]

# On scalars these are ten times as fast as NumPy's functions, and they raise no exception either.
_SCALAR_FUNCTIONS: dict[Op, Callable[..., Any]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.NEG: operator.neg,
    Op.SQUARE: lambda value: value * value,
}
_RELATIVE_TOLERANCE = 1e-10
_SPLINE_TOLERANCE = 1e-8  # under an interpolated input, whose own error is far larger
_BASE_STEP_BUDGET = 200_000  # solver steps in one simulation
_STEP_BUDGET_PER_TIME = 100  # additional steps for each output time


def compile_rates(rates: Sequence[Expression]) -> Callable[[Any], Floats]:
    """Return one function that evaluates all `rates` on a vector of their variables' values."""

    def on_call(op: Op, args: list[Function]) -> Function:
        apply, first, last = _SCALAR_FUNCTIONS.get(op, PRIMITIVES[op].numpy), args[0], args[-1]
        if len(args) == 1:
            return lambda values: apply(first(values))
        return lambda values: apply(first(values), last(values))

    def on_number(value: float) -> Function:
        return lambda _: value

    def on_variable(index: int) -> Function:
        return lambda values: values[index]

    functions = [fold(rate, on_number, on_variable, on_call) for rate in rates]
    return lambda values: np.array([function(values) for function in functions], np.float64)


def _is_cubic_spline(function: Function) -> TypeGuard[PPoly]:
    return (
        isinstance(function, PPoly)
        and function.c.shape[:-1] == (4,)
        and function.extrapolate is True
    )


def _compile_spline(spline: PPoly) -> Function:
    """Return the cubic `spline` as a function of one time, without the overhead of arrays."""
    knots, pieces = spline.x[:-1].tolist(), spline.c.T.tolist()

    def evaluate(time: float) -> Any:
        index = max(bisect_right(knots, time) - 1, 0)
        (a, b, c, d), offset = pieces[index], time - knots[index]
        return ((a * offset + b) * offset + c) * offset + d

    return evaluate


def integrate_rates(
    rates: Sequence[Expression],
    initial: Floats,
    times: Floats,
    inputs: Sequence[Function],
    jump_times: Floats,
    scales: Floats,
) -> Floats:
    """Return the states at `times` by LSODA, which switches to an implicit method when stiff.

    The solver restarts at the inputs' `jump_times`. `scales` are the states' typical magnitudes.
    """
    is_interpolated = any(_is_cubic_spline(x) and x.c[:-1].any() for x in inputs)
    tolerance = _SPLINE_TOLERANCE if is_interpolated else _RELATIVE_TOLERANCE
    inputs = [_compile_spline(x) if _is_cubic_spline(x) else x for x in inputs]
    evaluate, path = compile_rates(rates), np.full((len(times), len(initial)), np.nan)
    path[0], done_count = initial, 1
    step_budget = _BASE_STEP_BUDGET + _STEP_BUDGET_PER_TIME * len(times)
    jump_times = jump_times[(jump_times > times[0]) & (jump_times < times[-1])]
    max_step = 2 * np.diff(times).max(initial=0) if inputs else np.inf  # or it may miss a pulse
    options = {"rtol": tolerance, "atol": tolerance * 1e-2 * scales}
    for start, end in pairwise(np.unique([times[0], *jump_times, times[-1]]).tolist()):

        def compute_rates(t: float, states: Floats, start: float = start, end: float = end) -> Any:
            time = min(start + t, math.nextafter(end, start))
            return evaluate([*states, *(function(time) for function in inputs)])

        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            solver = LSODA(compute_rates, 0.0, initial, end - start, max_step=max_step, **options)
            while solver.status == "running":
                solver.step()
                step_budget -= 1
                has_stalled = solver.status == "failed" or solver.t == solver.t_old
                if has_stalled or step_budget < 0 or not np.isfinite(solver.y).all():
                    return path
                time = end if solver.status == "finished" else start + solver.t
                if (stop := int(times.searchsorted(time, "right"))) > done_count:
                    path[done_count:stop] = solver.dense_output()(times[done_count:stop] - start).T
                    done_count = stop
        initial = solver.y
    return path


def iterate_map(rates: Sequence[Expression], history: Floats, forcing: Floats) -> Floats:
    """Return the states on each row of the inputs `forcing`. `history` gives the first rows."""
    evaluate, state_count, lags = compile_rates(rates), len(rates), len(history) - 1
    variables = np.c_[np.full((len(forcing), state_count), np.nan), forcing]
    variables[: lags + 1, :state_count] = history
    with np.errstate(all="ignore"):
        for row in range(lags, len(variables) - 1):
            next_states = evaluate(variables[row - lags : row + 1][::-1].ravel())
            if not np.isfinite(next_states).all():
                break
            variables[row + 1, :state_count] = next_states
    return variables[:, :state_count]
