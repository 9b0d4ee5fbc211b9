"""Recovering laws from data, and the prior knowledge that the user can give the search."""

import math

import numpy as np
import polars as pl
import pytest
import sympy

import bharal
from bharal import InputError, SymbolicRegressor
from bharal.expression import tree as trees
from bharal.expression.primitives import Op


def sample_law(law, row_count=300, noise=0.0, seed=0, **ranges):
    rng = np.random.default_rng(seed)
    columns = {name: rng.uniform(*bounds, row_count) for name, bounds in ranges.items()}
    y = eval(law, vars(np) | columns)
    return pl.DataFrame(columns), y + noise * np.sqrt(np.mean(y**2)) * rng.normal(size=row_count)


def fit(X, y, sigma=None, evaluation_count=60_000, **settings):
    return (
        SymbolicRegressor(max_evaluations=evaluation_count, **settings)
        .fit(X, y, sigma=sigma)
        .formula_
    )


def list_operators(formula):
    return [
        node.op for node in trees.iter_nodes(formula.expression) if isinstance(node, trees.Call)
    ]


@pytest.mark.parametrize(
    ("law", "ranges"),
    [
        ("0.023*a**0.8*b**0.4", {"a": (1e4, 1e6), "b": (0.7, 160)}),
        ("3.1e7*exp(-6250/a)", {"a": (290, 420)}),
        ("sqrt(a**2 + b**2)", {"a": (1, 5), "b": (1, 5)}),
        ("2.5*a/(b - 0.0427)", {"a": (300, 600), "b": (0.1, 2)}),
        ("6.6e-34*a/b", {"a": (1e7, 3e8), "b": (1e-9, 1e-6)}),
    ],
)
def test_recovered_law_extrapolates(law, ranges):
    formula = fit(*sample_law(law, **ranges, unused=(1, 9)), evaluation_count=400_000)
    X, y = sample_law(
        law, seed=1, **{name: (low, 3 * high) for name, (low, high) in ranges.items()}
    )
    assert formula.predict(X) == pytest.approx(y, rel=1e-8, abs=0)


@pytest.mark.parametrize("seed", range(3))
def test_noise_adds_no_terms(seed):
    X, y = sample_law(
        "a*b/(4*pi*c**2)", 1000, 0.01, seed, a=(1, 5), b=(1, 5), c=(1, 5), unused=(1, 5)
    )
    a, b, c = sympy.symbols("a b c")
    assert (fit(X, y).to_sympy() / (a * b / c**2)).is_number


def test_snapped_constants_are_printed_symbolically_unless_disabled():
    X, y = sample_law("a**(2/3)/(4*pi*b)", noise=1e-5, a=(1, 5), b=(1, 5))
    formula, plain = fit(X, y), fit(X, y, snap=False)
    assert str(formula) == "a**(2/3)/(4*pi*b)"
    assert formula.to_sympy().has(sympy.pi)
    assert {snap.text for snap in formula.estimates.snaps} == {"2/3", "1/(4*pi)"}
    assert not plain.estimates.snaps
    assert "pi" not in str(plain)


def test_constant_distinguishable_from_pi_is_not_snapped():
    assert str(fit(*sample_law("3.14*a", noise=1e-5, a=(1, 5)))) == "3.14*a"


def test_a_column_named_pi_is_not_mistaken_for_the_number():
    X, y = sample_law("3.141592653589793*pi", pi=(1, 5))
    assert str(fit(X, y)) == "3.141592653589793*pi"


def test_standard_errors_are_those_of_least_squares(tmp_path):
    X, y = sample_law("2.37*a + 11.3", noise=0.02, a=(0, 9))
    fit(X, y, template="m*a + b", snap=False).save(tmp_path / "line.json")
    estimates = bharal.load(tmp_path / "line.json").estimates
    values, covariance = np.polyfit(X["a"], y, 1, cov=True)
    assert [constant.name for constant in estimates.constants] == ["m", "b"]
    assert [constant.value for constant in estimates.constants] == pytest.approx(values, rel=3e-3)
    assert estimates.covariance == pytest.approx(covariance, rel=0.01)


def test_sigma_is_absolute():
    X, y = sample_law("2.37*a", a=(1, 90))
    sigma = 0.05 * y
    y = y + sigma * np.random.default_rng(1).normal(size=len(y))
    correct, doubled = (fit(X, y, scale * sigma).estimates for scale in (1, 2))
    assert correct.reduced_chi2 == pytest.approx(1, abs=0.2)
    assert doubled.reduced_chi2 == pytest.approx(correct.reduced_chi2 / 4, rel=0.02)
    assert correct.constants[0].error == pytest.approx(2.37 * 0.05 / math.sqrt(300), rel=0.01)
    assert doubled.constants[0].error == pytest.approx(2 * correct.constants[0].error)


def test_the_relative_loss_fits_small_values_too():
    X, y = sample_law("exp(a) + 0.37", a=(-3, 14))
    noisy = y * (1 + 0.01 * np.random.default_rng(1).normal(size=len(y)))
    formula = fit(X, noisy, loss="relative", evaluation_count=150_000)
    assert formula.predict(X) == pytest.approx(y, rel=0.01)


def test_the_robust_loss_ignores_outliers():
    X, y = sample_law("2.37*a**2/b", noise=0.002, a=(1, 5), b=(1, 5))
    corrupted = np.where(np.arange(len(y)) % 10 == 0, y * 30 + 100, y)
    law = 2.37 * X["a"] ** 2 / X["b"]
    assert fit(X, corrupted, loss="robust").predict(X) == pytest.approx(law.to_numpy(), rel=0.001)


def test_a_guess_is_refitted_and_kept():
    X, y = sample_law("sin(3.1*a*b)*exp(-0.21*b)/(a + cos(b)**2)", a=(1, 5), b=(1, 3))
    X = X.rename({"a": "my a"})
    guess = "sin(3.09*`my a`*b)*exp(-0.2*b)/(`my a` + cos(b)^2)"
    assert fit(X, y, evaluation_count=100, guesses=[guess]).rmse < 1e-9


def test_a_warm_start_is_no_worse_than_the_fit_before():
    X, y = sample_law("sin(a*b) + log(a + b**2)", noise=0.05, a=(1, 4), b=(1, 3))
    model = SymbolicRegressor(max_evaluations=80_000, warm_start=True).fit(X, y)
    first = model.formula_.rmse
    assert model.set_params(max_evaluations=10).fit(X, y).formula_.rmse < 1.02 * first


def test_a_template_keeps_its_form_and_names_its_constants():
    X, y = sample_law("4.2*exp(-t/370) + x*y**2", t=(0, 900), x=(1, 2), y=(1, 2), unused=(1, 2))
    formula = fit(X, y, template="a*exp(-t/tau) + f(x, y)")
    assert str(formula) == "4.2*exp(-t/370) + x*y**2"
    assert [constant[:2] for constant in formula.estimates.constants] == [("a", 4.2), ("tau", 370)]
    assert formula.estimates.part == "x*y**2"


def test_a_constant_may_occur_twice_in_a_template():
    X, y = sample_law("0.0427*a/(0.0427 + a)", a=(0.01, 1))
    assert str(fit(X, y, template="k*a/(k + a)")) == "0.0427*a/(0.0427 + a)"


def test_user_defined_function_is_used_and_saved_expanded(tmp_path):
    X, y = sample_law("7.3*b/(1 + exp(-1.7*a))", a=(-3, 3), b=(1, 2))
    functions = ["add", "mul", "sigmoid(x) = 1/(1 + exp(-x))"]
    formula = fit(X, y, functions=functions, evaluation_count=200_000)
    assert list_operators(formula).count(Op.EXP) == 1  # which only the sigmoid provides
    assert Op.EXP not in list_operators(fit(X, y, functions=functions[:2]))
    formula.save(tmp_path / "model.json")
    assert bharal.load(tmp_path / "model.json").predict(X) == pytest.approx(y, rel=1e-9)
    assert "sigmoid" not in (tmp_path / "model.json").read_text()


def test_formulas_stay_finite_over_the_given_ranges():
    X, y = sample_law("1/(a - 0.5) + log(a)", a=(1, 5))
    for formula in fit(X, y, ranges={"a": (-2, 9)}).front:
        assert np.isfinite(formula.predict(pl.DataFrame({"a": np.linspace(-2, 9, 1101)}))).all()


def test_nesting_limits_hold_on_the_whole_front():
    X, y = sample_law("sin(2*sin(a))", a=(-3, 3))
    periodic_operators = {Op.SIN, Op.COS}
    for formula in fit(X, y, nesting={"sin": ["sin", "cos"], "cos": "sin,cos"}).front:
        for node in trees.iter_nodes(formula.expression):
            if isinstance(node, trees.Call) and node.op in periodic_operators:
                assert not periodic_operators & {
                    getattr(n, "op", None) for n in trees.iter_nodes(node.args[0])
                }


def test_costly_function_is_replaced_by_an_equivalent_one():
    X, y = sample_law("sin(a + 0.7)", noise=0.01, a=(-3, 3))
    assert Op.SIN not in list_operators(fit(X, y, costs={"sin": 20}))
    assert Op.COS not in list_operators(fit(X, y, costs={"cos": 20}))


UNITS = {"units": {"m": "kg", "v": "km/h", "c": "m/s"}, "target_unit": "J"}


@pytest.mark.parametrize("forbidden", [False, True])
def test_units_lead_to_the_law(forbidden):
    X, y = sample_law("m*c**2/sqrt(1 - v**2/c**2)", m=(1, 5), v=(1, 2), c=(3, 10))
    formula = fit(X, y, **UNITS, dimensionless_constants=forbidden, evaluation_count=200_000)
    assert formula.rmse < 1e-9


def test_with_dimensionless_constants_every_formula_scales_as_its_unit():
    X, y = sample_law("m*v**2 + 3*sin(m) + c", m=(1, 5), v=(1, 2), c=(3, 10))
    rescaled = X.with_columns(pl.col("m") * 2, pl.col("v", "c") * 3)
    for formula in fit(X, y, **UNITS, dimensionless_constants=True).front:
        assert formula.predict(rescaled) == pytest.approx(18 * formula.predict(X))


def test_sum_of_different_units_gets_conversion_constants():
    X, y = sample_law("m + v", m=(1, 5), v=(1, 2), c=(3, 10))
    formula = fit(X, y, **UNITS)
    assert formula.rmse < 1e-9
    assert len(trees.list_literals(formula.expression)) == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"units": ["m", "furlongz"], "target_unit": "m"}, "'furlongz' of column 'b'"),
        ({"units": ["m", "9**9**9**9"], "target_unit": "m"}, "is not known"),
        ({"units": {"a": "m"}, "target_unit": "m"}, "'b' has no unit"),
        ({"units": ["m", "s"]}, "the target's unit"),
        (
            {"units": ["m", "s"], "target_unit": "kg", "dimensionless_constants": True},
            "No dimensionally",
        ),
        ({"guesses": ["a +* b"]}, r"guess 'a \+\* b'"),
        ({"guesses": ["a*z"]}, "no variable 'z'"),
        ({"template": "a*b"}, "no constant"),
        ({"template": "k*f(a + 1)"}, "columns only"),
        ({"template": "k*f(a) + f(b)"}, "one unknown part"),
        ({"functions": ["add", "sin(x) = x"]}, "is taken"),
        ({"functions": ["add", "g(x) = y"]}, "no variable 'y'"),
        ({"ranges": {"a": (3, 1)}}, "range of 'a'"),
        ({"nesting": {"sine": "sin"}}, "Did you mean 'sin'"),
        ({"costs": {"sin": -1}}, "cost of 'sin'"),
        ({"loss": "robuts"}, "Did you mean 'robust'"),
        ({"sigma": -1.0}, "sigma must be above 0"),
        ({"algorithm": bharal.gep.Classical(), "snap": False}, "cannot be combined with snap"),
    ],
)
def test_invalid_option_is_reported(settings, message):
    with pytest.raises(InputError, match=message):
        fit(*sample_law("a*b", a=(1, 2), b=(1, 2)), evaluation_count=2000, **settings)


def test_placeholder_with_many_columns_fits_the_workspace():
    X = np.random.default_rng(0).uniform(1, 2, (50, 110))
    template = f"f({', '.join(f'x{i}' for i in range(110))})"
    guess = "+".join(f"x{i}" for i in range(45))
    assert np.isfinite(
        fit(X, X[:, 0], evaluation_count=3000, template=template, guesses=[guess]).rmse
    )


@pytest.mark.parametrize("guess", ["k*x0", "x0/tau"])
def test_a_guess_may_have_one_named_constant(guess):
    X = np.linspace(1, 2, 20)[:, None]
    model = SymbolicRegressor(guesses=[guess], max_evaluations=10).fit(X, 3.7 * X[:, 0])
    assert model.predict([[10]]) == pytest.approx(37)
