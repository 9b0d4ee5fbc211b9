"""Ferreira's reference problem: Majority(a, b, c) from AND, OR and NOT, in a population of 10."""

import itertools

from bharal import gep

rows = list(itertools.product([0, 1], repeat=3))
language = gep.Language("AON", "abc", head=3, genes=2, link="O")
fitness = gep.hits(rows, [sum(row) >= 2 for row in rows])

result = gep.evolve(language, fitness, population=10, generations=1000)
print(f"{result.program} gets {result.fitness:.0f} of 8 in generation {result.generations}")
print(result.program.draw())
