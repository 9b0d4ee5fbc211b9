"""Calls into `python314_peers.py`, which runs in a Python 3.14 process. See docs/benchmarks.md.

Arguments and results are pickled, so a function must come from a module that does not import
bharal, such as `objectives.py`.
"""

import atexit
import functools
import multiprocessing
import subprocess
import sys

import harness

ENVIRONMENT_DIRECTORY = harness.ROOT / "build/python314"
REQUIREMENTS_PATH = harness.ROOT / "benchmarks/requirements-python314.txt"


def create_environment():
    """Return the environment's interpreter, installing the peers if the requirements changed."""
    interpreter = ENVIRONMENT_DIRECTORY / "bin/python"
    installed_path = ENVIRONMENT_DIRECTORY / REQUIREMENTS_PATH.name
    if not installed_path.exists() or installed_path.read_text() != REQUIREMENTS_PATH.read_text():
        print(f"Installing the Python 3.14 peers in {ENVIRONMENT_DIRECTORY}", file=sys.stderr)
        try:
            for command in (
                ["python3.14", "-E", "-m", "venv", "--clear", ENVIRONMENT_DIRECTORY],
                [interpreter, "-E", "-m", "pip", "install", "--quiet", "-r", REQUIREMENTS_PATH],
            ):
                subprocess.run(command, check=True, stdout=sys.stderr)
        except (OSError, subprocess.CalledProcessError) as error:
            raise SystemExit(f"This benchmark needs python3.14 on PATH, and pip: {error}") from None
        REQUIREMENTS_PATH.copy(installed_path)
    return interpreter


@functools.cache
def start_peer_process():
    """Return a connection to a new peer process, which exits with this one."""
    script_path = harness.ROOT / "benchmarks/python314_peers.py"
    interpreter = create_environment()
    connection, peer_connection = multiprocessing.Pipe()
    with peer_connection:
        descriptor = peer_connection.fileno()
        command = [interpreter, "-E", script_path, str(descriptor)]
        process = subprocess.Popen(command, pass_fds=[descriptor], stdout=sys.stderr)
    atexit.register(process.kill)
    connection.recv()  # the peers are imported
    return connection


def call_peer(function_name, *arguments):
    """Return a peer function's result. `harness.timed` counts the CPU time of that call."""
    connection = start_peer_process()
    connection.send((function_name, arguments))
    try:
        result, cpu_seconds = connection.recv()
    except EOFError:
        raise SystemExit(f"The peer process exited in {function_name}; see above.") from None
    harness.peer_cpu_seconds += cpu_seconds
    return result
