"""The manual's examples run, and print what the manual shows.

It shows output in two ways: as a comment on a `print`, and as a `text` block that is the next block
in the section. Each line of that must be printed, in order. In both, `...` stands for any text.

Only the README's formula command, and those whose scores are shown, run their cross-validation.
"""

import ast
import re
import shlex
from itertools import pairwise
from pathlib import Path

import pytest

from bharal.cli.app import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PARTS = re.compile(r"^```(\w*)\n(.*?)^```|^#+ ", re.DOTALL | re.MULTILINE)
COMMENT = re.compile(r"print\(.*\)  # (.*)")
VALIDATION = re.compile(r"cross-validated|held-out|--(holdout|test|report|group|order)")
NOT_A_RESULT = re.compile(r"\bnan\b|\bobject at 0x")


def list_examples(page):
    """Each block that is run, as its language, its code and the output shown after it."""
    parts = [*PARTS.findall(page.read_text("utf-8")), ("", "")]
    return [
        (language, code, expected if kind == "text" else "")
        for (language, code), (kind, expected) in pairwise(parts)
        if language == "python" or (language == "sh" and "bharal " in code)
    ]


def list_cases(language):
    matching = [(page, *example) for page in PAGES for example in list_examples(page)]
    return [pytest.param(*rest, id=page.name) for page, kind, *rest in matching if kind == language]


def is_match(expected, printed):
    pattern = ".*".join(map(re.escape, " ".join(expected.split()).split("...")))
    return re.fullmatch(pattern, " ".join(printed.split())) is not None


def assert_output(expected, printed):
    assert printed.strip()
    assert not NOT_A_RESULT.search(printed), printed
    lines = iter(printed.splitlines())
    for line in filter(str.strip, expected.splitlines()):
        is_printed = line.strip() == "..." or any(
            is_match(line, printed_line) for printed_line in lines
        )
        assert is_printed, f"The manual shows {line!r}, but this was printed:\n{printed}"


@pytest.fixture(autouse=True)
def link_examples(tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("code", "expected"), list_cases("python"))
def test_the_python_in_the_manual_prints_what_is_shown(code, expected, capsys):
    scope, printed = {}, []
    for statement in ast.parse(code).body:
        exec(compile(ast.Module([statement], []), "manual", "exec"), scope)
        printed.append(capsys.readouterr().out)
        if comment := COMMENT.match(code.splitlines()[statement.end_lineno - 1]):
            assert is_match(comment[1], printed[-1]), f"{comment[1]!r} is shown for {printed[-1]!r}"
    assert_output(expected, "".join(printed))


@pytest.mark.parametrize(("script", "expected"), list_cases("sh"))
def test_the_commands_in_the_manual_print_what_is_shown(script, expected, capsys, request):
    if request.node.callspec.id != "README.md" and not VALIDATION.search(script + expected):
        script = script.replace("bharal formula ", "bharal formula --holdout=0 ")
    for arguments in re.findall(r"bharal (.*)", script.replace("\\\n", " ")):
        app(shlex.split(arguments), standalone_mode=False)
    assert_output(expected, capsys.readouterr().out)
    for written in re.findall(r"--(?:save|report) (\S+)", script):
        assert Path(written).stat().st_size


@pytest.mark.parametrize(
    "page", [page for page in PAGES if list_examples(page)], ids=lambda p: p.name
)
def test_each_page_with_examples_shows_some_of_their_output(page):
    assert any(expected or COMMENT.search(code) for _, code, expected in list_examples(page))


def test_other_output_than_is_shown_is_caught():
    assert_output("y = 2...*x\n...\ndone", "title\n  y =  2.01*x\nmore\ndone\n")
    for printed in ("y = 3*x\ndone", "done\ny = 2*x", "y = 2*x + 1\ndone", "y = 2*x\nnan\ndone"):
        with pytest.raises(AssertionError):
            assert_output("y = 2...*x\ndone", printed)
