import itertools
import re
import shutil
import subprocess
from dataclasses import replace

import hostile
import numpy as np
import pytest
import sympy
from matplotlib.figure import Figure

from bharal.models.logic.parser import parse_circuit
from bharal.report import plots

FORMULAS, BITS = hostile.create_circuit()
STEPS, OUTPUTS = FORMULAS.netlist().as_steps()
SHARED = replace(FORMULAS, steps=STEPS, formulas=OUTPUTS)
ADDER = parse_circuit("p = a ^ b; sum = p ^ c; carry = ~(~(p & c) & ~(a & b))")


@pytest.mark.parametrize(
    ("text", "gates", "depth"),
    [
        ("~a", 0, 0),
        ("nand(a, 1)", 1, 1),
        ("(a & b) | ~(b & a)", 2, 2),
        ("if(a, b, c) ^ if(b, a, c)", 3, 2),
        ("x = a & b & c; y = a & b | c", 3, 2),
    ],
)
def test_gate_count_counts_distinct_gates_once(text, gates, depth):
    circuit = parse_circuit(text)
    assert (circuit.gate_count, circuit.depth) == (gates, depth)


def test_steps_are_equivalent_to_formulas():
    assert np.array_equal(SHARED.predict(BITS), FORMULAS.predict(BITS))
    assert (SHARED.gate_count, SHARED.depth) == (len(STEPS), FORMULAS.depth)
    exec(SHARED.export("python"), namespace := {})
    columns = dict(zip(SHARED.ports, BITS.T, strict=False))
    assert np.array_equal(np.transpose(namespace["predict"](columns)), FORMULAS.predict(BITS))


def test_shared_circuit_prints_and_exports_named_steps():
    steps = ["t1 = a ^ b", "sum = c ^ t1", "t2 = a & b", "t3 = c & t1", "carry = ~(~t2 & ~t3)"]
    assert (ADDER.lines(), ADDER.sizes, ADDER.size) == (steps, [3, 5], 6)
    assert re.findall("assign (.*);", ADDER.export("verilog")) == steps
    assert re.findall("wire (.*);", ADDER.export("verilog")) == ["t1", "t2", "t3"]
    assert ADDER.export("blif").count(".names") == 5
    assert ADDER.export("blif").endswith(".names t2 t3 carry\n1- 1\n-1 1\n.end\n")
    assert r"t_{3} &= c \land t_{1}" in ADDER.export("latex")
    assert "t3" in ADDER._repr_html_()
    for row in itertools.product([False, True], repeat=3):
        values = dict(zip(sympy.symbols("a b c"), row, strict=True))
        assert [bool(output.subs(values)) for output in ADDER.to_sympy()] == [
            sum(row) % 2,
            sum(row) // 2,
        ]


def test_blif_covers_evaluate_to_outputs():
    head, *covers = SHARED.export("blif").removesuffix(".end\n").split(".names ")
    inputs, outputs = (re.search(f"{key} (.*)", head)[1].split() for key in (".inputs", ".outputs"))
    nets = dict(zip(inputs, BITS.T, strict=True))
    for cover in covers:
        (*fanins, name), *cubes = (line.split() for line in cover.splitlines())
        nets[name] = np.zeros(len(BITS), int)
        for cube in cubes:
            literals = [
                nets[n] == int(sign)
                for n, sign in zip(fanins, cube[0], strict=False)
                if sign != "-"
            ]
            nets[name] |= np.all(literals, axis=0)
        assert len(fanins) <= 3 >= len(cubes)
    assert np.array_equal(np.transpose([nets[name] for name in outputs]), FORMULAS.predict(BITS))


@pytest.mark.parametrize(
    ("language", "command"),
    [("verilog", "iverilog -o run c.v main.v"), ("c", "gcc -std=c99 -o run main.c")],
)
def test_compiled_steps_match_predict(language, command, tmp_path):
    if not shutil.which(command.split()[0]):
        pytest.skip("the compiler is not installed")
    xs, ys = [f"x[{5 - i}]" for i in range(6)], [f"y[{6 - i}]" for i in range(7)]
    (tmp_path / "c.v").write_text(source := SHARED.export(language))
    (tmp_path / "main.v").write_text(
        f"""module main; reg [5:0] x; wire [6:0] y; integer i; circuit c({", ".join(xs + ys)});
        initial for (i = 0; i < 64; i = i + 1) begin x = i; #1 $display("%b", y); end endmodule"""
    )
    arguments = ", ".join(
        [*(f"i >> {5 - k} & 1" for k in range(6)), *(f"y + {k}" for k in range(7))]
    )
    (tmp_path / "main.c").write_text(
        f"""#include <stdio.h>\n{source}int main(void) {{ bool y[7]; for (int i = 0; i < 64; i++) {{
        predict({arguments}); for (int k = 0; k < 7; k++) printf("%d", y[k]); puts(""); }} }}"""
    )
    subprocess.run(command.split(), cwd=tmp_path, check=True)
    output = subprocess.check_output([tmp_path / "run"], text=True)
    assert np.array_equal([[*map(int, line)] for line in output.split()], FORMULAS.predict(BITS))


@pytest.mark.parametrize(("output", "gates"), [(None, 5), (0, 2), (1, 4)])
def test_diagram_draws_each_gate_and_input_once(output, gates):
    axes = plots.circuit(ADDER, output, Figure().subplots())
    texts = [text.get_text() for text in axes.texts]
    assert len({patch.get_xy() for patch in axes.patches}) == gates
    assert [texts.count(name) for name in "abc"] == [1, 1, 1]


def test_diagram_supports_constants_and_pass_through_outputs():
    axes = plots.circuit(SHARED, ax=Figure().subplots())
    assert len(axes.patches) == SHARED.gate_count
    assert set(SHARED.outputs) <= {text.get_text() for text in axes.texts}
