"""Models as source text, with a module for each language.

A module has a function for each kind of model that it supports: `write_formula`, `write_rules`,
`write_circuit` or `write_system`. To add a language, write its module and list it in `LANGUAGES`.
The modules import the models, so they are imported here by name, on first use.

A primitive that prints as a call has that name in every language, or the name that SymPy gives it
there. A module lists only its exceptions.
"""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from bharal.errors import InputError, make_unknown_name_error

LANGUAGES = {
    "formula": tuple("python c latex xelatex excel sql postgresql mysql matlab r".split()),
    "rules": ("python", "sql", "excel", "postgresql", "mysql"),
    "circuit": ("python", "c", "verilog", "blif", "latex", "xelatex"),
    "system": ("python", "c", "matlab", "r", "latex", "xelatex"),
}
_ALIASES = {"numpy": "python", "octave": "matlab", "tex": "latex", "mariadb": "mysql"}
_ALIASES |= {"sqlite": "sql", "duckdb": "sql", "postgres": "postgresql", "lualatex": "xelatex"}
_DIALECTS: dict[str, tuple[str, dict[str, Any]]] = {  # the module, and its function's options
    "xelatex": ("latex", {"keep_unicode": True}),
    "postgresql": ("sql", {"dialect": "postgresql"}),
    "mysql": ("sql", {"dialect": "mysql"}),
}


def export_model(model: Any, kind: str, language: str) -> str:
    """Return `model` as source text in `language`. `kind` is a key of `LANGUAGES`."""
    name = str(language).strip().lower()
    if (name := _ALIASES.get(name, name)) in LANGUAGES[kind]:
        module, options = _DIALECTS.get(name, (name, {}))
        return getattr(import_module(f"{__name__}.{module}"), f"write_{kind}")(model, **options)
    if any(name in languages for languages in LANGUAGES.values()):
        choices = ", ".join(LANGUAGES[kind])
        raise InputError(f"This model cannot be exported to {name}. The choices are: {choices}.")
    raise make_unknown_name_error("export language", language, LANGUAGES[kind])


def convert_to_sympy(formula: Any, levels: Mapping[str, Any]) -> Any:
    """Return the result of `Formula.to_sympy`."""
    return import_module(f"{__name__}.codegen").convert_formula(formula, levels)


def render_formula(formula: Any) -> str:
    """Return the result of `Formula.typeset`."""
    return import_module(f"{__name__}.constant_tables").render_formula(formula)
