"""Parsing of arithmetic, function definitions and templates. The text is never executed."""

import ast
import difflib
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple
from unicodedata import normalize

from bharal.data.table import match_name
from bharal.errors import InputError, make_unknown_name_error
from bharal.expression import tree as trees
from bharal.expression.primitives import OPS_BY_NAME, PRIMITIVES, Op
from bharal.expression.tree import MAX_DEPTH, Expression, Parameter, Variable, call

MAX_TEXT_LENGTH = 100_000
MAX_OPERAND_COUNT = 5_000  # terms in one sum, or factors in one product
MAX_DEFINITION_NODE_COUNT = 120  # of a function or a template
PLACEHOLDER_NAME = "f"  # a template's unknown subexpression
PLACEHOLDER = Variable(-1)

_MAX_EXPANDED_NODE_COUNT = 20_000  # of a call to a user-defined function
_MAX_CHAIN_LENGTH = 64  # operands; a longer sum or product is bisected, to limit the depth
_SIZE_LIMIT_MESSAGE = (
    f"The expression has a sum or product of more than {MAX_OPERAND_COUNT:,} operands, or is "
    f"nested more than {MAX_DEPTH} deep. Put groups of operands in parentheses."
)
_OPERATORS = {ast.Add: Op.ADD, ast.Sub: Op.SUB, ast.Mult: Op.MUL, ast.Div: Op.DIV}
_INVERSES = {Op.ADD: Op.SUB, Op.SUB: Op.ADD, Op.MUL: Op.DIV, Op.DIV: Op.MUL}
_ALIASES = {"ln": Op.LOG, "arcsin": Op.ASIN, "arccos": Op.ACOS, "arctan": Op.ATAN}
_CONSTANTS = {"pi": math.pi, "e": math.e}
_QUOTED_NAME = re.compile(r"`((?:[^`]|``)*)`")
_DEFINITION = re.compile(r"\s*(\w+)\s*\(([\w\s,]+)\)\s*=(.*)", re.DOTALL)


class FunctionDefinition(NamedTuple):
    """A function whose `body` has its arguments as variables, indexed from 0."""

    name: str
    arity: int
    body: Expression

    @classmethod
    def from_op(cls, op: Op) -> FunctionDefinition:
        """Return the definition of the primitive `op`."""
        arity = PRIMITIVES[op].arity
        return cls(op.name.lower(), arity, call(op, *map(Variable, range(arity))))

    def __call__(self, *args: Expression) -> Expression:
        """Return the body with `args` substituted."""
        return trees.replace_variables(self.body, args.__getitem__)


class Template(NamedTuple):
    """A formula with parameters to fit, and optionally an unknown subexpression."""

    expression: Expression  # with NaN parameters, and `PLACEHOLDER` for the unknown subexpression
    placeholder_inputs: tuple[int, ...]  # empty if there is no placeholder


_Definitions = Sequence[FunctionDefinition]

BUILT_IN_FUNCTIONS = {
    name: FunctionDefinition.from_op(op) for name, op in (OPS_BY_NAME | _ALIASES).items()
}


def parse_expression(text: str, names: Sequence[str], functions: _Definitions = ()) -> Expression:
    """Parse `text` over the variables `names`. It may call the user-defined `functions`.

    Both `**` and `^` are powers. A name that is not an identifier goes in backticks.
    """
    return _ExpressionParser(names, functions).parse(text)


def parse_parametric(
    text: str, names: Sequence[str], categories: Mapping[str, int], functions: _Definitions = ()
) -> Expression:
    """Parse `text` such as `V[state]*conc/(K + conc)`, in which each new name is a parameter.

    `categories` maps the name of each categorical feature to its index.
    """
    return _ExpressionParser(names, functions, categories).parse(text)


def parse_template(
    text: str, names: Sequence[str], categories: Mapping[str, int], functions: _Definitions = ()
) -> Template:
    """Parse as `parse_parametric` does, with at most one placeholder, as in `a*t + f(x, y)`."""
    input_sets: set[tuple[int, ...]] = set()

    def on_placeholder(args: list[Expression]) -> Expression:
        input_sets.add(tuple(trees.list_variables(call(Op.ADD, *args))))
        are_columns = all(isinstance(arg, Variable) and arg != PLACEHOLDER for arg in args)
        if len(input_sets) > 1 or not args or not are_columns:
            raise InputError("A template has one unknown part, of columns only, as in f(x, y).")
        return PLACEHOLDER

    parser = _ExpressionParser(names, functions, categories, on_placeholder)
    expression = require_size_limit(parser.parse(text), MAX_DEFINITION_NODE_COUNT, "The template")
    if not parser.parameters and not input_sets:
        raise InputError(f"The template {text!r} has no constant to fit, and no f(...) to find.")
    if not (input_sets or trees.list_variables(expression)):  # as in a*X**b, for a column x
        for name in parser.parameters:
            if match_name(name, names):
                raise make_unknown_name_error("variable", name, names)
    return Template(expression, input_sets.pop() if input_sets else ())


def parse_definition(text: str, functions: _Definitions = ()) -> FunctionDefinition:
    """Parse `text` such as `sigmoid(x) = 1/(1 + exp(-x))`, which may call `functions`."""
    if not (match := _DEFINITION.fullmatch(text)):
        raise InputError(
            f"Cannot read the function {text[:200]!r}. Write it as in g(x) = x*exp(x)."
        )
    name, arguments = match[1], [argument.strip() for argument in match[2].split(",")]
    defined_names = [function.name.lower() for function in functions]
    if name.lower() in {*BUILT_IN_FUNCTIONS, PLACEHOLDER_NAME, *defined_names}:
        raise InputError(f"The name {name!r} is taken. Give your function another.")
    body = parse_expression(match[3], arguments, functions)
    require_size_limit(body, MAX_DEFINITION_NODE_COUNT, f"The function {name!r}")
    if len(trees.list_variables(body)) < len(arguments):
        raise InputError(f"The function {name!r} must use each of its arguments.")
    return FunctionDefinition(name, len(arguments), body)


def require_size_limit(expression: Expression, max_node_count: int, subject: str) -> Expression:
    """Return `expression`, or raise `InputError` about `subject` if it is too large or too deep."""
    if not trees.is_within_limits(expression, max_node_count):
        raise InputError(
            f"{subject} has over {max_node_count:,} nodes, or is nested over {MAX_DEPTH} deep."
        )
    return expression


def _flatten_chain(node: ast.expr, op: Op) -> list[tuple[Op, ast.expr]]:
    """Return the operands of a chain of `op` and its inverse, each with its leading operator."""
    chain = []
    while isinstance(node, ast.BinOp) and _OPERATORS.get(type(node.op)) in (op, _INVERSES[op]):
        chain.append((_OPERATORS[type(node.op)], node.right))
        node = node.left
        if len(chain) >= MAX_OPERAND_COUNT:
            raise InputError(_SIZE_LIMIT_MESSAGE)
    return [(op, node), *reversed(chain)]


@dataclass
class _ExpressionParser:
    names: Sequence[str]
    functions: _Definitions
    categories: Mapping[str, int] | None = None  # None if parameters are not allowed
    on_placeholder: Callable[[list[Expression]], Expression] | None = None
    variables: dict[str, int] = field(default_factory=dict)
    parameters: dict[str, Parameter] = field(default_factory=dict)
    quoted_names: dict[str, str] = field(default_factory=dict)  # by the alias that replaces each

    def parse(self, text: str) -> Expression:
        if len(text) > MAX_TEXT_LENGTH:
            raise InputError(f"The expression is longer than {MAX_TEXT_LENGTH:,} characters.")
        self.variables = {normalize("NFKC", name): i for i, name in enumerate(self.names)}
        source = " ".join(_QUOTED_NAME.sub(self._create_alias, text).split())
        try:
            tree = ast.parse(source.replace("^", "**").replace("\u2212", "-"), mode="eval")
        except (RecursionError, MemoryError) as error:
            raise InputError(_SIZE_LIMIT_MESSAGE) from error
        except (SyntaxError, ValueError) as error:
            raise InputError(
                f"Cannot read the expression {text[:200]!r}: {getattr(error, 'msg', error)}. "
                "Write products with *, as in 5*sin(2*x)."
            ) from error
        return self._build_node(tree.body, 0)

    def _create_alias(self, match: re.Match[str]) -> str:
        alias, name = f"_quoted_{len(self.quoted_names)}_", match[1].replace("``", "`")
        if name in self.names:
            self.variables[alias] = self.names.index(name)
        elif name not in (self.categories or ()):
            raise make_unknown_name_error("variable", name, self.names)
        self.quoted_names[alias] = name
        return alias

    def _build_node(self, node: ast.expr, depth: int) -> Expression:
        if depth > MAX_DEPTH:
            raise InputError(f"The expression is nested more than {MAX_DEPTH} deep.")

        def build_child(child: ast.expr) -> Expression:
            return self._build_node(child, depth + 1)

        match node:
            case ast.Constant(int() | float() as value) if abs(value) < 1e308:
                return float(value)
            case ast.Name(name):
                return self._resolve_name(name)
            case ast.Subscript(ast.Name(name), ast.Name(column)) if self.categories is not None:
                return self._define_parameter(name, self._find_category_index(column))
            case ast.BinOp(ast.Name("e"), ast.Pow(), power) if "e" not in self.variables:
                return call(Op.EXP, build_child(power))
            case ast.UnaryOp(ast.UAdd(), operand):
                return build_child(operand)
            case ast.UnaryOp(ast.USub(), operand):
                child = build_child(operand)
                return -child if isinstance(child, float) else call(Op.NEG, child)
            case ast.BinOp(base, ast.Pow(), power):
                return call(Op.POW, build_child(base), build_child(power))
            case ast.BinOp(_, operator, _) if type(operator) in _OPERATORS:
                return self._build_chain(_flatten_chain(node, _OPERATORS[type(operator)]), depth)
            case ast.Call(ast.Name(name), args, []):
                if name != PLACEHOLDER_NAME or not self.on_placeholder:
                    return self._expand_call(name, [build_child(arg) for arg in args])
                inputs = [self._find_indicator(arg) or build_child(arg) for arg in args]
                return self.on_placeholder(inputs)
        raise InputError(
            f"The expression has something that is not arithmetic at position {node.col_offset + 1}"
            ". Use numbers, variables, + - * / ** and functions such as sin(x)."
        )

    def _build_chain(self, chain: list[tuple[Op, ast.expr]], depth: int) -> Expression:
        """Return the sum or product of `chain`, whose first operator is ignored."""
        if len(chain) == 1 or depth > MAX_DEPTH:  # which `_build_node` rejects
            return self._build_node(chain[0][1], depth)
        split = len(chain) - 1 if len(chain) <= _MAX_CHAIN_LENGTH else len(chain) // 2
        op, left, right = chain[split][0], chain[:split], chain[split:]
        if op in (Op.SUB, Op.DIV):  # a - b + c is a - (b - c)
            right = [(_INVERSES[operator], operand) for operator, operand in right]
        return call(op, self._build_chain(left, depth + 1), self._build_chain(right, depth + 1))

    def _resolve_name(self, name: str) -> Expression:
        if name in self.variables:
            return Variable(self.variables[name])
        if name == "pi" or (name == "e" and self.categories is None):
            return _CONSTANTS[name]
        if (column := self.quoted_names.get(name, name)) in (self.categories or ()):
            raise InputError(
                f"{column!r} is a category. Let a constant vary with it, as in a[{column}]."
            )
        # A parameter V may coexist with a column v, but `Conc` is a misspelling of `conc`.
        columns = [column.casefold() for column in self.names if len(column) > 3]
        if self.categories is None or difflib.get_close_matches(name.casefold(), columns, 1, 0.85):
            raise make_unknown_name_error("variable", name, self.names)
        return self._define_parameter(name, None)

    def _find_indicator(self, node: ast.expr) -> Variable | None:
        """Return the first indicator input of the categorical feature that `node` names, if any."""
        column = self.quoted_names.get(alias := getattr(node, "id", ""), alias)
        indices = (i for i, name in enumerate(self.names) if name.startswith(f"{column}="))
        return Variable(next(indices)) if column in (self.categories or ()) else None

    def _find_category_index(self, name: str) -> int:
        indices = {normalize("NFKC", key): i for key, i in (self.categories or {}).items()}
        if (column := normalize("NFKC", self.quoted_names.get(name, name))) in indices:
            return indices[column]
        if indices and column not in self.names:
            raise make_unknown_name_error("category", column, indices)
        raise InputError(
            f"A constant can vary only with a category, and {column!r} is not one. If its numbers "
            "are only names, list it under `categorical`."
        )

    def _define_parameter(self, name: str, category_index: int | None) -> Expression:
        if name in self.variables or name in self.quoted_names:
            column = self.quoted_names.get(name, name)
            raise InputError(f"{column!r} is a column, so it is no constant.")
        parameter = self.parameters.setdefault(name, Parameter(name, math.nan, category_index))
        if parameter.by != category_index:
            raise InputError(f"The constant {name!r} must vary in the same way wherever it occurs.")
        return parameter

    def _expand_call(self, name: str, args: list[Expression]) -> Expression:
        defined = {function.name: function for function in self.functions}
        if (function := defined.get(name) or BUILT_IN_FUNCTIONS.get(name.lower())) is None:
            raise make_unknown_name_error("function", name, [*OPS_BY_NAME, *defined])
        if len(args) != (arity := function.arity):
            raise InputError(f"{name} takes {arity} argument(s), but was given {len(args)}.")
        if name not in defined:
            return function(*args)
        return require_size_limit(function(*args), _MAX_EXPANDED_NODE_COUNT, f"The call of {name}")
