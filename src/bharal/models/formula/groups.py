"""Models that consist of several formulas: one for each target, or one for each class."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bharal.data.schema import Feature, Schema
from bharal.data.table import Floats, match_name, require_distinct
from bharal.errors import InputError, make_unknown_name_error
from bharal.expression.printer import quote_level, quote_name
from bharal.models import storage
from bharal.models.formula.model import Formula


@dataclass(frozen=True, repr=False, eq=False)
class FormulaGroup:
    """Formulas that were fitted on one table."""

    formulas: tuple[Formula, ...]

    def __repr__(self) -> str:
        return str(self)

    @property
    def schema(self) -> Schema:
        """The training columns."""
        return self.formulas[0].schema

    @property
    def size(self) -> int:
        """The total node count of the formulas."""
        return sum(formula.size for formula in self.formulas)

    @property
    def features(self) -> list[Feature]:
        """The columns that the formulas use."""
        return list({f.name: f for formula in self.formulas for f in formula.features}.values())

    def _repr_html_(self) -> str:
        return "".join(formula.typeset() for formula in self.formulas)


@dataclass(frozen=True, repr=False)
class FormulaSet(FormulaGroup):
    """A formula for each of several targets. `model["a"]` is the one for the target `a`."""

    def __post_init__(self) -> None:
        require_distinct(self.targets)

    def __getitem__(self, target: str) -> Formula:
        if (name := match_name(target, self.targets)) is None:
            raise make_unknown_name_error("target", target, self.targets)
        return self.formulas[self.targets.index(name)]

    def __str__(self) -> str:
        return "\n".join(f"{quote_name(formula.target)} = {formula}" for formula in self.formulas)

    @property
    def targets(self) -> list[str]:
        """The targets' names, in the order of the columns that `predict` returns."""
        return [formula.target for formula in self.formulas]

    def within(self, size: int) -> FormulaSet:
        """Return, for each target, the best formula of its front with at most `size` nodes."""
        return FormulaSet(tuple(formula.within(size) for formula in self.formulas))

    def predict(self, X: Any, unseen: str = "error") -> Floats:
        """Return the predictions for `X`, with a column for each target."""
        table = self.schema.align(X)
        return np.column_stack([formula.predict(table, unseen) for formula in self.formulas])

    def predict_interval(
        self, X: Any, level: float = 0.95, of: str = "row", unseen: str = "error", **counts: Any
    ) -> tuple[Floats, Floats]:
        """Return the bounds of `Formula.predict_interval`, with a column for each target."""
        table = self.schema.align(X)
        bounds = (f.predict_interval(table, level, of, unseen, **counts) for f in self.formulas)
        low, high = map(np.column_stack, zip(*bounds, strict=True))
        return low, high

    def export(self, language: str) -> str:
        """Return the equations, cells or queries in sequence. Functions are exported one by one."""
        texts = [formula.export(language) for formula in self.formulas]
        name = language.strip().lower()
        if name in ("latex", "tex", "xelatex", "lualatex"):
            lines = " \\\\\n".join(text.strip() for text in texts)
            return f"\\begin{{gathered}}\n{lines}\n\\end{{gathered}}\n"
        needs_sheet = name == "excel" and any("\n" in text.rstrip() for text in texts)
        if needs_sheet or name in ("python", "numpy", "c", "r", "matlab", "octave"):
            raise InputError(
                f"In {name}, each target's formula is a file of its own. Choose one of "
                f"{', '.join(self.targets)}: with --target, or as model[{self.targets[0]!r}]."
            )
        return "".join(texts)

    def save(self, path: storage.PathLike) -> None:
        """Write the formulas and their fronts to a JSON file at `path`, for `bharal.load`."""
        entries = [
            formula.to_document()
            | ({} if formula.schema == self.schema else storage.serialize_schema(formula.schema))
            for formula in self.formulas
        ]
        storage.write_document(path, "formulas", self.schema, {"formulas": entries})

    @classmethod
    def from_document(cls, document: storage.Document) -> FormulaSet:
        """Read the `document` that `save` wrote."""
        if not (entries := storage.require_type(document["formulas"], list)):
            raise ValueError("expected a formula for each target")
        return cls(tuple(Formula.from_document(document | entry) for entry in entries))


@dataclass(frozen=True, repr=False, eq=False)
class ClassFormulas(FormulaGroup):
    """A score for each class, whose softmax gives the probabilities.

    With two classes there is one formula: the log-odds of the second.
    """

    classes: NDArray[Any]
    target: str

    def __post_init__(self) -> None:
        """Name each formula's target for the quantity that it computes, which exports state."""
        quantity = "log-odds" if len(self.classes) == 2 else "score"
        pairs = zip(self.formulas, self.classes[-len(self.formulas) :], strict=True)
        named = (replace(f, target=f"{quantity} of {self.target} = {label}") for f, label in pairs)
        object.__setattr__(self, "formulas", tuple(named))

    def __str__(self) -> str:
        return "\n".join(self.lines())

    def lines(self) -> list[str]:
        """Return a line for each formula, and one for the decision rule."""
        names = [f"{quote_name(self.target)} = {quote_level(str(x))}" for x in self.classes]
        if len(names) == 2:
            return [f"log-odds({names[1]}) = {self.formulas[0]}", f"At 0 or below, {names[0]}."]
        lines = [f"score({name}) = {f}" for name, f in zip(names, self.formulas, strict=True)]
        return [*lines, "The highest score gives the class."]

    def score_of(self, label: Any) -> Formula:
        """Return the formula for the score of the class `label`."""
        names = [str(name) for name in self.classes[-len(self.formulas) :]]
        if (name := match_name(str(label), names)) is None:
            raise make_unknown_name_error("formula for the class", label, names)
        return self.formulas[names.index(name)]

    def scores(self, X: Any, unseen: str = "error") -> Floats:
        """Return the scores for `X`, with a column for each class. An undefined score is 0."""
        table = self.schema.align(X)
        columns = [np.zeros(table.rows)] * (len(self.classes) == 2)
        columns += [formula.predict(table, unseen) for formula in self.formulas]
        return np.nan_to_num(np.transpose(columns), posinf=1e300, neginf=-1e300)

    def predict(self, X: Any, unseen: str = "error") -> NDArray[Any]:
        """Return the class of each row of `X`."""
        return self.classes[self.scores(X, unseen).argmax(axis=1)]

    def predict_proba(self, X: Any, unseen: str = "error") -> Floats:
        """Return the probabilities for `X`, with a column for each class."""
        return compute_softmax(self.scores(X, unseen))

    def predict_interval(
        self, X: Any, level: float = 0.95, unseen: str = "error"
    ) -> tuple[Floats, Floats]:
        """Return the confidence bounds for the probability of the second of two classes."""
        if len(self.formulas) > 1:
            raise InputError(f"Intervals are for two classes, and there are {len(self.classes)}.")
        bounds = self.formulas[0].predict_interval(X, level, "mean", unseen)
        low, high = (0.5 + np.tanh(log_odds / 2) / 2 for log_odds in bounds)
        return low, high

    def export(self, language: str) -> str:
        """Return the log-odds formula of a two-class model as source text in `language`."""
        if len(self.formulas) > 1:
            raise InputError(
                "With more than two classes, each class's score is exported by itself. Name the "
                "class with --target, or take its formula from `formulas`."
            )
        return self.formulas[0].export(language)

    def save(self, path: storage.PathLike) -> None:
        """Write the formulas to a JSON file at `path`, which `bharal.load` reads."""
        body = {"target": self.target, "classes": storage.serialize_labels(self.classes)}
        body["formulas"] = [formula.to_document() for formula in self.formulas]
        storage.write_document(path, "class formulas", self.schema, body)

    @classmethod
    def from_document(cls, document: storage.Document) -> ClassFormulas:
        """Read the `document` that `save` wrote."""
        formulas = tuple(Formula.from_document(document | entry) for entry in document["formulas"])
        classes = storage.read_labels(document["classes"])
        if len(formulas) != len(classes) - (len(classes) == 2):
            raise ValueError("expected a formula for each class")
        return cls(formulas, classes, storage.require_type(document["target"], str))


def compute_softmax(scores: Floats) -> Floats:
    """Return the softmax of each row of `scores`."""
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)
