import functools

import pytest

from bharal.dynamics import api
from bharal.dynamics.api import find_system
from bharal.dynamics.options import DynamicsConfig


@pytest.fixture
def limit_restarts(monkeypatch):
    """Restart from one or two rivals. Trying all of them is most of the cost on noisy rows."""
    config = DynamicsConfig(max_restart_work=2e7)
    monkeypatch.setattr(api, "find_system", functools.partial(find_system, config=config))
