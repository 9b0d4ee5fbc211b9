import signal

import pytest


@pytest.fixture(autouse=True)
def reset_inherited_signals():
    """Undo `nohup` and `&` for child processes, which inherit ignored signals but no handlers."""
    ignored_signals = [
        number
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) == signal.SIG_IGN
    ]
    for number in ignored_signals:
        signal.signal(number, lambda *_: None)
    yield
    for number in ignored_signals:
        signal.signal(number, signal.SIG_IGN)
