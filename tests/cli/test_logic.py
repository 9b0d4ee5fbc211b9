import json
from pathlib import Path

import pytest

# Each describes y = a & ~b, with a don't-care row or two.
FILES = {
    "t.csv": "a,b,y\n0,0,0\n1,0,1\n-,1,0\n",
    "words.csv": "Truth table\n\na;b;y\nFALSE;x;0\nTRUE;FALSE;1\nTRUE;TRUE;0\nFALSE;TRUE;\n",
    "t.pla": "\n# note\n.i 2\n.o 1\n.ilb a b\n.ob y\n10 1\n01 -\n00 ~\n.e\n",
    "fr.pla": ".i 2\n.o 1\n.ilb a b\n.ob y\n.type fr\n1 0 | 1\n0- 0\n-1 0\n",
}


@pytest.mark.parametrize("name", FILES)
def test_every_file_format_gives_same_formula(bharal, name):
    Path(name).write_text(FILES[name])
    assert bharal("logic", name).out.splitlines()[0] in ("y = a & ~b", "y = ~b & a")


def test_truth_file_lists_highest_row_first_and_saved_circuit_predicts(bharal):
    Path("t.truth").write_text("0010\n1100\n")
    summary = json.loads(bharal("logic", "t.truth", "--gates=nor", "--json", "--save=m.json").out)
    assert (summary["sizes"], summary["exact"], summary["rows"]) == ([2, 1], True, 4)
    Path("new.csv").write_text("x1,x0\n0,1\n1,\n1,1\n")
    assert bharal("predict", "m.json", "new.csv").out == "y0,y1\n1,0\n,\n0,1\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "a,b,y\n0,1,0\n1,2,1\n", "line 3, column 'b': '2'"),
        ("t.csv", "a,b,y\n0,-,0\n1,1,1\n0,1,1\n", "Lines 2 and 4 contradict"),
        ("t.pla", ".i 2\n.o 1\n10 1\n1 1\n", "line 4 must have 2 of"),
        ("t.pla", ".o 1\n10 1\n", "such as '.i 4'"),
        ("t.pla", ".i 99\n.o 1\n" + "-" * 99 + " 1\n", "past the limit"),
        ("t.pla", ".i 99\n.o 1\n.type fr\n" + "-" * 99 + " 1\n", "past the limit"),
        ("t.truth", "0110\n011\n", "line 2"),
    ],
)
def test_invalid_file_exits_with_status_2(bharal, name, content, message):
    Path(name).write_text(content)
    result = bharal("logic", name)
    assert result.status == 2
    assert message in result.err


def test_text_column_can_be_ignored(bharal):
    Path("t.csv").write_text("a,b,y,note\n0,0,0,ok\n0,1,0,?!\n1,0,0,fine\n1,1,1,yes!\n")
    assert "--ignore" in bharal("logic", "t.csv").err
    assert bharal("logic", "t.csv", "--ignore=Note").out.startswith(("y = a & b", "y = b & a"))


def test_expression_is_accepted_as_source(bharal):
    summary = json.loads(bharal("logic", "a&b | a&c", "--json").out)
    assert [summary[key] for key in ("size", "gate_count", "depth", "rows")] == [3, 2, 2, 8]
    assert summary["features"] == ["a", "b", "c"]
    assert bharal("logic", "not a").out.startswith("y = ~a\n")
    assert "Write ~ for not" in bharal("logic", "a*b + c").err
    assert "this is an expression" in bharal("logic", "a&b", "--ignore=a").err


@pytest.mark.parametrize("name", ["R&D.csv", "R&D", "table", "my table", "this and that.pla"])
def test_file_name_is_not_parsed_as_expression(bharal, name):
    if name != "R&D":
        assert f"Cannot read {name}" in bharal("logic", name).err
    Path(name).write_text(FILES["t.pla"])
    assert bharal("logic", name).out.splitlines()[0] in ("y = a & ~b", "y = ~b & a")


def test_shared_gates_are_printed_saved_and_drawn_once(bharal):
    adder = "sum = a ^ b ^ c; carry = majority(a, b, c)"
    options = "--cost=gates", "--gates=nand", "--save=m.json", "--report=page.html"
    lines = bharal("logic", adder, *options).out.splitlines()
    assert (len(lines), lines[-1]) == (10, "9 gates, depth 6, exact on 8 rows.")
    assert Path("page.html").read_text("utf-8").count("<figure>") == 1
    Path("new.csv").write_text("a,b,c\n1,1,0\n0,0,1\n")
    assert bharal("predict", "m.json", "new.csv").out == "sum,carry\n0,1\n1,0\n"
    assert ", depth 5, " in bharal("logic", adder, *options[:2], "--max-depth=5").out


def test_separator_option_is_used(bharal):
    Path("t.txt").write_text("a:b:y\n0:0:0\n0:1:0\n1:0:0\n1:1:1\n")
    assert "2 literals, exact on 4 rows" in bharal("logic", "t.txt", "--separator=:").out
