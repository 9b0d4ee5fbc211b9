import json
import shlex
import sys
from pathlib import Path

import pytest


def write_program(source, *arguments):
    Path("p.py").write_text("import sys, json, os, time\nargs = sys.argv[1:]\n" + source)
    return "--command", shlex.join([sys.executable, "-S", "p.py", *arguments])


def test_reference_function_is_maximized(bharal):
    result = json.loads(
        bharal("maximize", "x + 5*sin(5*x) + 2*cos(3*x)", "--var", "x=0:9", "--json").out
    )
    assert result["fun"] == pytest.approx(13.049680689, abs=1e-8)
    assert result["x"]["x"] == pytest.approx(7.910035522, abs=1e-6)
    assert (result["nfev"], result["success"]) == (20_000, True)


def test_mixed_variable_types_with_constraint(bharal):
    variables = ["--var=k=1e-6:1:log", "--var=n=1:9:int", "--var=c=4,0.5,2"]
    result = bharal(
        "maximize",
        "-ln(1000*k)^2 + n - c",
        *variables,
        "--constraint",
        "2 <= n + c <= 7",
        "--evaluations=2000",
    )
    lines = result.out.splitlines()
    assert float(lines[0].removeprefix("k = ")) == pytest.approx(1e-3)
    assert lines[1:4] == ["n = 6", "c = 0.5", "value = 5.5"]


def test_program_gets_literal_arguments_and_empty_directory(bharal):
    source = "assert not os.listdir(args[2]); open(args[2] + '/f', 'w'); print('log')\n"
    source += "print(int(args[0]) + (args[1] != 'a b; touch pwned'), end='\\n\\n')"
    command = write_program(source, "{n}", "{s}", "{workdir}")
    result = bharal("minimize", *command, "--var=n=1:3:int", "--var=s=x,a b; touch pwned", "--json")
    result = json.loads(result.out)
    assert (result["x"], result["nfev"], result["failures"]) == (
        {"n": 1, "s": "a b; touch pwned"},
        8,  # with two repeats, to check for noise
        0,
    )
    assert not Path("pwned").exists()


def test_program_reports_named_scores_and_constraints(bharal):
    source = (
        "n = int(args[0]); print(json.dumps({'cost': n, 'drag': -n, 'constraints': {'g': n - 3}}))"
    )
    arguments = *write_program(source, "{n}"), "--var=n=1:5:int", "--json"
    assert json.loads(bharal("minimize", *arguments).out)["fun"] == [[1, -1], [2, -2], [3, -3]]
    assert json.loads(bharal("minimize", *arguments, "--score=drag").out)["x"] == {"n": 3}


def test_failure_or_timeout_ranks_last_and_is_reported(bharal):
    source = "n = int(args[0]); print(n); time.sleep(60 * (n == 1)); sys.exit(n == 2)"
    result = bharal("minimize", *write_program(source, "{n}"), "--var=n=1:4:int", "--timeout=2")
    assert result.out.startswith("n = 3\n")
    assert "took over 2 s" in result.err
    assert "exited with status 1" in result.err


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            "sys.exit('no licence')",
            "first 5 calls all failed. The last one's error output:\nno licence",
        ),
        ("print('drag = 0.3')", "but is 'drag = 0.3'"),
        ("print('1 2')", "must be one number"),
        ("print(json.dumps({'drag': 'low'}))", "must be one number"),
        ("", "but is ''"),
    ],
)
def test_program_that_never_scores_stops_run(bharal, source, message):
    result = bharal("minimize", *write_program(source, "{x}"), "--var=x=0:1")
    assert result.status == 2
    assert message in result.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["__import__('os').system('true')", "--var=x=0:1"], "not arithmetic"),
        (["5x", "--var=x=0:1"], "Write products with *"),
        (["sine(x)", "--var=x=0:1"], "Did you mean 'sin'"),
        (["x + y", "--var=x=0:1"], "no variable 'y'"),
        (["-" * 5000 + "x", "--var=x=0:1"], "deep"),
        (["x", "--var=x=9:0"], "low <= high"),
        (["x", "--var=x=5"], "neither a range nor a list"),
        (["x", "--var=x=a,b"], "not a number"),
        (["x"], "at least one variable"),
        (["--command", "./absent {x}", "--var=x=0:1"], "Cannot run './absent'"),
        (["--command", "run {angel}", "--var=angle=0:1"], "Did you mean 'angle'"),
    ],
)
def test_invalid_option_exits_with_status_2(bharal, arguments, message):
    result = bharal("minimize", *arguments)
    assert (result.status, result.out) == (2, "")
    assert message in result.err


def test_parallel_and_resumed_runs_match_serial_run(bharal):
    command = "minimize", "--command", "echo '{\"drag\": {x}}'", "--var=x=0:1", "--evaluations=12"
    runs = [
        bharal(*command, *extra_options).out
        for extra_options in ([], ["--jobs=2", "--checkpoint=c"], ["--checkpoint=c"])
    ]
    assert "drag = " in runs[0]
    assert len(set(runs)) == 1


def solve(bharal, command):
    return json.loads(bharal(*shlex.split(command), "--evaluations=1000", "--json").out)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("minimize x --var x=0:10:int --constraint 'x > 3'", 4),
        ("maximize x --var x=0:10:int --constraint '1 < x < 3'", 2),
        ("maximize x --var x=0:10:int --constraint 'abs(x - 5) < 1'", 5),
        ("minimize x --var x=0:10:int --constraint '1e-15*x > 3e-15'", 4),
        ("minimize x --var x=0:10:int --constraint '1e15 + x >= 1e15 + 3'", 3),
        ("maximize a+b --var a=0:0.1:0.1 --var b=0:0.2:0.1 --constraint 'a+b <= 0.3'", 0.3),
        ("maximize a+b --var a=0:0.1:0.1 --var b=0:0.2:0.1 --constraint 'a+b == 0.3'", 0.3),
        ("minimize a+b --var a=0:0.1:0.1 --var b=0:0.3:0.1 --constraint 'a+b > 0.3'", 0.4),
        ("maximize a+b --var a=0:0.1:0.1 --var b=0:0.7:0.1 --constraint 'a+b < 0.8'", 0.7),
        ("maximize a --var a=0:1e-11:1e-12 --constraint '3*a <= 9e-12'", 3e-12),
        ("minimize 'x + 1/x' --var x=0: --start x=1500", 2),
        ("minimize 'x + 1/x' --var x=0:1.7976931348623157e308 --start x=1500", 2),
        ("minimize '1 + (x + 70)^2' --var x=-inf:inf --start x=0", 1),
        ("minimize '1 + abs(n - 500)' --var n=0::int --start n=3", 1),
        ("minimize '1 + (n^2 - 1e10)^2' --var n=1:1000000:int", 1),
    ],
)
def test_optimum_is_feasible_at_the_scale_of_the_problem(bharal, command, expected):
    result = solve(bharal, command)
    assert (result["success"], result["fun"]) == (True, pytest.approx(expected, rel=1e-9, abs=0))


@pytest.mark.parametrize(
    "command",
    [
        "minimize x --var x=0:3:int --constraint 'x > 3'",
        "minimize x --var x=0:9:int --constraint 'x <= 3' --constraint 'x > 3'",
        "minimize x --var x=0:9:int --constraint 'abs(x - 3) < 0'",
        "minimize 'log(x)' --var x=0:9:int",
    ],
)
def test_infeasible_or_infinite_optimum_is_a_failure(bharal, command):
    assert not solve(bharal, command)["success"]


def test_strict_inequality_on_a_real_variable_holds_as_printed(bharal):
    output = bharal("minimize", "x", "--var=x=0:10", "--constraint=x > 3", "--evaluations=2000").out
    assert 3 < float(output.splitlines()[0].removeprefix("x = ")) < 3 + 1e-6


def test_equality_in_small_units_holds(bharal):
    command = "minimize 2*pi*r*(r+h) --var r=0.0001:0.05 --var h=0.0001:0.05"
    result = solve(bharal, f"{command} --constraint 'pi*r^2*h == 1e-6'")
    assert result["x"] == pytest.approx({"r": 0.0054193, "h": 0.0108385}, rel=5e-3)
    assert abs(result["equalities"]["pi*r^2*h == 1e-6"]) < 1e-10
    assert 0 < result["tolerances"]["pi*r^2*h == 1e-6"] < 1e-10


def test_infinite_bound_requires_a_start(bharal):
    result = bharal("minimize", "x", "--var=x=0:")
    assert (result.status, "--start" in result.err) == (2, True)
