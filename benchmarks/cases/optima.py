"""Optimisation."""

import numpy as np
from objectives import compute_valley
from peer_process import call_peer

import bharal
from cases.inputs import make_command_call, register_case

VARIABLES, EVALUATIONS = (2, 100, 1000), (100, 100_000, 1_000_000)
FEWER_EVALUATIONS = 100, 10_000, 100_000


def make_minimize_calls(variable_count, evaluation_count):
    bounds = [-3] * variable_count, [3] * variable_count
    return (
        lambda: (
            bharal.minimize(
                compute_valley, [(-3, 3)] * variable_count, max_evaluations=evaluation_count
            ).fun
        ),
        lambda: call_peer("minimize_with_pygmo", compute_valley, bounds, evaluation_count),
        float,
    )


def make_ask_tell_calls(variable_count, evaluation_count):
    import cma

    def run_bharal():
        optimizer = bharal.Optimizer([(-3, 3)] * variable_count, max_evaluations=evaluation_count)
        while not optimizer.done:
            optimizer.tell(asked := optimizer.ask(), map(compute_valley, asked))
        return optimizer.result.fun

    def run_peer():
        options = {
            "verbose": -9,
            "seed": 1,
            "bounds": [-3, 3],
            "CMA_diagonal": variable_count > 100,
        }
        strategy = cma.CMAEvolutionStrategy([0] * variable_count, 1.2, options)
        while strategy.countevals < min(evaluation_count, 20_000) and not strategy.stop():
            strategy.tell(asked := strategy.ask(), [*map(compute_valley, asked)])
        return strategy.result.fbest

    return (run_bharal, run_peer, float) if evaluation_count <= 20_000 else (run_bharal,)


@register_case(VARIABLES)
def prepare_minimize_variables(n):
    return make_minimize_calls(n, 20_000)


@register_case(EVALUATIONS)
def prepare_minimize_evaluations(n):
    return make_minimize_calls(10, n)


@register_case(VARIABLES)
def prepare_ask_and_tell_variables(n):
    return make_ask_tell_calls(n, 20_000)


@register_case(EVALUATIONS)
def prepare_ask_and_tell_evaluations(n):
    return make_ask_tell_calls(10, n)


def minimize(objective, variable_count, evaluation_count, **settings):
    space = [(-3, 3)] * variable_count
    return (
        lambda: bharal.minimize(objective, space, max_evaluations=evaluation_count, **settings),
    )


def make_constrained_call(variable_count, evaluation_count):
    return minimize(
        compute_valley, variable_count, evaluation_count, equalities=lambda x: x @ x - len(x)
    )


def with_noise(variable_count, evaluation_count):
    rng = np.random.default_rng(0)
    return minimize(
        lambda x: compute_valley(x) + rng.normal(), variable_count, evaluation_count, noisy=True
    )


def with_objectives(count, variable_count, evaluation_count):
    centres = np.random.default_rng(0).uniform(-2, 2, (count, variable_count))
    return minimize(lambda x: ((x - centres) ** 2).sum(axis=1), variable_count, evaluation_count)


@register_case(VARIABLES)
def prepare_equalities_variables(n):
    return make_constrained_call(n, 500)


@register_case((100, 2000, 20_000))
def prepare_equalities_evaluations(n):
    return make_constrained_call(10, n)


@register_case(VARIABLES)
def prepare_mixture_variables(n):
    return (lambda: bharal.minimize(lambda x: compute_valley(n * x), bharal.Mixture(n)),)


@register_case(VARIABLES)
def prepare_noisy_variables(n):
    return with_noise(n, 20_000)


@register_case(FEWER_EVALUATIONS)
def prepare_noisy_evaluations(n):
    return with_noise(10, n)


@register_case((20, 10_000, 100_000))
def prepare_residuals_rows(n):
    t = np.linspace(0, 5, n)
    measured = 2 * np.exp(-0.7 * t) + 0.3 * t + np.random.default_rng(0).normal(0, 0.1, n)
    return minimize(
        lambda x: x[0] * np.exp(x[1] * t) + x[2] * t - measured, 3, 1000, residuals=True
    )


@register_case((2, 10, 100))
def prepare_residuals_variables(n):
    return minimize(lambda x: np.r_[x[1:] - np.sin(x[:-1]), x - 0.3], n, 20_000, residuals=True)


@register_case(FEWER_EVALUATIONS)
def prepare_two_objectives_evaluations(n):
    return with_objectives(2, 10, n)


@register_case(FEWER_EVALUATIONS)
def prepare_five_objectives_evaluations(n):
    return with_objectives(5, 10, n)


@register_case(VARIABLES)
def prepare_three_objectives_variables(n):
    return with_objectives(3, n, 20_000)


@register_case(VARIABLES)
def prepare_minimize_command_variables(n):
    terms = "+".join(
        f"({'+'.join(f'abs(x{i}-1)' for i in range(j, min(j + 50, n)))})" for j in range(0, n, 50)
    )
    return make_command_call("minimize", terms, *(f"--var=x{i}=0:3" for i in range(n)))


@register_case((2, 15, 150))
def prepare_minimize_command_with_mixture_and_equality_variables(n):
    names = [f"x{i}" for i in range(n)]
    cost = "+".join(f"({name} - {i % 7 / n})**2" for i, name in enumerate(names))
    options = f"--mixture={','.join(names)}", "--constraint=x0 == 2*x1", "--evaluations=2000"
    return make_command_call("minimize", cost, *options)
