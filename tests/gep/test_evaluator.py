import os
import subprocess
import sys

import naive
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bharal import gep
from bharal.expression import tree
from bharal.expression.primitives import PRIMITIVES, Op
from bharal.gep import evaluator
from bharal.gep.primitives import PRIMITIVE_KERNELS, is_finite_interval
from bharal.runtime.kernels.elementary import MAX_ANGLE
from bharal.runtime.kernels.jit import kernel
from bharal.runtime.kernels.rng import spawn_states

FLOAT32_SAMPLES = np.concatenate(
    [
        np.arange(0, 2**32, 4099, dtype=np.uint64).astype(np.uint32).view(np.float32),
        np.float32([0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 88.72, 88.73, -103.9, 1e-45]),
    ]
)


@kernel
def differentiate(gene, columns, tape, jacobian):
    return evaluator.compute_jacobian(gene, columns, tape, jacobian)


def evaluate_both_ways(op, *columns):
    gene = np.array([[(op, 0), (-2, 0), (-3, 0)]], gep.LOCUS)
    with np.errstate(all="ignore"):
        expected = PRIMITIVES[op].numpy(*(column.astype(float) for column in columns))
        return gep.evaluate(gene, np.stack(columns))[0], expected.astype(columns[0].dtype)


def test_every_opcode_has_one_entry_in_each_table():
    assert list(PRIMITIVES) == list(PRIMITIVE_KERNELS) == list(Op) == list(range(len(Op)))


@pytest.mark.parametrize("op", [op for op in Op if PRIMITIVES[op].arity == 1])
def test_unary_functions_match_numpy_across_float32_range(op):
    x = FLOAT32_SAMPLES
    actual, expected = evaluate_both_ways(op, x)
    if op in (Op.SIN, Op.COS, Op.TAN):
        expected[~(np.abs(x) <= MAX_ANGLE[np.float32])] = np.nan
    if op == Op.TAN:  # compared as angles, since near a pole any error is large
        actual, expected = np.arctan(actual), np.arctan(expected)
    absolute_tolerance = 4e-7 if op in (Op.SIN, Op.COS, Op.TAN) else 3e-45
    np.testing.assert_allclose(actual, expected, rtol=6e-7, atol=absolute_tolerance)


@pytest.mark.parametrize("op", [op for op in Op if PRIMITIVES[op].arity == 1])
def test_unary_functions_match_numpy_in_float64(op):
    rng = np.random.default_rng(0)
    bit_patterns = rng.integers(0, 2**64, 100_000, np.uint64).view(np.float64)
    x = np.r_[
        bit_patterns, rng.normal(0, 2, 50_000), rng.normal(0, 300, 50_000), 0, np.inf, -np.inf
    ]
    actual, expected = evaluate_both_ways(op, x)
    if op in (Op.SIN, Op.COS, Op.TAN):
        expected[~(np.abs(x) <= MAX_ANGLE[np.float64])] = np.nan
    if op == Op.TAN:
        actual, expected = np.arctan(actual), np.arctan(expected)
    absolute_tolerance = 1e-15 if op in (Op.SIN, Op.COS, Op.TAN) else 1e-322
    np.testing.assert_allclose(actual, expected, rtol=2e-15, atol=absolute_tolerance)


@pytest.mark.parametrize("op", [op for op in Op if PRIMITIVES[op].arity == 2])
def test_binary_functions_match_numpy(op):
    grid = np.float32([0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, 0.37, 11.5, -7, 1e-3, np.nan])
    actual, expected = evaluate_both_ways(op, *(axis.ravel() for axis in np.meshgrid(grid, grid)))
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


@given(st.integers(0, 2**32), st.sampled_from([1, 63, 1024, 2500]))
def test_random_genes_match_recursive_evaluation(seed, row_count):
    ops = (Op.ADD, Op.SUB, Op.MUL, Op.SIN, Op.TANH, Op.NEG, Op.MAX, Op.SQUARE)
    genes = gep.random_chromosome(3, naive.build_alphabet(6, ops), spawn_states(seed, 1)[0])
    columns = np.random.default_rng(seed).uniform(-1, 1, (3, row_count)).astype(np.float32)
    expected = [naive.evaluate_tree(naive.decode_gene(gene), columns) for gene in genes]
    np.testing.assert_allclose(gep.evaluate(genes, columns), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("op", Op)
def test_derivatives_match_finite_differences(op):
    # op(0.7*a, b + 0.2)
    loci = [(op, 0), (Op.MUL, 0), (Op.ADD, 0), (-1, 0.7), (-2, 0), (-3, 0), (-1, 0.2)]
    if PRIMITIVES[op].arity == 1:
        loci = [loci[0], loci[1], loci[3], loci[4]]
    gene = np.array(loci, gep.LOCUS)
    columns = np.random.default_rng(0).uniform(0.1, 1, (2, 1500)).astype(np.float32)
    jacobian = np.zeros((2, 1500), np.float32)
    constant_count = differentiate(gene, columns, evaluator.allocate_tape(7), jacobian)

    expression = naive.convert_literals_to_parameters(naive.decode_gene(gene))
    constants = tree.list_parameters(expression)
    assert constant_count == len(constants)
    for row, parameter in zip(jacobian, constants, strict=False):
        upper, lower = (
            tree.evaluate(
                naive.perturb_parameter(expression, parameter.name, step), columns.astype(float)
            )
            for step in (1e-7, -1e-7)
        )
        np.testing.assert_allclose(row, (upper - lower) / 2e-7, rtol=1e-4, atol=1e-5)


endpoints = st.lists(st.integers(-32, 32).map(lambda n: np.float64(n / 4)), min_size=2, max_size=2)


@given(endpoints.map(sorted), endpoints.map(sorted))
def test_finite_bounds_enclose_all_values(a, b):
    grid = np.meshgrid(np.linspace(*a, 65), np.linspace(*b, 9))
    for op in Op:
        with np.errstate(all="ignore"):
            low, high = PRIMITIVE_KERNELS[op].bounds(tuple(a), tuple(b))
            values = PRIMITIVES[op].numpy(*grid[: PRIMITIVES[op].arity])
        if is_finite_interval((low, high)):
            tolerance = 1e-12 * max(1, abs(low), abs(high))
            assert low - tolerance <= values.min() <= values.max() <= high + tolerance, op


VECTORIZATION_SCRIPT = """
import re, numba, numpy as np
from bharal.runtime.kernels.jit import KERNEL_OPTIONS
from bharal.runtime.kernels.compiler import KernelCompiler
from bharal.gep.evaluator import VALUE_LOOPS
from bharal.expression.primitives import Op
x = np.ones(8, np.float32)
for op, loop in zip(Op, VALUE_LOOPS):
    compiled = numba.njit(pipeline_class=KernelCompiler, **KERNEL_OPTIONS)(loop)
    compiled(x, x, x.copy())
    if not re.search(r"store <\\d+ x (float|i32)>", compiled.inspect_llvm(compiled.signatures[0])):
        print(op.name)
"""


def test_every_primitive_vectorizes_on_generic_processor():
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "0", "NUMBA_CPU_NAME": "generic"}
    command = [sys.executable, "-c", VECTORIZATION_SCRIPT]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert result.stdout.split() == []
