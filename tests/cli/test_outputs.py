"""Reports, exports and predictions, with names that must be escaped."""

import contextlib
import csv
import io
import json
import os
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from hostile import NAMES, parse_formula

from bharal import __version__, load

SMALL_BUDGET = ("--evaluations", 20_000)
INPUTS = [*NAMES[:8], "$x^$\\"]


@pytest.fixture
def table(bharal):
    """`温度` is a sum of all inputs, and `<b>` has the names for its classes."""
    x = np.random.default_rng(0).uniform(1, 2, (150, len(INPUTS)))
    with Path("t.csv").open("w", newline="") as file:
        rows = ([*row, row.sum(), NAMES[int(3 * (row[0] - 1)) + 3 * (row[1] > 1.5)]] for row in x)
        csv.writer(file).writerows([[*INPUTS, "温度", "<b>"], *rows])
    return "t.csv"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for key, value in attributes if key.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data


def parse_report(figure_count):
    """Parse the report, and assert that it has `figure_count` figures and no script or link."""
    parsed = Page(Path("page.html").read_text())
    assert not {"script", "b", "link"} & {*parsed.tags}
    assert all(link.startswith(("#", "data:")) for link in parsed.links)
    assert parsed.tags.count("svg") == figure_count
    return parsed


def test_formula_output_escapes_column_names(bharal, table):
    run = bharal(
        "formula",
        table,
        "--target=温度",
        "--ignore=<b>",
        *SMALL_BUDGET,
        "--report=page.html",
        "--save=m.json",
    )
    report = parse_report(figure_count=6 + len(INPUTS))
    assert "math" in report.tags
    assert all(name in run.out and name in report.text for name in INPUTS)
    assert bharal("export", "m.json", "--to=SQL", "--size=9").out == load("m.json", 9).export("sql")
    assert "B2 is '[red]'" in bharal("export", "m.json", "--to=excel").err


@pytest.mark.parametrize(("command", "figure_count"), [("rules", 3), ("formula", 1)])
def test_classifier_output_escapes_labels(bharal, table, command, figure_count):
    run = bharal(
        command,
        table,
        "--features=</script>,[red]",
        "--holdout=0",
        *SMALL_BUDGET,
        "--report=page.html",
        "--save=m.json",
    )
    assert all(label in run.out and label in parse_report(figure_count).text for label in NAMES[:6])
    predicted = {
        label for [label] in csv.reader(io.StringIO(bharal("predict", "m.json", table).out))
    }
    assert predicted == {"<b>", "'=1+1", *NAMES[:6]} - {"=1+1"}


def test_circuit_report_has_diagram(bharal):
    Path("t.csv").write_text("</script>,<b>,y\n0,0,0\n0,1,1\n1,0,1\n1,1,0\n")
    bharal("logic", "t.csv", "--report=page.html")
    assert "</script>" in parse_report(figure_count=1).text


@pytest.mark.parametrize(
    ("arguments", "figure_count"),
    [
        (["sin(x)", "--var=x=1:9:log"], 2),
        (["x*y", "--var=x=-3:3:int", "--var=y=0:1", "--constraint=x>y"], 2),
        (["1/0", "--var=x=0:1", "--var=y=0:1"], 2),
        (["x+y+z", "--var=x=0:1", "--var=y=0:1", "--var=z=1,2"], 1),
        (["--command=sh -c 'echo {x} # secret {y}'", "--var=x=0:1", "--var=y=0:1"], 2),
        (["""--command=echo '{"<b>": {x}, "c": -{x}}'""", "--var=x=0:1"], 2),
    ],
)
def test_optimum_report_has_plots(bharal, arguments, figure_count):
    assert bharal("minimize", *arguments, "--evaluations=30", "--report=page.html").status == 0
    assert "secret" not in parse_report(figure_count).text


@pytest.mark.parametrize("option", ["--save", "--report", "--checkpoint"])
@pytest.mark.parametrize("command", ["formula", "rules", "logic"])
def test_output_path_cannot_overwrite_input(bharal, table, command, option):
    before = Path(table).read_bytes()
    Path("link").symlink_to(table)
    assert "would be overwritten" in bharal(command, table, option, "link").err
    assert Path(table).read_bytes() == before


def test_date_column_is_input_and_identifier_is_not(bharal, monkeypatch):
    rows = (f"{900 + day},{day:02}/03/2024,{day * 7 % 5},{2 * day}\n" for day in range(1, 29))
    Path("t.csv").write_text(content := "run_id,when,x,y\n" + "".join(rows))
    run = bharal("formula", "t.csv", "--evaluations=100", "--json")
    assert json.loads(run.out)["features"] == ["when", "x"]
    assert "holds dates" in run.err
    assert "an identifier" in run.err
    assert "Did you mean 'when'" in bharal("formula", "t.csv", "--features=wen").err

    bharal("formula", "t.csv", "--features=when", *SMALL_BUDGET, "--save=m.json")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content.encode())))
    predicted = np.array(bharal("predict", "m.json", "-").out.split()[1:], float)
    assert predicted == pytest.approx(2 * np.arange(1, 29))


@pytest.mark.heavy
def test_chromium_renders_report(bharal, table, tmp_path):
    bharal("formula", table, "--target=温度", "--ignore=<b>", *SMALL_BUDGET, "--report=page.html")
    flags = ["--headless", "--disable-gpu", "--disable-background-networking", "--dump-dom"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0) + [f"--user-data-dir={tmp_path}/profile"]
    command = [shutil.which("chromium"), *flags, (tmp_path / "page.html").as_uri()]
    rendered = Page(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    assert rendered.tags.count("figure") == 6 + len(INPUTS)
    assert "script" not in rendered.tags
    assert "</script>" in rendered.text


def test_version_option_prints_the_version(bharal):
    run = bharal("--version")
    assert (run.status, run.out, run.err) == (0, f"bharal {__version__}\n", "")


def open_full_device():
    if not Path("/dev/full").is_char_device():
        pytest.skip("needs /dev/full")
    return Path("/dev/full").open("w")


def open_broken_pipe():
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    return os.fdopen(write_descriptor, "w")


@pytest.fixture
def saved_model(bharal):
    parse_formula("a + b").save("m.json")
    Path("t.csv").write_text("a,b,y\n" + "0,0,0\n0,1,1\n1,0,1\n1,1,0\n" * 5)


@pytest.mark.usefixtures("saved_model")
@pytest.mark.parametrize(
    ("open_stream", "cause"),
    [
        (open_full_device, "No space left on device"),
        (open_broken_pipe, "Broken pipe"),
        (contextlib.nullcontext, "it is closed"),
    ],
)
@pytest.mark.parametrize(
    "command",
    [
        "predict m.json t.csv",
        "export m.json --to=python",
        "rules t.csv --evaluations=100 --json",
        "logic t.csv --evaluations=100",
        "--help",
        "--version",
    ],
)
def test_failed_write_to_stdout_gives_one_message(bharal, command, open_stream, cause):
    with open_stream() as stream, contextlib.redirect_stdout(stream):
        run = bharal(*command.split())
    assert run.status == 2
    assert run.err.count("Error") == 1
    assert run.err.splitlines()[-1].startswith(f"Error: Cannot write to standard output: {cause}.")


@pytest.mark.usefixtures("saved_model")
@pytest.mark.parametrize("open_stream", [open_full_device, open_broken_pipe])
def test_failed_write_to_stderr_keeps_the_result(bharal, open_stream):
    with open_stream() as stream, contextlib.redirect_stderr(stream):
        run = bharal("export", "m.json", "--to=excel")
    assert (run.status, run.out) == (0, load("m.json").export("excel"))


@pytest.mark.usefixtures("saved_model")
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_partial_write_gives_one_message_and_none_at_exit(unbuffered):
    script = 'ulimit -f 1; exec "$0" -B -m bharal export m.json --to=python >out.py'
    process = subprocess.run(
        ["sh", "-c", script, sys.executable],
        env=os.environ | {"PYTHONUNBUFFERED": unbuffered},
        capture_output=True,
        text=True,
    )
    expected = "Error: Cannot write to standard output: File too large. The output is incomplete.\n"
    assert (process.returncode, process.stderr) == (2, expected)


def test_save_writes_to_a_pipe_and_does_not_replace_it(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        parse_formula("a + b").save(path)
        assert json.loads(reader.read())["target"] == "y"
    assert path.is_fifo()
