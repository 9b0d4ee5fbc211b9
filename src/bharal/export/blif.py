"""The Berkeley Logic Interchange Format: a cover for each distinct gate, inversions included."""

import functools
from dataclasses import replace
from itertools import product

from bharal.export.codegen import create_identifiers, quote_for_comment
from bharal.models.logic.gates import Prefix, evaluate
from bharal.models.logic.model import Circuit


def write_circuit(model: Circuit) -> str:
    """Return `model` as `.model circuit`."""
    nets, input_count = create_identifiers(model.ports, ()), len(model.schema.features)
    pairs = zip(nets, model.ports, strict=True)
    lines = [f"# {net} is {quote_for_comment(name)}" for net, name in pairs if net != name]
    lines += [".model circuit", f".inputs {' '.join(nets[:input_count])}"]
    lines.append(f".outputs {' '.join(nets[input_count:])}")
    steps, formulas = model.netlist().as_steps()
    names, equations = replace(model, steps=steps, formulas=formulas).equations(nets)
    for name, prefix in equations:
        fanins = [*dict.fromkeys(token for token in prefix if isinstance(token, int))]
        gate = tuple(fanins.index(token) if isinstance(token, int) else token for token in prefix)
        cubes = _find_cover(gate, len(fanins))
        lines.append(" ".join([".names", *(names[index] for index in fanins if cubes), name]))
        lines += [f"{cube} 1".lstrip() for cube in cubes]
    return "\n".join([*lines, ".end\n"])


@functools.cache
def _find_cover(gate: Prefix, input_count: int) -> list[str]:
    """Return the essential prime implicants of `gate`, which suffice for any one gate."""
    on_set = {row for row in product((0, 1), repeat=input_count) if evaluate(gate, row, 0) & 1}
    cubes = {
        "".join(signs): set(product(*((0, 1) if sign == "-" else (int(sign),) for sign in signs)))
        for signs in product("10-", repeat=input_count)
    }
    implicants = {cube: rows for cube, rows in cubes.items() if rows <= on_set}
    row_sets = implicants.values()
    primes = {c: rows for c, rows in implicants.items() if not any(rows < x for x in row_sets)}
    return [c for c in primes if primes[c].difference(*(primes[x] for x in primes if x != c))]
