"""Loading a saved model of any kind."""

from bharal.errors import InputError
from bharal.models.dynamics.model import System
from bharal.models.formula.groups import ClassFormulas, FormulaSet
from bharal.models.formula.model import Formula
from bharal.models.logic.model import Circuit
from bharal.models.rules.means import MeanRuleList
from bharal.models.rules.model import RuleList
from bharal.models.storage import PathLike, read_document

Model = Formula | FormulaSet | RuleList | Circuit | ClassFormulas | System

_MODEL_TYPES: dict[str, type[Model]] = {
    "formula": Formula,
    "formulas": FormulaSet,
    "rules": RuleList,
    "mean rules": MeanRuleList,
    "circuit": Circuit,
    "class formulas": ClassFormulas,
    "system": System,
}


def load(path: PathLike, size: int | None = None) -> Model:
    """Load the model saved at `path`. No code in the file is executed.

    For a formula, `size` selects the best one on the saved front with at most that many nodes.
    """
    document = read_document(path)
    kind = str(document.get("kind"))
    if kind not in _MODEL_TYPES:
        raise InputError(f"{path} holds a model of the unknown kind {kind!r}. Upgrade bharal.")
    try:
        model = _MODEL_TYPES[kind].from_document(document)
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
        raise InputError(f"{path} is a damaged bharal model: {cause}.") from error
    if isinstance(model, Formula | FormulaSet):
        return model if size is None else model.within(size)
    if size is not None and model.size > size:
        raise InputError(f"{path} holds just one model, and its size is {model.size}.")
    return model
