"""The objectives and constraints of an optimization, as expressions of variables and outputs."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from bharal.cli.optimize.variables import DecisionVariables
from bharal.data.table import Floats
from bharal.errors import InputError
from bharal.expression.parser import MAX_TEXT_LENGTH, parse_expression
from bharal.expression.primitives import PRIMITIVES, Op
from bharal.expression.tree import Expression, evaluate, fold, list_variables
from bharal.optimize.spaces import Choice, Subset

# The value of a strict inequality whose sides are equal: a violation, but smaller than any other.
STRICT_VIOLATION = float(np.finfo(np.float64).tiny)
_EPSILON = np.finfo(np.float64).eps
_MAX_EXACT_INTEGER = 2.0**53
# A possible output name: an identifier that is not called, or any text in backticks.
_IDENTIFIER = re.compile(r"`((?:[^`]|``)*)`|(?<![\w.])([^\W\d]\w*)\b(?!\s*\()")
_ABS_CALL = re.compile(r"\s*abs\s*\((.*)\)\s*", re.DOTALL | re.IGNORECASE)

type Bindings = Mapping[str, Any]  # by name: the values of one candidate, or columns of them
type _Bounded = tuple[Any, Any]  # a value, and a bound on its absolute error


class Difference(NamedTuple):
    """The expression `left - right`, with the `text` that the user wrote."""

    text: str
    left: Expression
    right: Expression = 0.0
    is_strict: bool = False  # whether it must be < 0


class ConstraintLists(NamedTuple):
    """Differences that must be at most 0, and differences that must equal 0."""

    inequalities: list[Difference]
    equalities: list[Difference]


class ProblemFormulation:
    """Parsed `objectives` (text and sign: 1 to minimize, -1 to maximize) and `constraints`.

    `outputs` are the declared output names of the external program, or None if there is none.
    `variable_constraints` use no output, so they are checked before the program runs.
    """

    def __init__(
        self,
        variables: DecisionVariables,
        objectives: list[tuple[str, float]],
        constraints: list[str],
        outputs: list[str] | None,
    ) -> None:
        self.variables = variables
        self.names = [*variables.names, *(outputs or [])]
        constraints = [*variables.mixture_constraints, *constraints]
        objective_texts = [text for text, _ in objectives]
        if outputs == []:  # the program's last line will name its outputs
            for text in (*objective_texts, *constraints):
                for quoted, word in _IDENTIFIER.findall(text):
                    if (name := word or quoted.replace("``", "`")) not in (*self.names, "pi", "e"):
                        self.names.append(name)
        self.objectives = [Difference(text.strip(), self._parse(text)) for text in objective_texts]
        self.objective_names = tuple(objective.text for objective in self.objectives)
        self.signs = np.array([sign for _, sign in objectives])
        parsed = self._parse_constraints(constraints)
        self.variable_constraints = ConstraintLists([], [])
        self.output_constraints = ConstraintLists([], [])
        for kind, differences in enumerate(parsed):
            for difference in differences:
                has_outputs = self.list_outputs([difference])
                group = self.output_constraints if has_outputs else self.variable_constraints
                group[kind].append(difference)
        differences = [*self.objectives, *parsed.inequalities, *parsed.equalities]
        self.used_names = {name for item in differences for name in self._list_names(item)}
        self._require_numeric_choices()
        for name in variables.names:
            is_subset = isinstance(variables.get_space(name), Subset)
            if is_subset and (outputs is None or name in self.used_names):
                raise InputError(
                    f"{name} is a subset, which no expression can use. Pass it to a program, as "
                    f"{{{name}}} in --command."
                )

    @property
    def all_constraints(self) -> ConstraintLists:
        """The constraints in the order of a result's columns: those on variables come first."""
        pairs = zip(self.variable_constraints, self.output_constraints, strict=True)
        return ConstraintLists(*(first + second for first, second in pairs))

    def list_outputs(self, differences: list[Difference]) -> list[str]:
        """Return the names of the program outputs that `differences` use."""
        names = (name for difference in differences for name in self._list_names(difference))
        return [name for name in dict.fromkeys(names) if name not in self.variables.names]

    def evaluate_objectives(self, candidates: Bindings) -> Floats:
        """Return the objectives of `candidates`, each in the direction of the first."""
        bindings = self.variables.expand_mixtures(candidates)
        return self.align_signs(self._evaluate(self.objectives, bindings))

    def evaluate_inequalities(self, candidates: Bindings) -> Floats:
        """Return the values for `candidates` of the inequalities that use no output."""
        bindings = self.variables.expand_mixtures(candidates)
        return self.evaluate_constraints(self.variable_constraints.inequalities, bindings, -np.inf)

    def evaluate_equalities(self, candidates: Bindings) -> Floats:
        """Return the values for `candidates` of the equalities that use no output."""
        bindings = self.variables.expand_mixtures(candidates)
        return self.evaluate_constraints(self.variable_constraints.equalities, bindings, 0.0)

    def evaluate_constraints(
        self, constraints: list[Difference], bindings: Bindings, inactive_value: float
    ) -> Floats:
        """Return a column per constraint, with `inactive_value` where a variable is inactive."""
        values = self._evaluate(constraints, bindings, are_constraints=True)
        for index, constraint in enumerate(constraints if self.variables.parents else ()):
            for name in self._list_names(constraint):
                is_active = self.variables.is_active(name, bindings)
                values[..., index] = np.where(is_active, values[..., index], inactive_value)
        return values

    def align_signs(self, values: Any) -> Any:
        """Negate the `values` of objectives that oppose the first. This is its own inverse."""
        return values * self.signs * self.signs[0] if len(self.signs) > 1 else values

    def _evaluate(
        self, differences: list[Difference], bindings: Bindings, are_constraints: bool = False
    ) -> Floats:
        """Return a column per difference. An inactive variable counts as 0."""
        values = np.empty((*np.shape(bindings[self.variables.names[0]]), len(differences)))
        with np.errstate(all="ignore"):
            for index, difference in enumerate(differences):
                _, left, right, is_strict = difference
                used = (*list_variables(left), *list_variables(right))
                columns = {key: self._read_column(self.names[key], bindings) for key in used}
                # A continuous variable can move inside the boundary, so it needs no tolerance.
                if is_strict or (are_constraints and not self._is_continuous(difference)):
                    value = _subtract_within_rounding(left, right, columns)
                else:
                    value = evaluate(left, columns) - evaluate(right, columns)
                values[..., index] = np.where(is_strict & (value == 0), STRICT_VIOLATION, value)
        return values

    def _read_column(self, name: str, bindings: Bindings) -> Any:
        values = np.asarray(bindings.get(name, 0), np.float64)
        if self.variables.parents:
            return np.where(self.variables.is_active(name, bindings), values, 0)
        return values

    def _list_names(self, difference: Difference) -> list[str]:
        sides = difference.left, difference.right
        return [self.names[index] for side in sides for index in list_variables(side)]

    def _is_continuous(self, difference: Difference) -> bool:
        spaces = map(self.variables.get_space, self._list_names(difference))
        return any(space and space.continuous and space.count() > 1 for space in spaces)

    def _parse(self, text: str) -> Expression:
        return parse_expression(text, self.names)

    def _parse_constraints(self, texts: list[str]) -> ConstraintLists:
        """Parse comparisons. `abs(h) <= 0` is an equality, as are two opposite inequalities."""
        inequalities, equalities = constraints = ConstraintLists([], [])
        for text in texts:
            if len(text) > MAX_TEXT_LENGTH:
                raise InputError(f"A constraint may have at most {MAX_TEXT_LENGTH:,} characters.")
            tokens = re.split(r"(<=?|>=?|==?)", text.replace("≤", "<=").replace("≥", ">="))
            if len(tokens) < 3 or "!=" in text:
                raise InputError(
                    "A constraint needs <=, >= or ==, or a strict < or >, as in 'x + y <= 1', "
                    f"but is {text!r}."
                )
            for left, operator, right in zip(tokens[::2], tokens[1::2], tokens[2::2], strict=False):
                label = f"{left.strip()} {operator} {right.strip()}"
                left, right = (right, left) if operator[0] == ">" else (left, right)
                is_strict = operator in ("<", ">")
                new = Difference(label, self._parse(left), self._parse(right), is_strict)
                opposites = [old for old in inequalities if old[1:] == (new.right, new.left, False)]
                if operator[0] == "=":
                    equalities.append(new)
                elif new.is_strict:
                    inequalities.append(new)
                elif new.right == 0 and (argument := self._parse_abs_argument(left)) is not None:
                    equalities.append(Difference(label, argument))
                elif opposites:
                    inequalities.remove(opposites[0])
                    equalities.append(new._replace(text=f"{opposites[0].text} and {label}"))
                else:
                    inequalities.append(new)
        return constraints

    def _parse_abs_argument(self, text: str) -> Expression | None:
        try:
            return self._parse(match[1]) if (match := _ABS_CALL.fullmatch(text)) else None
        except InputError:  # as in abs(a) - abs(b)
            return None

    def _require_numeric_choices(self) -> None:
        for name in sorted(self.used_names):
            if isinstance(choice := self.variables.get_space(name), Choice):
                try:
                    np.array(choice.options, np.float64)
                except ValueError, OverflowError:
                    message = f"{name} is used in arithmetic, but is not a number."
                    raise InputError(message) from None


def _subtract_within_rounding(left: Expression, right: Expression, columns: dict[int, Any]) -> Any:
    """Return `left - right`, with 0 where rounding error alone can account for the difference."""
    (left_value, left_error), (right_value, right_error) = (
        fold(side, _bound_input, lambda index: _bound_input(columns[index]), _bound_call)
        for side in (left, right)
    )
    difference, error = left_value - right_value, left_error + right_error
    return np.where((np.abs(difference) <= error) & np.isfinite(error), 0.0, difference)


def _bound_input(value: Any) -> _Bounded:
    """Bound the error of rounding a decimal to float64. An integer up to 2**53 is exact."""
    value = np.asarray(value, np.float64)
    is_exact = (value == np.rint(value)) & (np.abs(value) <= _MAX_EXACT_INTEGER)
    return value, np.where(is_exact, 0.0, _EPSILON * np.abs(value))


def _bound_call(op: Op, arguments: list[_Bounded]) -> _Bounded:
    """Propagate the errors of `arguments` to first order, and add the result's rounding error."""
    primitive, values = PRIMITIVES[op], [value for value, _ in arguments]
    result, total_error = _bound_input(primitive.numpy(*values))
    for derivative, (_, error) in zip(primitive.derivatives, arguments, strict=True):
        propagated = np.abs(derivative(values[0], values[-1], result)) * error
        total_error = total_error + np.where(np.isfinite(propagated), propagated, 0.0)
    return result, total_error
