"""The command `bharal export`: a saved model as source code."""

import sys
from typing import Annotated

from bharal.cli.options import ModelPath, Size, make_option
from bharal.cli.terminal import notify
from bharal.errors import InputError
lazy from bharal.export.excel import LEVELS_SHEET_NAME, format_cell_reference
lazy from bharal.models.formula.groups import ClassFormulas, FormulaSet
lazy from bharal.models.loading import load
lazy from bharal.models.rules.model import RuleList

_LANGUAGES = "python, c, latex, xelatex, excel, sql, postgresql, mysql, matlab, r, verilog or blif."


def run_export(
    model_path: ModelPath,
    to: Annotated[str, make_option("LANGUAGE", _LANGUAGES)],
    size: Size = None,
    target: Annotated[
        str | None, make_option("NAME", "Of several targets or classes, this one's formula.")
    ] = None,
    probability: Annotated[
        str | None, make_option("CLASS", "For rules: give this class's probability, not the class.")
    ] = None,
) -> None:
    """Print a saved model in another language."""
    model = load(model_path, size)
    if target is not None:
        if not isinstance(model, FormulaSet | ClassFormulas):
            raise InputError("--target needs formulas for several targets or classes. Drop it.")
        model = model[target] if isinstance(model, FormulaSet) else model.score_of(target)
    if probability is not None:
        if not isinstance(model, RuleList):
            raise InputError("--probability needs a list of rules, as `bharal rules` saves.")
        model = model.probability_of(probability)
    source = model.export(to)
    sys.stdout.buffer.write(source.encode(errors="replace"))
    if to.strip().lower() == "excel":
        if isinstance(model, ClassFormulas):
            notify(f"The formula gives the {model.formulas[0].target}.")
        for feature in model.features:
            notify(f"{format_cell_reference(model.schema, feature)} is {feature.name!r}.")
        if "\n" in source.rstrip() and not isinstance(model, FormulaSet):
            sheet = f"a sheet named {LEVELS_SHEET_NAME!r}"
            notify(f"The levels do not fit in one cell. Their table is for {sheet}.")
