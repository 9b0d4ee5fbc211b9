"""The run loop that every search shares, with its budgets, workers, checkpoints and compilation."""

import time

# The kernel cache is skipped once an imported module's file is modified after this time.
IMPORT_TIME_NS = time.time_ns()
