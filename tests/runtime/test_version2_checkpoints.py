"""Checkpoints of format version 2 resume with the columns that their release chose."""

import json
import shutil

import jobs
import pytest
import version2_runs


@pytest.fixture(autouse=True)
def tables(bharal):
    version2_runs.write_tables()


def copy_checkpoint(name):
    return shutil.copy(version2_runs.FIXTURES / f"{name}-v2.checkpoint", "checkpoint")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("formula", "*id + 3*dose"),
        ("rules", "IF dose <= 3 THEN grade = low  [60 rows"),
        ("dynamics", "dx/dt = -0.5*x"),
    ],
)
def test_a_python_run_resumes_twice(name, expected):
    checkpoint = copy_checkpoint(name)
    for evaluation_count in (3000, 4000):  # the second time, the file has today's format
        with pytest.warns(UserWarning, match="Resuming"):
            assert expected in version2_runs.FUNCTIONS[name](evaluation_count, checkpoint)


def test_a_logic_run_resumes_with_an_exact_circuit():
    with pytest.warns(UserWarning, match="Resuming"):
        circuit = version2_runs.run_logic(3000, copy_checkpoint("logic"))
    assert (circuit.predict(jobs.BITS) == jobs.OUTPUTS[:, 0]).all()


def test_an_optimization_resumes_with_its_best_candidate():
    with pytest.warns(UserWarning, match="Resuming"):
        result = version2_runs.run_optimum(3000, copy_checkpoint("optimum"))
    assert result.x == pytest.approx([-0.013529, 0.050143, 0.003824], abs=1e-6)


@pytest.mark.parametrize("name", version2_runs.COMMANDS)
def test_a_command_resumes_twice(bharal, name):
    options = f"--checkpoint={copy_checkpoint(name)}", "--json"
    for evaluation_count in (3000, 4000):
        arguments = version2_runs.COMMANDS[name].split()
        run = bharal(*arguments, *options, f"--evaluations={evaluation_count}")
        assert run.status == 0
        assert "Resuming" in run.err
        assert "date" not in json.loads(run.out).get("features", [])
