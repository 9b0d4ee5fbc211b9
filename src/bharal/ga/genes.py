"""The types that the genetic operators share.

A crossover takes two arrays of parents, one parent per row, and returns two arrays of children.
A mutation takes one array and returns one. Neither modifies its arguments.
"""

from typing import Any, Protocol

from numpy.typing import NDArray

Genes = NDArray[Any]  # one individual per row
Children = tuple[Genes, Genes]


class GeneSpace(Protocol):
    """The properties of a search space that the operators use."""

    @property
    def width(self) -> int:
        """The number of genes in an individual."""

    @property
    def limits(self) -> tuple[Any, Any]:
        """The lower and upper bounds: scalars, or arrays with one entry per gene."""
