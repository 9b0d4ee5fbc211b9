"""A full adder whose two outputs, a cell each, call the same automatically defined functions."""

import itertools

from bharal import gep

rows = list(itertools.product([0, 1], repeat=3))
language = gep.Language("AOX", "abc", head=3, genes=3, cells=2, cell_head=3)
fitness = gep.hits(rows, [(sum(row) % 2, sum(row) // 2) for row in rows])

result = gep.evolve(language, fitness, population=30, generations=5000, seed=2)
print(f"{result.program} gets {result.fitness:.0f} of 16 in generation {result.generations}")
print(result.program.draw())
print("1 + 1 + 0 gives the sum and carry", *map(int, result.program(a=1, b=1, c=0)))
