"""`bharal minimize` with an external program. Shell scripts, which start fast, mock solvers."""

import csv
import json
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from bharal.cli.optimize.program import CallFailedError, OutputPattern, split_command

FIXTURES = Path(__file__).parents[2] / "fixtures"
BEAM = """read name b h < beam.inp; read density < data/density
awk -v b=$b -v h=$h -v d=$density 'BEGIN {
  print "iteration 1: MASS = 0"; printf "iteration 2: MASS = %.9E kg\\n", d*b*h
  printf "max stress (MPa): %.9f\\n", 600/(b*h*h) > "stress.out" }'
"""


def write_script(source, arguments=""):
    Path("s.sh").write_text(source)
    return "--command", f"sh s.sh {arguments}"


def parse_result(run):
    assert run.status == 0, run.err
    return json.loads(run.out)


def read_log(name="log.csv"):
    with Path(name).open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def beam(bharal):
    Path("beam.inp.template").write_text("{section} {b} {h:.9f}\n")
    Path("data").mkdir()
    Path("data/density").write_text("2\n")
    options = "--template=beam.inp.template --copy=data --var=b=1:5 --var=h=1:4 --json".split()
    return (
        *write_script(BEAM),
        *options,
        "--output=mass=MASS",
        r"--output=stress:stress.out=\(MPa\)",
    )


def test_templates_and_output_patterns_drive_unmodified_solver(bharal, beam):
    constraints = "--constraint=stress <= 25", "--constraint=h <= 3*b", "--start=b=4, h=3.5"
    result = parse_result(
        bharal("minimize", "mass + b", *beam, *constraints, "--evaluations=30", "--log=log.csv")
    )
    assert result["x"] == pytest.approx({"b": 1.5, "h": 4}, abs=0.05)
    assert list(result["constraints"]) == ["h <= 3*b", "stress <= 25"]
    assert result["constraints"]["stress <= 25"] == pytest.approx(-0.5, abs=0.5)
    rows = read_log()
    assert (len(rows), list(rows[0])) == (
        30,
        ["b", "h", "mass", "stress", "mass + b", "violation", "failure"],
    )
    assert [float(rows[0][key]) for key in ("b", "h", "mass + b")] == [4, 3.5, 32]
    assert not Path("stress.out").exists()


def test_objectives_have_independent_directions(bharal, beam):
    objectives = "--minimize=mass", "--maximize=100/stress", "--evaluations=14", "--log=log.csv"
    result = parse_result(bharal("minimize", *beam, *objectives))
    mass, strength = zip(*result["fun"], strict=True)
    assert result["scores"] == ["mass", "100/stress"]
    assert (list(mass), list(strength), len(mass) > 2) == (sorted(mass), sorted(strength), True)
    assert {*strength} <= {float(row["100/stress"]) for row in read_log()}


def test_json_outputs_are_usable_in_objectives_and_equalities(bharal):
    command = write_script("""echo "{\\"a\\": $1, \\"b\\": $2}" """, "{n} {m}")
    options = "--var=n=1:4:int", "--var=m=0:10:5", "--constraint=a + b == 7"
    out = bharal("maximize", "a*m", *command, *options).out.splitlines()
    assert out[:4] == ["n = 2", "m = 5", "a*m = 10", "a + b == 7: met, to 0"]
    assert "Did you mean 'a'" in bharal("maximize", "aa", *command, *options).err


def test_inactive_variable_removes_its_option_and_template_line(bharal):
    Path("in").write_text("kind {kind}\r\nfins {fins}\r\n{braces} stay\r\n")
    command = write_script(
        f'echo "$*" $(cat in) >> {Path("calls").absolute()}; echo 1', "--fins {fins} -k {kind}"
    )
    options = (
        "--var=kind=flat,finned",
        "--var=fins=1:2:int if kind=finned",
        "--constraint=fins >= 2",
    )
    bharal("minimize", *command, *options, "--template=in", "--no-noisy", "--log=log.csv")
    assert sorted(Path("calls").read_bytes().split(b"\n")[:-1]) == [
        b"--fins 2 -k finned kind finned\r fins 2\r {braces} stay\r",
        b"-k flat kind flat\r {braces} stay\r",
    ]
    assert sorted(row["fins"] for row in read_log()) == ["", "2"]


@pytest.mark.parametrize(
    ("objective", "constraints", "best"),
    [
        ("x^2 + y^2 + z^2", ["x + y == 1"], 0.5),
        ("x^2 + y^2 + z^2", ["abs(x + y - 1) <= 0"], 0.5),
        ("(x-.5)^2 + (y-.3)^2 + (z-.2)^2", ["x + y + z >= 1", "x + y + z <= 1"], 0),
    ],
)
def test_equivalent_forms_of_equality_are_satisfied(bharal, objective, constraints, best):
    options = [f"--var={name}=-2:2" for name in "xyz"] + [
        f"--constraint={constraint}" for constraint in constraints
    ]
    result = parse_result(bharal("minimize", objective, *options, "--evaluations=900", "--json"))
    assert (result["fun"], result["success"]) == (pytest.approx(best, abs=2e-6), True)
    assert list(result["equalities"]) == [" and ".join(constraints)]


def test_mixture_stepped_and_log_integer_variables(bharal):
    variables = "--mixture=a,b,c", "--var=a=0:0.6", "--var=t=0:1:0.1", "--var=n=1:5000:int:log"
    objective = "3*a + 2*b + c - (t - 0.33)^2 - ln(n/40)^2"
    x = parse_result(bharal("maximize", objective, *variables, "--evaluations=4000", "--json"))["x"]
    assert x == pytest.approx({"a": 0.6, "b": 0.4, "c": 0, "t": 0.3, "n": 40}, abs=1e-3)
    assert x["t"] == 0.3


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("echo $1 $2", []),
        ("echo [$1, $2]", []),
        ("echo r: $1; echo r: $2; echo done", ["--output=r=^r:"]),
    ],
)
def test_program_can_return_residuals(bharal, source, options):
    variables = "--var=x=-1:3", "--var=y=2:5", "--evaluations=25"
    result = parse_result(
        bharal(
            "minimize",
            *write_script(source, "{x} {y}"),
            *variables,
            *options,
            "--residuals",
            "--json",
        )
    )
    assert (result["fun"], result["scores"]) == (pytest.approx(4, abs=0.05), ["sum of squares"])


def test_noisy_score_is_reported_with_standard_error(bharal):
    command = write_script("echo >> count; echo $(($1 * 100 + $(wc -l < count) % 7))", "{n}")
    out = bharal("minimize", *command, "--var=n=1:3:int", "--evaluations=25").out
    assert out.startswith("n = 1\nscore = 10")
    assert " ± " in out


def test_unparsable_call_ranks_last(bharal):
    command = write_script('[ $1 = 1 ] && echo "Solver diverged" || echo $1', "{n}")
    run = bharal("minimize", *command, "--var=n=1:4:int", "--start=n=1", "--json", "--log=log.csv")
    assert (parse_result(run)["x"], parse_result(run)["failures"]) == ({"n": 2}, 1)
    assert "'Solver diverged'" in run.err
    assert (read_log()[0]["score"], "Solver diverged" in read_log()[0]["failure"]) == ("", True)


def test_child_processes_are_killed_after_call(bharal):
    bharal(
        "minimize", *write_script("sleep 77 & echo $! >> pids; echo $1", "{n}"), "--var=n=1:2:int"
    )
    listing, deadline = (
        ["ps", "-o", "stat=", "-p", ",".join(Path("pids").read_text().split())],
        time.time() + 30,
    )
    while "S" in subprocess.run(listing, capture_output=True, text=True).stdout:
        assert time.time() < deadline


def test_resume_appends_to_log_without_repeating_calls(bharal):
    command = (
        *write_script('echo >> "$2"; echo $1', "{x} calls"),
        "--var=x=0:1",
        "--checkpoint=c",
        "--log=log.csv",
    )
    for budget in (8, 8, 12):
        run = bharal("minimize", *command, f"--evaluations={budget}")
    assert ("Resuming" in run.err, len(read_log()), len(Path("calls").read_text())) == (
        True,
        12,
        12,
    )


def test_checkpoint_is_rejected_after_problem_changes(bharal):
    def is_rejected(*arguments):
        run = bharal("minimize", *arguments, "--var=n=0:9:int")
        return run.status == 2 and "another problem" in run.err

    assert not is_rejected("n*n", "--constraint=n<=3", "--checkpoint=a")
    assert is_rejected("n*n", "--constraint=n<=8", "--checkpoint=a")
    assert is_rejected("0-n*n", "--constraint=n<=3", "--checkpoint=a")
    assert not is_rejected(*write_script("echo $1", "{n}"), "--checkpoint=b")
    assert is_rejected(*write_script("echo $1 # edited", "{n}"), "--checkpoint=b")


def test_version1_checkpoint_opens_unless_problem_changes(bharal):
    for name in ("program", "expression"):
        shutil.copy(FIXTURES / f"optimum-{name}-v1.checkpoint", name)
    options = "--command=echo {x}", "--var=x=0:1", "--constraint=x >= 0.25", "--evaluations=12"
    assert bharal("minimize", *options, "--checkpoint=program").out.startswith(
        "x = 0.250132711924\nscore = "
    )
    options = "(n - 5)^2", "--var=n=0:9:int", "--checkpoint=expression", "--json"
    assert "another problem" in bharal("minimize", *options, "--constraint=n <= 8").err
    result = parse_result(bharal("minimize", *options, "--constraint=n <= 3"))
    assert (result["x"], result["nfev"]) == ({"n": 3}, 4)


def test_start_points_are_read_from_table_and_log_escapes_text(bharal):
    Path("first.csv").write_text("Kind;x;note\nB;0,5;old\n=1+1;0,25;new\n")
    options = (
        "--var=x=0:1",
        "--var=kind=b,=1+1",
        "--start=first.csv",
        "--evaluations=2",
        "--log=log.csv",
    )
    bharal("minimize", *write_script("echo $1", "{x} {kind}"), *options)
    assert [(row["x"], row["kind"]) for row in read_log()] == [("0.5", "b"), ("0.25", "'=1+1")]


@pytest.mark.parametrize(
    ("pattern", "text", "number"),
    [
        ("Cd", "Cd = 1\nCd = -2.5e-3, Cl = 4", -0.0025),
        ("E =", "E = 0.15D+03", 150),
        ("E =", "E = 0.1500-101", 1.5e-102),
        ("mass", "mass:\n  12kg", 12),
        (r"(\S+) N$", "force 7.5 N\n", 7.5),
        ("Cd", "Cd = ******  Cl = 4", None),
        ("Cd", "Cd = 0,35", None),
        ("Cd", "Cl = 4", None),
    ],
)
def test_pattern_extracts_only_following_number(pattern, text, number):
    pattern = OutputPattern(f"a={pattern}")
    if number is None:
        with pytest.raises(CallFailedError):
            pattern.extract(text, all_matches=False)
    else:
        assert pattern.extract(text, all_matches=False) == number


def test_backslash_is_literal_on_windows():
    command = r'python models\sim.py "C:\O' + "'" + r"Neil files\" {x}"
    assert split_command(command, windows=True) == [
        "python",
        r"models\sim.py",
        "C:\\O'Neil files\\",
        "{x}",
    ]
    assert split_command(r"a\ b 'c d' #e", windows=False) == ["a b", "c d", "#e"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["x", "--constraint=x != 1"], "needs <=, >= or =="),
        (["x", "--start=x=7"], "but got 7"),
        (["x", "--start=y=0"], "no variable 'y'"),
        (["x", "--mixture=a,b", "--start=x=0,a=0.5,b=0.9"], "must sum to 1"),
        (["x", "--mixture=a,b", "--start=x=0"], "lacks a"),
        (["x", "--var=y=0:1 if x=1"], "must be one Choice"),
        (["x", "--output=a=b"], "--command"),
        (["x", "--log=notes"], "no log of this problem"),
        (["--command=cat notes {x}", "--log=notes"], "is an input"),
        (["--command=true", "--template=notes"], "has no placeholder"),
        (["--command=true", "--template=absent"], "Cannot read the template"),
        (["--command=true"], "needs {x}"),
        (["--command=echo {x}", "--output=a=("], "Cannot read the pattern"),
        (["--command=echo {x}", "--output=a:/tmp/out=A"], "call's own directory"),
        (["b", "--command=echo {x}", "--output=a=A"], "no variable 'b'"),
        (["--command=echo {x} 2 3"], "use --residuals"),
        (["--command=echo {x:d}"], "Cannot fill in {x:d}"),
    ],
)
def test_invalid_option_exits_with_status_2(bharal, arguments, message):
    Path("notes").write_text("keep me")
    run = bharal("minimize", *arguments, "--var=x=0:1")
    assert (run.status, run.out, Path("notes").read_text()) == (2, "", "keep me")
    assert message in run.err


def test_subset_reaches_the_program_and_returns_from_the_log(bharal):
    script = write_script("echo $(($(echo $1 | tr , +)))", "{a}")
    options = "minimize", "--var", "a=subset:4:2", "--no-noisy", *script, "--json"
    result = parse_result(bharal(*options, "--start", "a=3,1", "--log", "log.csv"))
    assert (result["x"], result["nfev"]) == ({"a": [0, 1]}, 6)
    assert read_log()[0]["a"] == "1,3"
    restarted = parse_result(bharal(*options, "--start", "log.csv", "--evaluations", 1))
    assert restarted["x"] == {"a": [1, 3]}
    refused = bharal("minimize", "a + 1", "--var", "a=subset:4:2")
    assert refused.status == 2
    assert "a is a subset" in refused.err
