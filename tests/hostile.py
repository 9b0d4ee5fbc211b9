"""Models whose names and labels would break any source text that did not escape them."""

import itertools

import numpy as np

from bharal import Circuit, Formula, RuleList
from bharal.data.schema import Feature, Schema
from bharal.expression.parser import parse_expression
from bharal.expression.primitives import PRIMITIVES, Op
from bharal.expression.tree import Call, Parameter, Variable
from bharal.models.logic.gates import GATES
from bharal.models.rules.conditions import Condition
from bharal.models.rules.model import Rule

NAMES = ["</script>", "[red]", "=1+1", 'a"b', "x'); --", "*/", "50%_{x}", "class", "温度", "压力"]
NAMES += ["a b", "a_b", "exp", "double", "end", "wire", "M_PI", "pi", "$x^$\\", "w0", "x0"]
LEVELS = tuple(sorted(NAMES))
ROW_COUNT = 40

_rng = np.random.default_rng(0)
NUMBERS = {name: _rng.uniform(0.1, 0.9, ROW_COUNT).round(3) for name in NAMES}
NUMBERS["class"] = _rng.integers(1, 4, ROW_COUNT) * 1.0
TABLE = NUMBERS | {"kind\n*/": _rng.choice(np.array(LEVELS, object), ROW_COUNT)}
SCHEMA = Schema((*(Feature(name, None, 0.1, 3) for name in NAMES), Feature("kind\n*/", LEVELS)))
CONSTANTS = [
    Parameter(name, 0.5, len(NAMES), tuple(_rng.uniform(-0.2, 0.9, len(LEVELS)).round(3).tolist()))
    for name in ("c1", "C1", "int", "by_level")
]


def create_many_level_formula(level_count=1000):
    """Return a formula with constants by text level and by numeric level, and its input table."""
    rng = np.random.default_rng(4)
    sites = tuple(
        sorted([*NAMES, "a\tb", "what??/", "007", *(f"Site {i}" for i in range(level_count - 24))])
    )
    features = (
        Feature("x", None, 0, 1),
        Feature("site", sites),
        Feature("lot", ("-1", "0.5", "20")),
    )
    a, k = (
        Parameter(name, 1.0, 1, tuple(rng.normal(1, 1, level_count).round(4).tolist()))
        for name in "ak"
    )
    decay = Call(Op.EXP, (Call(Op.EXP, (Call(Op.MUL, (k, Variable(0))),)),))
    expression = Call(Op.ADD, (Call(Op.DIV, (a, decay)), Parameter("b", 0.0, 2, (1e-7, 0.0, -3e9))))
    table = {
        "x": rng.random(ROW_COUNT).round(3),
        "site": np.array(
            [*NAMES, "a\tb", "what??/", "007", *rng.choice(sites, ROW_COUNT - 24)], object
        ),
        "lot": rng.choice([-1, 0.5, 0.5, 20], ROW_COUNT),
    }
    return Formula(expression, Schema(features), "y", 0), table


def parse_formula(text):
    return Formula(parse_expression(text, ["a", "b"]), Schema((Feature("a"), Feature("b"))), "y", 0)


def generate_primitive_formulas():
    """Yield each primitive applied to columns in its domain, and then random formulas."""
    for op in Op:
        choices = itertools.permutations(map(Variable, range(len(NAMES))), PRIMITIVES[op].arity)
        formulas = (Formula(Call(op, args), SCHEMA, "y", 0) for args in choices)
        yield next(f for f in formulas if np.isfinite(f.predict(TABLE)).all())
    yield from generate_random_formulas(3 * len(Op))


def generate_random_formulas(formula_count):
    """Yield finite, well-conditioned formulas, with each primitive at the root in turn."""
    rng, ops = np.random.default_rng(1), itertools.cycle(Op)

    def create_tree(depth, op=None):
        if op is None and (not depth or rng.random() < 0.15):
            if rng.random() < 0.1:
                return CONSTANTS[rng.integers(len(CONSTANTS))]
            if rng.random() < 0.7:
                return Variable(int(rng.integers(len(NAMES) + 5)))
            return float(rng.choice([2, -3, 1, 0.5, np.pi, -1.234567890123e-2, 7e-9]))
        op = Op(rng.choice([*Op, *[Op.ADD, Op.SUB, Op.MUL, Op.DIV] * 3])) if op is None else op
        return Call(op, tuple(create_tree(depth - 1) for _ in range(PRIMITIVES[op].arity)))

    def is_well_conditioned(node):
        values = np.abs(Formula(node, SCHEMA, "y", 0).predict(TABLE))
        args_are_valid = (
            all(map(is_well_conditioned, node.args)) if isinstance(node, Call) else True
        )
        has_zero_power = isinstance(node, Call) and node.op == Op.POW and (values == 1).any()
        return (values < 1e3).all() and args_are_valid and not has_zero_power

    for op in itertools.islice(ops, formula_count):
        yield Formula(
            next(filter(is_well_conditioned, (create_tree(3, op) for _ in itertools.count()))),
            SCHEMA,
            "*/ y'\"",
            0,
        )


def create_rule_list():
    """Return rules with every kind of condition, and an input table with missing values."""
    features, counts = SCHEMA.features, (1.0,) * len(NAMES)
    antecedents = [
        [Condition(features[0], 0.3, 0.6), Condition(features[3], at_most=0.5, missing=True)],
        [Condition(features[-1], levels=(0, 3, 4, 7, 20))],
        [Condition(features[4], 0, 0, missing=True)],
        [Condition(features[8], above=0.7), Condition(features[5])],
        [Condition(features[-1], levels=(1,), missing=True)],
        [Condition(features[6], at_most=float(NUMBERS[NAMES[6]][1]))],
        [],
    ]
    rules = tuple(Rule(tuple(conditions), i, counts) for i, conditions in enumerate(antecedents))
    rng = np.random.default_rng(2)
    table = {
        name: np.where(rng.random(ROW_COUNT) < 0.15, None, column) for name, column in TABLE.items()
    }
    return RuleList(rules, np.array(NAMES, object), counts, SCHEMA, "=y"), table


def create_circuit():
    """Return a circuit with every gate, and all of its input rows."""
    rng, names = np.random.default_rng(3), ["*/", "wire", "a b", "a_b", "温度", "bool"]

    def create_prefix(depth):
        if not depth:
            return [int(rng.integers(6))] if rng.random() < 0.9 else [str(rng.integers(2))]
        gate = str(rng.choice(list(GATES)))
        return [
            gate,
            *(token for _ in range(GATES[gate].arity) for token in create_prefix(depth - 1)),
        ]

    formulas = (
        *(tuple(create_prefix(depth)) for depth in (5, 4, 3, 2)),
        (2,),
        ("0",),
        ("xor", 1, 1),
    )
    schema = Schema(tuple(Feature(name, None, 0, 1) for name in names))
    outputs = ("</script>", "压力", "w0_", "end", "a-b", "x'); --", "50%_{x}")
    return Circuit(formulas, schema, outputs, False, True), np.array(
        [*itertools.product([0, 1], repeat=6)]
    )
