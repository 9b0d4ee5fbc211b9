"""Whatever a parser is given, the outcome is a result that works, or an `InputError`."""

import contextlib
import gzip
import json
import os
import shutil
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import jobs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bharal
from bharal import InputError, gep
from bharal.cli.formula.options import ConstraintOptions
from bharal.cli.formula.settings import parse_constraint_options
from bharal.cli.optimize.formulation import ProblemFormulation
from bharal.cli.optimize.variables import DecisionVariables
from bharal.data.schema import Feature, Schema
from bharal.data.table import Table, Text
from bharal.export import LANGUAGES
from bharal.expression import tree as trees
from bharal.expression.parser import parse_definition, parse_expression, parse_template
from bharal.expression.printer import format_expression
from bharal.formula.options import ModelOptions, parse_model_spec
from bharal.io.reader import read_sheet
from bharal.io.source import ReadOptions
from bharal.io.truth_tables import ColumnSelection, read_truth_table
from bharal.models.logic.parser import parse_circuit
from bharal.runtime.checkpoint import compute_digest

FIXTURES = Path(__file__).parent / "fixtures"

fuzz = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 150)))
fuzz_briefly = settings(fuzz, max_examples=fuzz.max_examples // 5)
allow_input_error = contextlib.suppress(InputError)


@pytest.fixture
def write_file(tmp_path):
    def write(content, name="file"):
        (tmp_path / name).write_bytes(
            content if isinstance(content, bytes) else content.encode(errors="replace")
        )
        return tmp_path / name

    return write


def generate_token_strings(*tokens):
    return st.lists(st.sampled_from(tokens) | st.text(max_size=2), max_size=25).map("".join)


@st.composite
def draw_edited_text(draw, text, tokens):
    """Draw a valid `text` with a few spans replaced by `tokens`."""
    for _ in range(draw(st.integers(1, 4))):
        offset = draw(st.integers(0, len(text)))
        text = (
            text[:offset]
            + draw(st.sampled_from(["", *tokens]))
            + text[offset + draw(st.integers(0, 4)) :]
        )
    return text


ARITHMETIC = [
    *"xyk+-*/^(),`= ",
    "**",
    "f(",
    "g(",
    "sin(",
    "max(",
    "1",
    "1e999",
    "2j",
    "pi",
    "True",
    "`a b`",
    "\0",
]


@fuzz
@given(
    generate_token_strings(*ARITHMETIC)
    | draw_edited_text("k*g(x) + f(y, `a b`)/max(x, -2.5)", ARITHMETIC)
)
def test_expressions(text):
    names, functions = ["x", "y", "a b"], [parse_definition("g(u) = u*u")]
    with allow_input_error:
        tree = parse_expression(text.replace("k", "x"), names[:2], functions)
        assert trees.count_nodes(
            parse_expression(format_expression(tree, names.__getitem__), names)
        ) == trees.count_nodes(tree)
    with allow_input_error:
        template = parse_template(text, names, {"state": 3}, functions)
        assert {*trees.list_variables(template.expression), *template.placeholder_inputs} <= {
            -1,
            0,
            1,
            2,
        }
    with allow_input_error:
        assert parse_definition(f"h(x, y) = {text}", functions).arity == 2


SCHEMA = Schema(
    (Feature("x", None, 0, 9), Feature("s", ("p", "q")), Feature("a b", ("0", "1"), 0, 1))
)
BY_LEVEL = [*ARITHMETIC, *"[]se.", "[s]", "[`a b`]", "[x]", "[0]", "`s=q`", "a[", "[:]"]


@fuzz
@given(
    draw_edited_text("V[s]*x/(K[`a b`] + x) + e**-x*f(x, s)", BY_LEVEL)
    | generate_token_strings(*BY_LEVEL)
)
def test_constants_by_level(text):
    for setting in ({"template": text}, {"guesses": [text.partition("*f(")[0]]}):
        with allow_input_error:
            spec = parse_model_spec(ModelOptions(**setting), SCHEMA)
            expression = spec.template.expression if spec.template else spec.guesses[0]
            assert {parameter.by for parameter in trees.list_parameters(expression)} <= {None, 1, 2}
            assert all(
                parameter.name.isidentifier() for parameter in trees.list_parameters(expression)
            )


NUMBERS = [*"xsy=:,-. 09", "nan", "inf", "1e999", "1e308", "²", "٣"]


@fuzz
@given(
    st.fixed_dictionaries(
        {"through": draw_edited_text("x=0:5", NUMBERS).map(lambda text: [text, "x=1:6"])}
    )
    | st.fixed_dictionaries({"bounds": draw_edited_text("0:9", NUMBERS)})
    | st.fixed_dictionaries(
        {"ranges": draw_edited_text("x=-1:20", NUMBERS).map(lambda text: [text])}
    )
)
def test_shape_constraints(options):
    data = SimpleNamespace(columns=["x", "s", "y"], features=["x", "s"])
    with allow_input_error:
        spec = parse_model_spec(
            ModelOptions(**parse_constraint_options(ConstraintOptions(**options), data)), SCHEMA
        )
        assert spec.constraints.low < spec.constraints.high
        assert np.isfinite([value for _, value in spec.iter_required_values()]).all()


COMPARISONS = [*ARITHMETIC, *"<>!ab≤", "<=", "==", "abs(", "kind"]
RANGES = [*NUMBERS, *"ab", "log", "int", " if ", "kind", "9" * 30, "1e-320"]


@fuzz
@given(
    st.fixed_dictionaries({"constraint": draw_edited_text("0 <= abs(x - a)*y <= 2", COMPARISONS)})
    | st.fixed_dictionaries({"mixture": draw_edited_text("a,b", RANGES)})
    | st.fixed_dictionaries({"var": draw_edited_text("y=1:9:0.5 if kind=p,2", RANGES)})
    | st.fixed_dictionaries({"var": draw_edited_text("y=1:99:int:log", RANGES)})
    | st.fixed_dictionaries({"start": draw_edited_text("x=1,y=2,kind=p,a=0.5,b=0.5", RANGES)})
)
def test_variables_and_constraints(edit):
    texts = {"constraint": "x <= 1", "mixture": "a,b", "var": "y=1:9"} | edit
    with allow_input_error:
        variables = DecisionVariables(["x=0:9", "kind=p,2", texts["var"]], [texts["mixture"]])
        formulation = ProblemFormulation(variables, [("x", 1.0)], [texts["constraint"]], None)
        start = variables.parse_start_points([texts["start"]] if "start" in texts else [])
        candidate = bharal.Optimizer(variables.space, start=start, max_evaluations=10**4).ask()[0]
        assert len(formulation.evaluate_inequalities(candidate)) == len(
            formulation.variable_constraints[0]
        )


LOGIC = [*"abst01&|^~!(),;=`\n ", "not ", "if(", "xor", "nand(", "true", "¬", "``"]


@fuzz
@given(
    generate_token_strings(*LOGIC)
    | draw_edited_text("t = a ^ `b c`; s = if(t, ~a, 1)\n  | not (a && t)", LOGIC)
)
def test_logic(text):
    with allow_input_error:
        circuit = parse_circuit(text)
        names = circuit.ports[: len(circuit.schema.features)]
        rows = dict(
            zip(names, np.random.default_rng(0).integers(2, size=(len(names), 16)), strict=True)
        )
        if circuit.features:
            again = parse_circuit(str(circuit), circuit.outputs)
            assert again.predict(rows).tolist() == circuit.predict(rows).tolist()


@fuzz
@given(draw_edited_text("+Q*ababab-/abaabba", [*"ab+-Q?0 ", "é"]))
def test_karva(text):
    language = gep.Language("+-*/Q", "ab", head=4, genes=2)
    with allow_input_error:
        assert str(gep.Program.from_karva(language, text)) == "".join(text.split())


PLA = ".i 3\n.o 2\n.ilb a b c\n.ob y z\n.type fr\n01- 10\n1-1 0-\n000 ~1\n.e\n"


@fuzz
@given(
    st.tuples(
        st.just("t.pla"),
        draw_edited_text(PLA, [*"01-~2 \n#|²", ".i", ".o", ".type f", "99", "-1", "a"]),
    )
    | st.tuples(st.just("t.truth"), draw_edited_text("0110\n1000\n", [*"01 \n2", "0101"]))
    | st.tuples(
        st.just("t.csv"), draw_edited_text("a,b,y\n0,0,1\n0,1,-\n1,x,0\n", [*'01,;\n-" ', "y"])
    )
)
def test_truth_tables(write_file, case):
    with allow_input_error:
        inputs, outputs = read_truth_table(
            write_file(case[1], case[0]), ColumnSelection(), print, ReadOptions()
        )
        assert inputs.rows == outputs.rows


ARFF = (
    "@relation r\n@attribute a real\n@attribute 'b c' {x,'y z'}\n"
    "@attribute d date \"dd/MM/yy 'at' HH\"\n@attribute s string\n@data\n"
    "1,x,'05/01/24 at 10',s,{2}\n{0 2, 1 'y z'} % a remark\n"
)
TABLES = [
    ARFF,
    "Title\n\nt;p;share;cost\n[s];[kPa];;\n1;47 C;5,5%;1.200,50 €\n2;<3;7%;(3,20)\nTotal;;;4\n",
    'when,a,kind,y\n2024-01-05,1.5,"p, q",3\n2024-02-05,NA,r,4\n2024-03-05,2,r,5\n'
    "2024-03-06,2,r,6\n",
    "a  b\n1  2,5\n3  4,5\n",
    "@relation r\n@attribute a real\n@attribute b {x,y}\n@data\n1,x\n?,y\n",
]


@settings(fuzz, max_examples=fuzz.max_examples * 2 // 3)
@given(
    st.sampled_from(TABLES).flatmap(
        lambda text: draw_edited_text(
            text, [*",;\t\n\"' #{}%1x*^$", "Total", "```", "sep=", ",,,", "?", "\\"]
        )
    )
)
def test_tables(write_file, text):
    with allow_input_error:
        sheet = read_sheet(write_file(text), print, ReadOptions())
        table = sheet.read_table(sheet.column_names)
        assert all(len(column) == table.rows for column in table.columns.values())
        assert all(
            len(sheet.read_numbers(name))
            for name in filter(sheet.contains_dates, sheet.column_names)
        )


INVALID_VALUES = st.sampled_from(
    [
        None,
        True,
        -1,
        0,
        1,
        2,
        10**400,
        0.5,
        1e308,
        "\ud800",
        "",
        "x",
        "0",
        "add",
        "not",
        [],
        [0],
        [[]],
        {},
        {"input": 0},
    ]
)


@st.composite
def draw_corrupted_document(draw, document):
    """A JSON document with one value, at any depth, replaced or removed."""
    if not isinstance(document, dict | list) or not document or draw(st.integers(0, 11)) == 11:
        return draw(INVALID_VALUES)
    copy = document.copy()
    key = draw(st.sampled_from(list(copy) if isinstance(copy, dict) else range(len(copy))))
    copy[key] = draw(draw_corrupted_document(copy[key]))
    if draw(st.integers(0, 9)) == 9:
        del copy[key]
    return copy


@fuzz
@given(
    st.sampled_from(
        [json.loads(path.read_text()) for path in sorted(FIXTURES.glob("*.json"))]
    ).flatmap(draw_corrupted_document)
)
def test_model_files(write_file, document):
    with allow_input_error:
        model = bharal.load(write_file(json.dumps(document)))
        call_all_methods(model, write_file(""))


def call_all_methods(model, path):
    """Call every public method of the loaded `model`."""
    codes = np.zeros(3, np.int32)
    columns = {
        feature.name: Text(codes, feature.levels[:1]) if feature.levels else np.array([0.0, 1, 1])
        for feature in model.schema.features
    }
    table = Table(columns | {"t": np.arange(3.0)}, 3)
    assert str(model)
    assert model.typeset() if isinstance(model, bharal.System) else model._repr_html_()
    for method in ("predict", "predict_proba", "predict_interval", "explain"):
        with allow_input_error:
            assert not hasattr(model, method) or np.shape(getattr(model, method)(table))
    for language in dict.fromkeys(sum(LANGUAGES.values(), ())):
        with allow_input_error:
            assert model.export(language)
    model.save(path)
    assert str(bharal.load(path)) == str(model)


def test_an_interval_outside_the_domain_is_nan_without_a_warning():
    low, high = bharal.load(FIXTURES / "formula-v2.json").predict_interval(
        {"x": [2, -2], "s": ["p", "p"], "d": [0, 0]}
    )
    assert np.isnan([low, high]).tolist() == [[False, True]] * 2


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*-v2.json")), ids=lambda path: path.stem)
def test_version2_model_of_each_kind_opens(path, write_file):
    call_all_methods(bharal.load(path), write_file(""))


@pytest.mark.filterwarnings("ignore:Resuming")
@fuzz_briefly
@given(
    draw_corrupted_document(
        json.loads(gzip.decompress((FIXTURES / "rules-v1.checkpoint").read_bytes()))
    )
)
def test_checkpoints(write_file, document):
    path = write_file(gzip.compress(json.dumps(document).encode()))
    with allow_input_error:
        assert jobs.run_rules(checkpoint=path) == jobs.run_rules(
            checkpoint=shutil.copy(FIXTURES / "rules-v1.checkpoint", path)
        )


@pytest.fixture(scope="module")
def checkpoint_document(tmp_path_factory):
    path = tmp_path_factory.mktemp("kept") / "run"
    run_small_rules(path)
    return json.loads(gzip.decompress(path.read_bytes()))


def run_small_rules(path):
    model = bharal.RuleClassifier(max_evaluations=300, checkpoint=path)
    return model.fit(jobs.X[:40], jobs.X[:40, 0] > 2).predict(jobs.X)


@pytest.mark.filterwarnings("ignore:Resuming")
@fuzz_briefly
@given(st.data())
def test_corrupted_portable_tier_with_valid_checksum(checkpoint_document, write_file, data):
    portable = data.draw(draw_corrupted_document(checkpoint_document["runs"][""]["lasting"]))
    runs = {"": {"lasting": portable, "revision": 0, "state": {}}}
    document = checkpoint_document | {"runs": runs, "checksum": compute_digest(json.dumps(runs))}
    with allow_input_error:
        assert len(
            run_small_rules(write_file(gzip.compress(json.dumps(document).encode())))
        ) == len(jobs.X)


def fit(**settings):
    return bharal.SymbolicRegressor(**settings).fit([[1], [2], [3]], [1, 2, 4])


def make_sparse_arff(attribute_count, row_count):
    header = "".join(f"@attribute a{n} real\n" for n in range(attribute_count))
    return f"@relation r\n{header}@data\n" + "{}\n" * row_count


def create_sparse_file(path, size):
    with path.open("wb") as file:
        file.truncate(size)
    return path


@pytest.mark.parametrize(
    "attempt",
    [
        lambda write_file: parse_expression("(" * 9000 + "1" + ")" * 9000, []),
        lambda write_file: parse_expression("-" * 9000 + "1", []),
        lambda write_file: parse_expression("1+" * 10**6 + "1", []),
        lambda write_file: fit(functions=["g(x) = x*x*x*x"], guesses=["g(" * 30 + "x0" + ")" * 30]),
        lambda write_file: fit(
            functions=["g(x) = " + "-" * 100 + "x"], guesses=["g(" * 30 + "x0" + ")" * 30]
        ),
        lambda write_file: fit(template="+".join(f"k{n}*x0" for n in range(99))),
        lambda write_file: fit(islands=10**9),
        lambda write_file: fit(guesses=["x0"] * 10**5),
        lambda write_file: fit(through=[({"x0": n}, n) for n in range(10**4)]),
        lambda write_file: ProblemFormulation(
            DecisionVariables(["x=0:1"], []), [], ["x<=" * 10**5 + "1"], None
        ),
        lambda write_file: ProblemFormulation(
            DecisionVariables(["x=1," + "9" * 400], []), [("x", 1.0)], [], None
        ),
        lambda write_file: DecisionVariables([], ["a,b"]).parse_start_points(["a=inf,b=-inf"]),
        lambda write_file: parse_circuit("~" * 9000 + "a"),
        lambda write_file: parse_circuit("&".join(f"a{n}" for n in range(40))),
        lambda write_file: read_sheet(
            write_file(make_sparse_arff(25_000, 1)), print, ReadOptions()
        ),
        lambda write_file: read_sheet(
            write_file(make_sparse_arff(1000, 10**5)), print, ReadOptions()
        ),
        lambda write_file: read_sheet(
            write_file(ARFF + "1,x,?,s,{" + "9" * 400 + "}"), print, ReadOptions()
        ),
        lambda write_file: bharal.minimize(sum, bharal.Bits(10**12)),
        lambda write_file: bharal.minimize(sum, bharal.Bits(9), batch_size=10**12),
        lambda write_file: bharal.load(write_file("[" * 10**6)),
        lambda write_file: bharal.load(create_sparse_file(write_file(""), 2**33)),
        lambda write_file: read_sheet(
            create_sparse_file(write_file(""), 2**33), print, ReadOptions()
        ),
        lambda write_file: read_sheet(
            write_file("a," * 10**5 + "\n" + "1," * 10**5), print, ReadOptions()
        ),
        lambda write_file: read_truth_table(
            write_file(".i 99\n.o 1\n" + "-" * 99 + " 1\n"), ColumnSelection(), print, ReadOptions()
        ),
        lambda write_file: read_truth_table(
            write_file(".i 99\n.o 1\n.type fr\n" + "-" * 99 + " 1\n"),
            ColumnSelection(),
            print,
            ReadOptions(),
        ),
        lambda write_file: jobs.run_optimum(
            checkpoint=write_file(gzip.compress(bytes(10**7)) * 300)
        ),
    ],
)
def test_input_past_a_limit_is_refused_in_little_memory(attempt, write_file):
    fit(max_evaluations=1)
    tracemalloc.start()
    try:
        with pytest.raises(InputError):
            attempt(write_file)
        assert tracemalloc.get_traced_memory()[1] < 100 * 2**20
    finally:
        tracemalloc.stop()
