"""A custom problem: build the median of three numbers out of two comparisons."""

import itertools

from bharal import gep

language = gep.Language({"<": (min, 2), ">": (max, 2)}, "abc", head=7)


def count_correct_orders(program):
    return sum(program(*order) == 2 for order in itertools.permutations([1, 2, 3]))


result = gep.evolve(language, count_correct_orders, population=50, generations=1000, target=6)
print(result.program, "gives", result.program(a=9, b=4, c=7))
