"""With selection alone, a population drifts to the descendants of one ancestor."""

from bharal import gep


def print_ancestor_count(generation):
    if generation.number % 10 == 0:
        print(f"generation {generation.number:3}: {generation.ancestors} ancestor(s)")


language = gep.Language("+-*/", "a", head=4)
gep.evolve(
    language, lambda program: 1, population=10, rates=gep.Rates.only(), watch=print_ancestor_count
)
