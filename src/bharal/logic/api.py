"""`synthesize`: from a truth table or an expression to a circuit."""

import functools
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from bharal.data.schema import Feature, Schema
from bharal.errors import InputError, make_unknown_name_error, require_count
from bharal.logic import initialization
from bharal.logic.basis import Basis, map_formula
from bharal.logic.config import DEFAULT_CONFIG
from bharal.logic.search import GateSearch, LiteralSearch, LogicOptions, LogicSearch
from bharal.logic.truth_table import Specification, TruthTable
from bharal.logic.two_level import FORMS, minimize_two_level
from bharal.models.logic.gates import DEFAULT_GATES, Netlist, Prefix, parse_gates
from bharal.models.logic.model import Circuit
from bharal.models.logic.parser import parse_circuit, parse_minterms
from bharal.runtime import loop
from bharal.runtime.atomic_write import PathLike
from bharal.runtime.budget import Budget
from bharal.runtime.kernels.precompilation import announce_compilation
from bharal.runtime.runner import Runner, SearchSettings

COSTS = ("literals", "gates")


def synthesize(
    inputs: Any,
    outputs: Any = None,
    gates: str | Iterable[str] = DEFAULT_GATES,
    max_time: float | None = None,
    seed: int | None = 0,
    *,
    cost: str = "literals",
    form: str | None = None,
    max_depth: int | None = None,
    max_evaluations: int | None = None,
    n_jobs: int | None = None,
    executor: Any = None,
    checkpoint: PathLike | None = None,
    observer: loop.Observer | None = None,
) -> Circuit:
    """Find a small circuit for a truth table, exact on every given row.

    `inputs` is rows by variables, of 0 and 1. `outputs` is one column or several. Omitted rows and
    NaN outputs are don't-cares. Or `inputs` is text such as `"a&b | a&c"`, and `outputs` may name
    some of its equations. The text may also list minterms, as in `"m(1,3,7) + d(0,2)"`.

    With `cost="literals"` each output gets a separate formula, and `max_evaluations` is for each.
    With `cost="gates"` the outputs share one network, at most `max_depth` gates deep. `max_time`,
    in seconds, covers all outputs. If `gates` cannot express an output, it raises `InputError`.
    With `form="sop"` or `"pos"`, each output is its smallest sum of products or product of sums.
    """
    limits = max_evaluations, max_time
    settings = SearchSettings(*limits, n_jobs, seed, executor=executor, checkpoint=checkpoint)
    gate_set = parse_gates(gates)
    if not isinstance(cost, str) or cost not in COSTS:
        raise make_unknown_name_error("cost", cost, COSTS)
    if max_depth is not None:
        require_count("The depth limit", max_depth)
        if cost != "gates":
            raise InputError(f"A depth limit needs the cost 'gates', but the cost is {cost!r}.")
    if form is not None and form not in FORMS:
        raise make_unknown_name_error("form", form, FORMS)
    if form and (cost != "literals" or gate_set != set(DEFAULT_GATES)):
        raise InputError(f"The form {form!r} has its own gates and cost. Leave those options out.")
    minterms = isinstance(inputs, str) and parse_minterms(inputs, _list_output_names(outputs))
    inputs, outputs = minterms or (inputs, outputs)
    parsed = parse_circuit(inputs, _list_output_names(outputs)) if isinstance(inputs, str) else None
    if parsed is None and outputs is None:
        raise InputError("Give the outputs for these rows, or an expression such as 'a&b | ~c'.")
    if not form:
        _precompile(cost)
    budget = settings.create_budget()
    table = TruthTable.from_circuit(parsed) if parsed else TruthTable.from_columns(inputs, outputs)
    steps: tuple[Prefix, ...] = ()
    if form:
        pairs = table.deduplicate().iterate_outputs()
        formulas = tuple(minimize_two_level(*pair, form, budget) for pair in pairs)
    else:
        options = LogicOptions(gate_set, max_depth, seed, budget.is_unlimited(), DEFAULT_CONFIG)
        digested = (*table.bits, gate_set, *(("gates", max_depth) if cost == "gates" else ()))
        runner = settings.open_runner(observer, "logic", *digested)
        minimize = _minimize_gates if cost == "gates" else _minimize_literals
        steps, formulas = minimize(table, parsed, options, budget, runner)

    source, is_flat = table.source, table.is_flat or bool(minterms)
    schema = Schema(tuple(Feature(name, None, 0.0, 1.0) for name in source.columns), source.named)
    circuit = Circuit(formulas, schema, table.output_names, is_flat, False, steps)
    predicted = circuit.predict(source).reshape(source.rows, -1).T
    return replace(circuit, exact=bool((predicted == table.bits.outputs)[table.bits.care].all()))


def _list_output_names(outputs: Any) -> list[str]:
    names = [] if outputs is None else [outputs] if isinstance(outputs, str) else outputs
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise InputError("With an expression, `outputs` must be names of its equations.")
    return list(names)


@contextmanager
def _report_inexpressible(name: str, gates: frozenset[str]) -> Iterator[None]:
    try:
        yield
    except initialization.InexpressibleError as error:
        raise InputError(
            f"The gates {', '.join(sorted(gates))} cannot express {name!r}: they give only "
            f"{error}. Add a gate; nand alone can express anything."
        ) from None


def _minimize_gates(
    table: TruthTable,
    parsed: Circuit | None,
    options: LogicOptions,
    budget: Budget,
    runner_context: AbstractContextManager[Runner],
) -> tuple[tuple[Prefix, ...], tuple[Prefix, ...]]:
    """Return the steps and formulas of one network for all outputs of `table`."""
    bits, gates, config = table.deduplicate(), options.gates, options.config
    basis, input_count = Basis.from_gates(gates), int(bits.inputs.shape[1])
    weights = np.random.default_rng(options.seed).uniform(1, config.max_input_weight, input_count)
    formulas = []
    for name, pair in zip(table.output_names, bits.iterate_outputs(), strict=True):
        with _report_inexpressible(name, gates):
            codes = initialization.build_initial_formula(*pair, basis, lambda: weights, config)
        formulas.append(map_formula(codes, gates))
    netlists = [Netlist.from_formulas(input_count, (), formulas)]
    if parsed and (translated := initialization.translate_netlist(parsed.netlist(), gates)):
        netlists.insert(0, translated)
    search, evaluations = GateSearch(bits, netlists, options), 0
    with runner_context as runner:
        if search.should_run() and (runner.checkpoint or not budget.is_out_of_time()):
            search_budget = replace(budget)
            if seconds := budget.seconds:
                usual, maximum = (fraction * seconds for fraction in config.polish_time_fractions)
                reserve = min(max(usual, config.min_polish_seconds), maximum)
                search_budget.seconds = seconds - reserve
            with budget.share_clock_with(search_budget):
                run = runner.run(search, search_budget)
            evaluations = 0 if run.stop == loop.Stop.INTERRUPTED else run.evaluations
    return search.finalize_netlist(evaluations, budget).as_steps()


def _minimize_literals(
    table: TruthTable,
    parsed: Circuit | None,
    options: LogicOptions,
    budget: Budget,
    runner_context: AbstractContextManager[Runner],
) -> tuple[tuple[Prefix, ...], tuple[Prefix, ...]]:
    """Return no steps, and a formula for each output. Time that one leaves goes to the next."""
    bits, names, gates = table.deduplicate(), table.output_names, options.gates
    formulas: list[list[int]] = [[]] * len(names)
    if parsed:
        basis = Basis.from_gates(gates)
        formulas = initialization.translate_to_formulas(parsed.netlist(), basis)
    searches = []
    for name, pair, formula in zip(names, bits.iterate_outputs(), formulas, strict=True):
        with _report_inexpressible(name, gates):
            searches.append(LiteralSearch(*pair, formula, options))
    queue = sorted(filter(LiteralSearch.should_run, searches), key=lambda search: search.best_size)
    weights = [search.best_size**0.5 for search in queue]
    with runner_context as runner:
        for index, search in enumerate(queue):
            seconds = None
            if budget.seconds is not None:
                total = options.config.search_time_fraction * budget.seconds
                fraction = weights[index] / sum(weights[index:])
                seconds = (total - budget.get_elapsed_seconds()) * fraction
                if seconds <= 0 and not runner.checkpoint:
                    break
            search_budget = Budget(budget.evaluations, seconds and max(seconds, 1e-6))
            with budget.share_clock_with(search_budget):
                stop = runner.run(search, search_budget, str(index)).stop
            search.release_workspaces()
            if stop == loop.Stop.INTERRUPTED:
                break
    return (), tuple(map_formula(search.best.codes, gates) for search in searches)


@functools.cache
def _precompile(cost: str) -> None:
    """Compile the kernels for `cost`, or load them from the cache, before the clock starts."""
    inputs = np.array([[0, 0], [0, 1], [1, 0], [1, 1]], bool)
    output = inputs.all(axis=1)
    options = LogicOptions(frozenset(DEFAULT_GATES), None, 0, True, DEFAULT_CONFIG)
    with announce_compilation():
        if cost == "gates":
            table = Specification(inputs, output[None], np.ones((1, 4), bool))
            netlist = Netlist.from_formulas(2, (), [("and", 0, 1)])
            search: LogicSearch = GateSearch(table, [netlist], options)
        else:
            search = LiteralSearch(inputs, output, [], options)
        search.step(search.islands[0], 1)
