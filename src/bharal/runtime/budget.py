"""A run's limits on evaluations and on time."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from bharal.errors import require_count, require_positive


@dataclass
class Budget:
    """Limits on `evaluations` and on the `seconds` since `start_time`. None means no limit."""

    evaluations: int | None = None
    seconds: float | None = None
    start_time: float = field(default_factory=time.perf_counter)

    def __post_init__(self) -> None:
        if self.evaluations is not None:
            require_count("The number of evaluations", self.evaluations)
        if self.seconds is not None:
            require_positive("The time limit", self.seconds)

    def is_unlimited(self) -> bool:
        """Return whether neither limit is set."""
        return self.evaluations is None and self.seconds is None

    def allocate(self, fraction: float) -> Budget:
        """Return a `fraction` of both limits, starting now and ending no later than this budget."""
        seconds = None
        if self.seconds:
            seconds = max(
                min(fraction * self.seconds, self.seconds - self.get_elapsed_seconds()), 1e-3
            )
        return Budget(self.evaluations and math.ceil(fraction * self.evaluations), seconds)

    @contextmanager
    def share_clock_with(self, other: Budget) -> Iterator[None]:
        """Shift `start_time` as much as the block shifts that of `other`, as a resume does."""
        start_time = other.start_time
        yield
        self.start_time += other.start_time - start_time

    def get_elapsed_seconds(self) -> float:
        """Return the seconds since `start_time`."""
        return time.perf_counter() - self.start_time

    def is_out_of_time(self, margin_seconds: float = 0.0) -> bool:
        """Return whether the time limit will have passed in `margin_seconds` from now."""
        return (
            self.seconds is not None and self.get_elapsed_seconds() + margin_seconds >= self.seconds
        )

    def count_remaining_evaluations(self, evaluation_count: int) -> float:
        """Return the evaluations allowed after `evaluation_count`, or infinity with no limit."""
        return math.inf if self.evaluations is None else self.evaluations - evaluation_count

    def compute_used_fraction(self, evaluation_count: int) -> float:
        """Return the larger used fraction of the two limits, from 0 to 1."""
        evaluation_fraction = evaluation_count / (self.evaluations or math.inf)
        time_fraction = self.get_elapsed_seconds() / (self.seconds or math.inf)
        return min(1.0, max(evaluation_fraction, time_fraction))
