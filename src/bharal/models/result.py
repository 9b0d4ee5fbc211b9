"""The result of an optimization."""

from dataclasses import dataclass, field
from html import escape
from typing import Any

import numpy as np

from bharal.models import display
from bharal.runtime.loop import Progress

_MAX_TABLE_ROW_COUNT = 20


@dataclass(frozen=True)
class Result:
    """The best candidate ever seen; with several objectives, the Pareto set and its front.

    `nfev` counts the candidates that the objective scored. `success` is false if `x` breaks a
    constraint (by `violation` in all), if `fun` is not finite, if `x` diverged, if a target was
    missed, or if the search gave up. `constraints` and `equalities` hold the value of each at `x`:
    first those of the functions of these names, and then those of the `Outcome`. Functions that
    came in a dict give a dict of arrays by the same names. `tolerances` holds the miss that each
    equality was allowed.

    Under noise, `x` is a recommendation, `fun` the mean of calls at `x` that had no part in
    choosing it, and `fun_error` the standard error of that mean. Without noise, `fun_error` is 0.
    `evaluations` is a dict of columns with a row for each candidate, if it was asked for.
    """

    x: Any
    fun: Any
    nfev: int
    success: bool
    message: str
    history: list[Progress] = field(repr=False)
    violation: float = 0.0
    evaluations: dict[str, Any] | None = field(default=None, repr=False)
    names: tuple[str, ...] = field(default=(), repr=False)
    constraints: Any = ()
    equalities: Any = ()
    fun_error: Any = 0.0
    noisy: bool = False
    tolerances: Any = field(default=(), repr=False)

    def _repr_html_(self) -> str:
        is_front = np.ndim(self.fun) == 2
        solutions = self.x if is_front else [self.x]
        points = [x if isinstance(x, dict) else {"x": x} for x in solutions]
        scores = np.reshape(self.fun, (len(points), -1))
        names = self.names or ["value", *(f"value {n + 1}" for n in range(1, scores.shape[1]))]
        stride = -(-len(points) // _MAX_TABLE_ROW_COUNT)
        rows = [
            [f"{v:.8g}" if isinstance(v, float) else str(v) for v in (*x.values(), *fun)]
            for x, fun in zip(points[::stride], scores[::stride], strict=True)
        ]
        table = display.render_table([f">{name}" for name in (*points[0], *names)], rows)
        note = f" These are {len(rows)} of the {len(points)} points of the front." * (stride > 1)
        if self.noisy and not is_front:
            note = f" The value has a standard error of {self.fun_error:.2g}."
        summary = f"{escape(self.message)} It took {self.nfev:,} evaluations.{note}"
        return f"{table}<small>{summary}</small>"
