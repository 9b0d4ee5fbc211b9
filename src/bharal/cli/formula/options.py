"""The option groups of `bharal formula`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

from bharal.cli import options
from bharal.cli.options import Repeated, make_option

Islands = Annotated[
    int | None, make_option("N", "The most cores to keep busy. [default: 4]", min=2)
]
Derive = Annotated[
    Repeated,
    make_option("half_life=log(2)/k", "Estimate a function of the constants. May be repeated."),
]
Log = Annotated[
    Path | None, make_option("FILE", "Write each new best formula here, as JSON Lines.")
]


@dataclass(frozen=True)
class FormulaColumnOptions:
    """The roles of the columns."""

    target: Annotated[
        str | None, make_option("A,B", "The column to predict, or several. [default: the last]")
    ] = None
    ignore: options.Ignore = ""
    features: options.Features = ""
    categorical: options.Categorical = ""


@dataclass(frozen=True)
class LikelihoodOptions:
    """The noise model of the target."""

    loss: Annotated[
        str,
        make_option(
            "NAME",
            "auto, squared, relative, robust, log, poisson, binomial, absolute, minimax, or an "
            "expression in observed and predicted.",
        ),
    ] = "auto"
    sigma: Annotated[
        str | None, make_option("COLUMN", "The target's measurement errors, or one number.")
    ] = None
    exposure: Annotated[
        str | None, make_option("COLUMN", "What each count was taken over, such as hours.")
    ] = None
    trials: Annotated[
        str | None, make_option("COLUMN", "The number of trials behind each proportion.")
    ] = None
    censoring: Annotated[
        str | None, make_option("COLUMN", "-1: at most the target; 0: exactly it; 1: at least it.")
    ] = None
    event: Annotated[
        str | None, make_option("COLUMN", "1 for an event, and 0 for a right-censored time.")
    ] = None
    input_sigma: Annotated[
        Repeated, make_option("x=dx", "An input's measurement errors: a column or a number.")
    ] = None
    shrinkage: Annotated[
        bool, Option(help="Shrink constants by level, and the weak slopes of a linear model.")
    ] = True


@dataclass(frozen=True)
class StructureOptions:
    """The primitives, size limit and units of a formula."""

    max_size: Annotated[
        int | None,
        make_option("N", "The most nodes. [default: 60, or more for a linear model]", min=1),
    ] = None
    max_parameters: Annotated[int | None, make_option("N", "The most fitted constants.", min=0)] = (
        None
    )
    functions: Annotated[str | None, make_option("add,mul,exp", "The functions to use.")] = None
    nesting: Annotated[
        Repeated, make_option("sin=sin,cos", "What may not be inside a function.")
    ] = None
    cost: Annotated[Repeated, make_option("sin=5,exp=2", "The nodes that functions count as.")] = (
        None
    )
    units: Annotated[
        Repeated, make_option("t=s,v=m/s", "The units of all columns; 1 for none.")
    ] = None
    dimensionless_constants: options.Dimensionless = False
    snap: options.Snap = True


@dataclass(frozen=True)
class SeedFormulaOptions:
    """The formulas that the user supplies: guesses, a template, or a saved model."""

    guess: Annotated[Repeated, make_option("FORMULA", "Compare with this. May be repeated.")] = None
    template: Annotated[str | None, make_option("FORMULA", 'As in "a*exp(-t/tau) + f(x, y)".')] = (
        None
    )
    start: Annotated[Repeated, make_option("a=1,tau=300", "Starting values of its constants.")] = (
        None
    )
    limit: Annotated[Repeated, make_option("a=0:,tau=1:999", "Limits on its constants.")] = None
    warm_start: Annotated[
        Path | None, make_option("MODEL.json", "Search on from a saved model.")
    ] = None


@dataclass(frozen=True)
class ConstraintOptions:
    """The inputs that the formula must use, and the shape that it must provably have."""

    require: Annotated[Repeated, make_option("A,B", "Use these columns.")] = None
    increasing: Annotated[Repeated, make_option("A,B", "Never fall as these columns rise.")] = None
    decreasing: Annotated[Repeated, make_option("A,B", "Never rise as these columns rise.")] = None
    bounds: Annotated[
        str | None, make_option("LOW:HIGH", "Stay within these. Either may be left out, as in 0:")
    ] = None
    through: Annotated[Repeated, make_option("x=0:5", "Be 5 where x is 0. May be repeated.")] = None
    ranges: Annotated[
        Repeated, make_option("x=0:100", "Stay finite and meet requirements here too.", "--range")
    ] = None


@dataclass(frozen=True)
class ClassicalOptions:
    """The settings of Ferreira's gene expression programming."""

    classical: Annotated[bool, Option("--classical", help="Run Ferreira's GEP, with these:")] = (
        False
    )
    head: Annotated[int | None, make_option("N", "[default: 7]", min=1)] = None
    genes: Annotated[int | None, make_option("N", "[default: 3]", min=1)] = None
    link: Annotated[str | None, make_option("FUNCTION", "[default: add]")] = None
    population: Annotated[int | None, make_option("N", "[default: 50]", min=2)] = None
    generations: Annotated[int | None, make_option("N", "[default: 1000]", min=0)] = None
    rates: Annotated[str | None, make_option("A=R,B=R", "As in mutation=0.05,one_point=0.2.")] = (
        None
    )
    constants: Annotated[str | None, make_option("LOW:HIGH", "Or none. [default: -10:10]")] = None
    fitness: Annotated[str | None, make_option("NAME", "mean_squared, absolute or relative.")] = (
        None
    )
