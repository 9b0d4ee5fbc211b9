"""The model that the formula search returns."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bharal.data.schema import (
    Feature,
    Input,
    Schema,
    build_interpolation_vertices,
    encode_inputs,
    read_level_codes,
)
from bharal.data.table import Floats, Table
from bharal.errors import InputError, make_unknown_name_error, warn_about_data
from bharal.expression import tree as trees
from bharal.expression.printer import format_with_names, quote_name
from bharal.expression.tree import Expression, Parameter, Variable
from bharal.models import storage
from bharal.models.formula import inversion, uncertainty
from bharal.models.formula.estimates import Estimates
from bharal.models.formula.inversion import Indices, InversePrediction
from bharal.models.formula.noise import NoiseModel
from bharal.models.formula.quantities import Quantity, compute_critical_value
lazy from bharal import export

ORIGINS = ("search", "guess", "template")
TIE_THRESHOLD = 2.3  # nats: odds of ten to one

_STATISTIC_KEYS = ("score", "behind", "evidence", "loo_error")


class Lookup(NamedTuple):
    """A constant that varies by the level of a categorical `feature`, treated as an input."""

    feature: Feature
    constant: str
    values: tuple[float, ...]
    typical: float

    @property
    def name(self) -> str:
        """The printed name, such as `V[state]`."""
        return f"{self.constant}[{quote_name(self.feature.name)}]"


@dataclass(frozen=True)
class Tie:
    """Other formulas that the data support about as well, and where to measure to discriminate."""

    rivals: tuple[Formula, ...]  # the most probable first
    place: dict[str, float | str]  # the inputs at which to measure
    values: tuple[float, ...]  # the predictions at `place`: the formula's, and then each rival's
    beyond: bool  # whether `place` lies outside the training ranges
    separation: float  # the largest difference there, in standard deviations of one measurement

    def __str__(self) -> str:
        return "\n".join(self.lines())

    def lines(self) -> list[str]:
        """Return an introduction, a line for each rival, and the measurement to make."""
        is_plural = len(self.rivals) > 1
        inputs = ", ".join(
            f"{name} = {value if isinstance(value, str) else format(value, '.12g')}"
            for name, value in self.place.items()
        )
        prediction, *rival_predictions = _format_distinct_values(self.values)
        repetition = " several times" * (self.separation < uncertainty.DECISIVE_SEPARATION)
        subject = "These fit" if is_plural else "This fits"
        return [
            f"The rows do not settle the form. {subject} about as well:",
            *(f"  {rival.symbolic}" for rival in self.rivals),
            f"To tell them apart, measure{repetition} at {inputs}"
            f"{', beyond the data' * self.beyond}. There the chosen formula gives {prediction}, "
            f"and the other{'s' * is_plural} {' and '.join(rival_predictions)}.",
        ]

    def to_document(self) -> dict[str, Any]:
        """Return the fields as JSON."""
        rivals = [{"symbolic": rival.symbolic, "behind": rival.behind} for rival in self.rivals]
        return vars(self) | {"rivals": rivals, "values": list(self.values)}


def _make_metadata_field(default: Any = None) -> Any:
    return field(default=default, compare=False)


@dataclass(frozen=True, repr=False)
class Formula:
    """A formula that predicts a column. It computes exactly what it prints."""

    form: Expression  # with its fitted constants as parameters
    schema: Schema
    target: str
    rmse: float  # on the training rows
    others: tuple[Formula, ...] = field(default=(), compare=False)  # the rest of its Pareto front
    estimates: Estimates | None = field(default=None, compare=False)
    _: KW_ONLY
    likelihood: NoiseModel | None = field(default=None, compare=False)
    score: float | None = _make_metadata_field()  # its description length, in nats
    behind: float | None = _make_metadata_field()  # `score` minus the best formula's
    evidence: float | None = _make_metadata_field()  # its probability among the formulas found
    loo_error: float | None = _make_metadata_field()  # the leave-one-out RMSE
    origin: str = _make_metadata_field("search")
    singularities: tuple[str, ...] = _make_metadata_field(())  # such as poles, within the ranges
    outlier_indices: tuple[int, ...] = _make_metadata_field(())  # training rows that were left out
    rivals: tuple[Formula, ...] = _make_metadata_field(())  # itself and close seconds, unrounded

    def __str__(self) -> str:
        return self.text()

    def __repr__(self) -> str:
        return f"Formula({quote_name(self.target)} = {self})"

    def text(self, typical: bool = False) -> str:
        """Return the printed formula. With `typical`, each lookup is times its typical value."""
        names = [quote_name(source.name) for source in self.schema.inputs]
        names += [f"({x.typical!r}*{x.name})" if typical else x.name for x in self.lookups]
        return format_with_names(self.expression, names)

    @cached_property
    def symbolic(self) -> str:
        """The formula with its constants by name. `estimates` has their values."""
        names, features = [quote_name(x.name) for x in self.schema.inputs], self.schema.features

        def convert_to_variable(node: Parameter) -> Expression:
            subscript = "" if node.by is None else f"[{quote_name(features[node.by].name)}]"
            names.append(node.name + subscript)
            return Variable(len(names) - 1)

        return format_with_names(trees.replace_parameters(self.form, convert_to_variable), names)

    @cached_property
    def lookups(self) -> tuple[Lookup, ...]:
        """The constants that vary by level, from left to right."""
        return tuple(
            Lookup(self.schema.features[node.by], node.name, node.levels, node.value)
            for node in trees.list_parameters(self.form)
            if node.by is not None
        )

    @property
    def inputs(self) -> tuple[Input | Lookup, ...]:
        """The input or lookup for each variable index of `expression`."""
        return (*self.schema.inputs, *self.lookups)

    @cached_property
    def expression(self) -> Expression:
        """The printed tree, of numeric literals and of variables that index `inputs`."""
        indices = {x.constant: i for i, x in enumerate(self.lookups, len(self.schema.inputs))}
        tree = trees.replace_parameters(
            self.form, lambda node: node.value if node.by is None else Variable(indices[node.name])
        )
        return trees.normalize_signs(tree)

    @property
    def noise(self) -> str | None:
        """A description of the fitted noise, such as `2.1% of the value`."""
        return self.likelihood and str(self.likelihood)

    @property
    def has_inference(self) -> bool:
        """Whether standard errors apply: False if it was fitted to a loss that is no likelihood."""
        return self.likelihood is not None or self.score is None

    @cached_property
    def tie(self) -> Tie | None:
        """Any different formulas that fit about as well, and where to measure to discriminate."""
        distinct: dict[str, Formula] = {}
        for formula in (self, *self.rivals):
            distinct.setdefault(formula.symbolic, formula)
        rivals = [x for x in [*distinct.values()][1:] if 0 < (x.behind or 0) < TIE_THRESHOLD]
        if not rivals or self.likelihood is None:
            return None
        used = {feature for formula in (self, *rivals) for feature in formula.features}
        features = [feature for feature in self.schema.features if feature in used]
        point = uncertainty.find_design_point(self, rivals, features, self.likelihood)
        return point and Tie(tuple(rivals[index] for index in point.rival_indices), *point[1:])

    @cached_property
    def size(self) -> int:
        """The number of operators, variables and numbers in the printed formula."""
        return trees.count_nodes(self.form)

    @cached_property
    def features(self) -> list[Feature]:
        """The columns that the formula uses."""
        inputs = self.inputs
        used = {inputs[index].feature for index in trees.list_variables(self.expression)}
        return [feature for feature in self.schema.features if feature in used]

    @property
    def front(self) -> list[Formula]:
        """The best formula that the search found at each size, and any guesses, smallest first."""
        return sorted([self, *self.others], key=lambda formula: formula.size)

    def within(self, size: int) -> Formula:
        """Return the best formula of the front with at most `size` nodes."""
        front = self.front
        if self.origin == "template":
            is_eligible = [x.origin == "template" for x in front]
        else:
            is_eligible = [x.origin == "search" or bool(x.evidence) for x in front]
        indices = [i for i, formula in enumerate(front) if formula.size <= size and is_eligible[i]]
        if not indices:
            raise InputError(f"No formula has size {size} or less; the least is {front[0].size}.")
        return select_from_front(front, indices[-1])

    def read(self, table: Table, unseen: str) -> tuple[dict[int, Floats], dict[int, Any]]:
        """Return the `columns` and level `codes` of `table` for `expression.tree.evaluate`."""
        if unseen not in ("error", "typical"):
            raise make_unknown_name_error("choice for unseen levels", unseen, ("error", "typical"))
        indices = trees.list_variables(self.form)
        columns = encode_inputs(table, (self.schema.inputs[index] for index in indices), unseen)
        categories = {node.by for node in trees.list_parameters(self.form) if node.by is not None}
        codes = {i: read_level_codes(table, self.schema.features[i], unseen) for i in categories}
        return dict(zip(indices, columns, strict=True)), codes

    def predict(self, X: Any, unseen: str = "error") -> Floats:
        """Return the value on each row of `X`. Beyond the training ranges it may not be finite.

        A level that training never saw is an error; or with `unseen="typical"`, the typical level.
        In a column that had only 0 and 1, a number between them interpolates the two predictions.
        """
        table = self.schema.align(X)
        if vertices := build_interpolation_vertices(table, self.features):
            return vertices.interpolate(self.predict(vertices.table, unseen))
        inputs, values = self.read(table, unseen), np.empty(table.rows)
        with np.errstate(all="ignore"):
            for rows in uncertainty.iterate_blocks(table.rows):
                values[rows] = trees.evaluate(self.form, *uncertainty.slice_inputs(inputs, rows))
        return values

    def predict_interval(
        self, X: Any, level: float = 0.95, of: str = "row", unseen: str = "error", **counts: Any
    ) -> tuple[Floats, Floats]:
        """Return the bounds of a prediction interval, or with `of="mean"` a confidence interval.

        They include the noise, the constants' uncertainty, and the disagreement among formulas that
        fit about as well. New counts may have an `exposure`, and new proportions their `trials`.
        """
        table, formulas = self.schema.align(X), (self, *self.rivals)
        features = dict.fromkeys(feature for formula in formulas for feature in formula.features)
        if vertices := build_interpolation_vertices(table, features):
            table, rows = vertices.table, vertices.row_indices
            counts = {key: np.asarray(x)[rows] if np.ndim(x) else x for key, x in counts.items()}
        low, high = uncertainty.compute_interval(
            formulas, self.likelihood, table, level, of, unseen, **counts
        )
        return (vertices.interpolate(low), vertices.interpolate(high)) if vertices else (low, high)

    def estimate_quantity(self, text: str, level: float = 0.95) -> Quantity:
        """Return a function of the constants, with its standard error and its limits at `level`.

        `text` names them as `estimates` does, as in `log(2)/k` or `K[treated]/K[control]`.
        """
        if self.estimates is None:
            raise InputError(
                "This formula has no estimates of its constants. Fit it again with a template."
            )
        dof = uncertainty.get_noise_dof(self.likelihood)
        return self.estimates.estimate_quantity(text, level, dof)

    def predict_inverse(
        self,
        y: Any,
        solve_for: str | None = None,
        X: Any = None,
        level: float = 0.95,
        of: str = "row",
        unseen: str = "error",
        **counts: Any,
    ) -> list[InversePrediction]:
        """Return, for each value in `y`, the input `solve_for` that gives it, with its limits.

        `X` has any other inputs. Each `y` is one new measurement, or with `of="mean"` an exact
        value of the curve. The other arguments are those of `predict_interval`. Where there is no
        solution, or several, the value is NaN, its `note` says so, and a `DataWarning` is issued.
        """
        problem = inversion.InverseProblem.from_arguments(
            self.schema, self.features, y, solve_for, X, counts
        )

        def predict(rows: Indices, x: Floats) -> Floats:
            exposure = problem.get_counts(rows).get("exposure", 1.0)
            return self.predict(problem.build_inputs(rows, x), unseen) * exposure

        def predict_interval(rows: Indices, x: Floats) -> tuple[Floats, Floats]:
            inputs, sizes = problem.build_inputs(rows, x), problem.get_counts(rows)
            low, high = self.predict_interval(inputs, level, of, unseen, **sizes)
            factor = sizes.get("exposure", 1.0) if of == "mean" else 1.0  # the mean is a rate
            return low * factor, high * factor

        critical_value = compute_critical_value(level, uncertainty.get_noise_dof(self.likelihood))
        interval = predict_interval if self.likelihood else None
        model = inversion.ForwardModel(predict, interval, critical_value)
        predictions = inversion.solve_inverse(problem, model)
        for message in inversion.describe_failures(predictions):
            warn_about_data(message)
        return predictions

    def to_sympy(self, levels: Mapping[str, Any] | None = None) -> Any:
        """Return the formula as a SymPy expression, in symbols named as the `inputs` are.

        `levels`, such as `{"state": "treated"}`, substitutes the numbers for those levels.
        """
        return export.convert_to_sympy(self, levels or {})

    def export(self, language: str) -> str:
        """Return source text in `language`: python, c, latex, excel, sql, mysql, matlab or r."""
        return export.export_model(self, "formula", language)

    def typeset(self) -> str:
        """Return the equation in MathML, and the tables of its constants."""
        return export.render_formula(self)

    _repr_html_ = typeset

    def _repr_latex_(self) -> str:
        return f"${self.export('xelatex').strip()}$"

    def save(self, path: storage.PathLike) -> None:
        """Write the formula and its front to a JSON file at `path`, which `bharal.load` reads."""
        storage.write_document(path, "formula", self.schema, self.to_document())

    def to_document(self) -> storage.Document:
        """Return the fields that `save` writes, except the schema."""
        front = self.front
        index = next(index for index, formula in enumerate(front) if formula is self)
        return {"target": self.target, "chosen": index, "front": [*map(_serialize_entry, front)]}

    @classmethod
    def from_document(cls, document: storage.Document) -> Formula:
        """Read the `document` that `save` wrote."""
        schema = storage.read_schema(document)
        target = storage.require_type(document["target"], str)
        front = [_read_entry(entry, schema, target) for entry in document["front"]]
        return select_from_front(front, storage.read_index(document["chosen"], len(front)))


def select_from_front(front: list[Formula], index: int) -> Formula:
    """Return `front[index]`, with the other formulas attached as its `others`."""
    others = (replace(formula, others=()) for i, formula in enumerate(front) if i != index)
    return replace(front[index], others=tuple(others))


def _format_distinct_values(values: tuple[float, ...]) -> list[str]:
    """Format `values` with three significant digits, or as many as show a difference."""
    for digit_count in range(3, 17):
        texts = [f"{float(f'{x:.{digit_count}g}'):.{max(digit_count, 6)}g}" for x in values]
        if len(set(texts)) > 1:
            break
    return texts


def _serialize_entry(formula: Formula) -> storage.Document:
    prefix, rivals = storage.to_prefix(formula.form), [*map(_serialize_entry, formula.rivals)]
    entry = {"prefix": prefix, "rmse": formula.rmse, "origin": formula.origin}
    entry |= {key: value for key in _STATISTIC_KEYS if (value := getattr(formula, key)) is not None}
    entry |= {"estimates": formula.estimates.to_document()} if formula.estimates else {}
    entry |= {"noise": formula.likelihood.to_document()} if formula.likelihood else {}
    entry |= {"outlier_indices": [*formula.outlier_indices]} if formula.outlier_indices else {}
    return entry | {"singularities": list(formula.singularities), "rivals": rivals}


def _read_entry(entry: storage.Document, schema: Schema, target: str) -> Formula:
    """Read one formula. Format 1 has only its expression, its RMSE, and optionally estimates."""
    keys = (key for key in _STATISTIC_KEYS if key in entry)
    statistics: dict[str, Any] = {key: storage.read_number(entry[key]) for key in keys}
    formula = Formula(
        storage.from_prefix(entry["prefix"], schema),
        schema,
        target,
        storage.read_number(entry["rmse"]),
        estimates=Estimates.from_document(entry["estimates"]) if "estimates" in entry else None,
        likelihood=NoiseModel.from_document(entry["noise"]) if "noise" in entry else None,
        origin=ORIGINS[ORIGINS.index(entry.get("origin", "search"))],
        singularities=storage.read_strings(entry.get("singularities", [])),
        outlier_indices=tuple(
            storage.require_type(x, int) for x in entry.get("outlier_indices", ())
        ),
        rivals=tuple(_read_entry(rival, schema, target) for rival in entry.get("rivals", ())),
        **statistics,
    )
    parameters, estimates = trees.list_parameters(formula.form), formula.estimates
    value_count = sum(len(parameter.levels) or 1 for parameter in parameters)
    lacks_estimates = not estimates or len(estimates.constants) != value_count
    if not all(node.name for node in parameters) or (formula.likelihood and lacks_estimates):
        raise ValueError("a formula's constants do not match their estimates")
    return formula
