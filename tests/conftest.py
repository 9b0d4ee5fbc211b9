"""Set-up that must come before Numba is imported, and the fixture that runs the command."""

import gc
import os
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

lazy from bharal.cli.app import main
lazy from bharal.optimize import problem

# Kernels that check their bounds are cached apart from those that users run.
os.environ.setdefault("NUMBA_CACHE_DIR", str(Path(tempfile.gettempdir()) / "bharal-tests"))
os.environ.setdefault("NUMBA_BOUNDSCHECK", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # parallel test workers already use every core
os.environ.setdefault("DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED", "False")  # samples every 10 ms
os.environ["SCIPY_ARRAY_API"] = "1"  # or scikit-learn skips one of its checks

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

gc.set_threshold(100_000)  # as the command does, since imports and Numba create long-lived objects


@pytest.fixture
def low_rejection_limit(monkeypatch):
    """Let an optimization give up after about a tenth of the usual rejected candidates."""
    config = problem.DEFAULT_CONFIG
    study = config.study._replace(min_rejection_count=800, rejections_per_evaluation=2)
    monkeypatch.setattr(problem, "DEFAULT_CONFIG", config._replace(study=study))


@pytest.fixture
def bharal(monkeypatch, capsys, tmp_path):
    """Run the command in this process, in an empty directory."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["bharal", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stop.value.code or 0, out=out, err=err)

    return run
