"""The chromosomes are (11) and (12) of Ferreira's "Automatically Defined Functions in Gene
Expression Programming" (2006). The homeotic genes of (12) have a function at position 4, so
they get a head of 5 here, and two more terminals to complete its tail."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bharal import InputError, gep

UNICELLULAR = gep.Language("+-*/", "ab", 4, 3, cells=1, cell_head=5, cell_functions="+-*/Q")
MULTICELLULAR = gep.Language("+-*/Q", "ab", 3, 3, cells=2, cell_head=5)
UNICELLULAR_KARVA = "/-b/abbaa*a-/abbab-*+abbbaa**Q2+010102"
MULTICELLULAR_KARVA = "*Q-bbabQ*baabb-/abbab*+21Q110200/*21+101100"
A, B = np.array([0.25, 0.5, 0.75]), np.array([2.0, 3.0, 5.0])
ROWS = np.c_[A, B]


def evaluate_two_cells(a, b):
    adf = np.sqrt(b) * (b - a), np.sqrt(b * a), 1 - a
    return (adf[1] + np.sqrt(adf[1])) * adf[2], adf[1] * (adf[1] + adf[0]) / adf[2]


def test_single_cell_calls_its_adfs():
    program = gep.Program.from_karva(UNICELLULAR, UNICELLULAR_KARVA)
    adf = [(1 - A) / B, A * (1 - A), A * B - 2 * B]
    assert str(program) == UNICELLULAR_KARVA
    assert program(A, b=B) == pytest.approx(adf[2] * (adf[1] + adf[0]) * np.sqrt(adf[0]))
    assert program.tree.args[1].args[0] is program.trees[0]


def test_each_cell_has_separate_output_and_tree():
    program = gep.Program.from_karva(MULTICELLULAR, MULTICELLULAR_KARVA)
    assert np.allclose(program(A, B), evaluate_two_cells(A, B))
    titles = [line for line in program.draw().splitlines() if line[0] != " "]
    assert titles == ["ADF 0", "ADF 1", "ADF 2", "cell 0", "cell 1"]
    assert all(f'"{title}"' in program.to_graphviz() for title in titles)


def test_adf_is_evaluated_lazily_and_once():
    calls = []
    functions = {"f": lambda x: calls.append(x) or x, "/": None}
    language = gep.Language(functions, "a", 1, 2, cells=2, cell_functions="+*")
    assert gep.Program.from_karva(language, "faa /aa +00 *00")(0) == (0, 0)
    assert calls == [0]


def test_single_target_scores_best_cell_and_multiple_targets_score_all():
    program, (first, second) = (
        gep.Program.from_karva(MULTICELLULAR, MULTICELLULAR_KARVA),
        evaluate_two_cells(A, B),
    )
    cases = gep.selection_range(ROWS, second)
    assert cases(program) == cases.of_cells(program)[1] == 300 > cases.of_cells(program)[0]
    both_targets = np.c_[first, second + 1]
    assert gep.selection_range(ROWS, both_targets)(program) == pytest.approx(597)
    assert gep.mean_squared(ROWS, both_targets, [1, 2, 3])(program) == pytest.approx(1000 / 1.5)
    relative = gep.selection_range(ROWS, np.c_[first, 2 * second], relative=True)
    assert (relative(program), relative.maximum) == (pytest.approx(450), 600)


def test_division_by_zero_affects_only_its_cell():
    program = gep.Program.from_karva(MULTICELLULAR, MULTICELLULAR_KARVA)
    assert gep.hits([[1, 2]], [0]).of_cells(program).tolist() == [1, 0]


@settings(max_examples=20, deadline=None)
@given(st.integers(0, 2**32), st.integers(1, 12), st.integers(1, 3), st.booleans())
def test_operators_preserve_chromosome_validity(seed, gene_count, cells, constants):
    constant_range = (-1, 1) if constants else None
    language = gep.Language(
        "+Q",
        "a",
        2,
        gene_count,
        constants=constant_range,
        cells=cells,
        cell_head=3,
        cell_functions="*I",
    )
    history = []
    gep.evolve(language, lambda _: 1, 8, 4, gep.Rates(*[0.5] * 12), seed=seed, watch=history.append)
    for program in history[-1].programs:
        parsed = gep.Program.from_karva(language, str(program), program.constants)
        assert (parsed.trees, parsed.cells) == (program.trees, program.cells)


def evolve_karva_texts(rates, **settings):
    """Return the Karva texts of the first generation and of the second."""
    history = []
    gep.evolve(MULTICELLULAR, lambda _: 1, 40, 1, rates, watch=history.append, **settings)
    return ([str(program) for program in generation.programs] for generation in history)


@pytest.mark.parametrize("name", ["mutation", "inversion", "is_transposition", "ris_transposition"])
def test_cell_rates_apply_only_to_homeotic_genes(name):
    before, after = evolve_karva_texts(gep.Rates.only(), cell_rates=gep.Rates.only(**{name: 0.5}))
    assert {text[:21] for text in after} <= {text[:21] for text in before}
    assert {text[21:] for text in after} - {text[21:] for text in before}


@pytest.mark.parametrize("name", ["one_point", "two_point", "gene_recombination"])
def test_recombination_spans_ordinary_and_homeotic_genes(name):
    before, after = evolve_karva_texts(gep.Rates.only(**{name: 1}))
    for part in (slice(21), slice(21, None)):
        assert {text[part] for text in after} - {text[part] for text in before}
    if name == "one_point":
        for child in after:
            cuts = [(child[:cut], child[cut:]) for cut in range(len(MULTICELLULAR_KARVA))]
            assert any(
                any(text.startswith(start) for text in before)
                and any(text.endswith(end) for text in before)
                for start, end in cuts
            )


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: gep.Program.from_karva(UNICELLULAR, UNICELLULAR_KARVA[:27]), "and 1 of 11, but"),
        (
            lambda: gep.Program.from_karva(UNICELLULAR, UNICELLULAR_KARVA[:-1] + "3"),
            "37 .* tail of homeotic gene 0",
        ),
        (lambda: gep.Language("+", "a", 2, cell_head=3), "set cells=1"),
        (lambda: gep.Language("+", "a", 2, cells=1, cell_head=0), "at least 1"),
        (lambda: gep.Language("+", "a", 30_000, cells=1), "at most 100,000"),
        (lambda: gep.evolve(UNICELLULAR, gep.hits(ROWS, ROWS)), "2 targets, and the language 1"),
        (lambda: gep.evolve(gep.Language("+", "ab", 2), gep.hits(ROWS, ROWS)), "a cell for each"),
    ],
)
def test_invalid_configuration_raises_input_error(invalid_call, message):
    with pytest.raises(InputError, match=message):
        invalid_call()


def test_infix_form_has_an_equation_for_each_adf_and_cell():
    program = gep.Program.from_karva(MULTICELLULAR, MULTICELLULAR_KARVA)
    exec(program.to_infix(), values := {"a": A, "b": B, "sqrt": np.sqrt})
    assert np.allclose((values["cell0"], values["cell1"]), evaluate_two_cells(A, B))


@pytest.mark.parametrize(
    ("language", "karva", "expected"),
    [
        (gep.Language("+-*/Q", "abcd", 4), "Q*+-abcda", "sqrt((a + b)*(c - d))"),
        (gep.Language("+-*/", "ab", 1, 2, "-"), "/ab -ba", "a/b - (b - a)"),
        (gep.Language("AN", "ab", 2, link="A"), "ANaba", "A(N(b), a)"),
    ],
)
def test_infix_form_keeps_only_the_needed_parentheses(language, karva, expected):
    assert gep.Program.from_karva(language, karva).to_infix() == expected
