"""A `Language` of symbols, and a `Program`: a chromosome that can be called, printed and drawn."""

import inspect
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from bharal.errors import InputError, make_unknown_name_error, require_count
from bharal.expression.primitives import OPS_BY_NAME, PRIMITIVES, Op, Precedence
from bharal.expression.printer import format_number, needs_parentheses, quote_name
from bharal.gep import chromosome as karva
from bharal.gep.chromosome import CONSTANT, LOCUS, Alphabet, Chromosome
from bharal.gep.operators import MAX_CONSTANT_COUNT, bind_constants
from bharal.models.logic.gates import GATES

type FunctionSet = str | Iterable[str] | Mapping[str, Any]

MAX_CHROMOSOME_LENGTH = 100_000
# Ferreira's symbols. Any other primitive or gate is specified by its name.
OPS_BY_LETTER = {"+": Op.ADD, "-": Op.SUB, "*": Op.MUL, "/": Op.DIV, "Q": Op.SQRT}
_GATES_BY_LETTER = {"N": "not", "A": "and", "O": "or", "X": "xor", "D": "nand", "R": "nor"}
_GATES_BY_LETTER |= {"I": "if", "M": "majority"}


class GeneFunction(NamedTuple):
    """A member of the function set. `op` is set if the compiled evaluator supports it."""

    symbol: str
    arity: int
    apply: Callable[..., Any]
    op: Op | None = None


class ProgramNode(NamedTuple):
    """A node of an expression tree, whose `meaning` is a function, terminal index or constant."""

    label: str
    meaning: GeneFunction | int | float
    args: tuple[ProgramNode, ...] = ()


def _resolve_function(symbol: str, definition: Any = None) -> GeneFunction:
    """Return the function of a name, callable or `(callable, arity)`; by default of `symbol`."""
    if isinstance(definition, tuple):
        return GeneFunction(symbol, operator.index(definition[1]), definition[0])
    if callable(definition):
        return GeneFunction(symbol, _infer_arity(symbol, definition), definition)
    name = symbol if definition is None else definition
    if (op := OPS_BY_LETTER.get(name, OPS_BY_NAME.get(name))) is not None:
        return GeneFunction(symbol, PRIMITIVES[op].arity, PRIMITIVES[op].numpy, op)
    if (gate := GATES.get(_GATES_BY_LETTER.get(name, name))) is None:
        known_names = [*OPS_BY_LETTER, *_GATES_BY_LETTER, *OPS_BY_NAME, *GATES]
        raise make_unknown_name_error("function", name, known_names)
    to_booleans = partial(np.asarray, dtype=bool)
    return GeneFunction(symbol, gate.arity, lambda *args: gate.apply(*map(to_booleans, args)))


def _infer_arity(symbol: str, function: Callable[..., Any]) -> int:
    if isinstance(function, np.ufunc):
        return function.nin
    with suppress(ValueError):  # a built-in function may have no signature
        parameters = inspect.signature(function).parameters.values()
        kinds = [parameter.kind for parameter in parameters if parameter.default is parameter.empty]
        if arity := sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds):
            return arity
    raise InputError(f"Cannot tell the arity of {symbol!r}. Give it as (function, arity).")


class Language:
    """The function set and terminal set, and how genes are built from them and linked.

    `functions` is a string of Ferreira's letters such as "+-*/" or "AON", a list of names, or a
    dict from a symbol to a custom function. `link` is a letter, a name or a function. With
    `constants=(low, high)`, the terminal `?` stands for a random numerical constant.

    With `cells`, that many homeotic genes replace the link. Each is a main program, whose terminals
    0, 1, ... call the other genes as automatically defined functions (ADFs). `cell_head` and
    `cell_functions` default to `head` and `functions`.
    """

    def __init__(
        self,
        functions: FunctionSet,
        terminals: Iterable[str],
        head: int,
        genes: int = 1,
        link: Any = "+",
        constants: tuple[float, float] | None = None,
        *,
        cells: int = 0,
        cell_head: int | None = None,
        cell_functions: FunctionSet | None = None,
    ) -> None:
        require_count("head", head)
        require_count("genes", genes, maximum=MAX_CHROMOSOME_LENGTH)
        require_count("cells", cells, minimum=0)
        definitions = functions if isinstance(functions, Mapping) else dict.fromkeys(functions)
        self.functions = [_resolve_function(*item) for item in definitions.items()]
        self.terminals = list(terminals)
        self.head, self.genes, self.constants, self.cells = head, genes, constants, cells
        if not self.functions or not self.terminals:
            raise InputError("Expected at least one function and one terminal.")
        if isinstance(link, str):
            self.link = _resolve_function(link, definitions.get(link))
        else:
            self.link = _resolve_function("link", link)
        if not cells and (self.link.arity < 2 or (genes - 1) % (self.link.arity - 1)):
            raise InputError(f"A link of {self.link.arity} argument(s) cannot join {genes} genes.")
        self._assign_codes()
        self.gene_length = self.alphabet.gene_length
        self.domain = self.gene_length - head if constants else 0  # Dc is as long as the tail
        self.compiled = all(function.op is not None for function in self.functions)
        self.homeotic: Language | None = None  # the language of the homeotic genes
        chromosome_length = genes * self.gene_length
        if cells:
            cell_functions = definitions if cell_functions is None else cell_functions
            cell_head = head if cell_head is None else cell_head
            adf_symbols = map(str, range(genes))
            self.homeotic = Language(cell_functions, adf_symbols, cell_head, cells, "add")
            chromosome_length += cells * self.homeotic.gene_length
        elif cell_head is not None or cell_functions is not None:
            raise InputError("cell_head and cell_functions are for homeotic genes: set cells=1.")
        if chromosome_length > MAX_CHROMOSOME_LENGTH:
            limit = f"at most {MAX_CHROMOSOME_LENGTH:,} symbols"
            raise InputError(f"A chromosome may have {limit}, but has {chromosome_length:,}.")

    def _assign_codes(self) -> None:
        """Give each primitive its opcode, and custom functions the codes after all opcodes."""
        self.by_code = {
            len(Op) + index if function.op is None else int(function.op): function
            for index, function in enumerate(self.functions)
        }
        self.symbols = {code: function.symbol for code, function in self.by_code.items()}
        self.symbols |= {karva.variable(index): name for index, name in enumerate(self.terminals)}
        self.symbols |= {CONSTANT: "?"} if self.constants else {}
        expected_count = len(self.functions) + len(self.terminals) + bool(self.constants)
        if len(set(self.symbols.values())) < expected_count:
            raise InputError("Each function and terminal needs a distinct symbol and meaning.")
        arity = np.zeros(max(self.by_code) + 1, np.int32)
        arity[list(self.by_code)] = [function.arity for function in self.by_code.values()]
        terminals = np.array([code for code in self.symbols if code < 0], np.int32)
        self.alphabet = Alphabet(np.array([*self.by_code], np.int32), terminals, arity, self.head)

    def join(self, values: list[Any], link: Callable[..., Any]) -> Any:
        """Fold the genes' `values` from the left with `link`, which may take over two arguments."""
        result, step = values[0], self.link.arity - 1
        for start in range(1, len(values), step):
            result = link(result, *values[start : start + step])
        return result


class Program:
    """A `chromosome` as a function, with one positional or keyword argument per terminal.

    Arguments may be arrays. `homeotic` has the homeotic genes, which come last in the Karva text.
    """

    def __init__(
        self, language: Language, chromosome: Chromosome, homeotic: Chromosome | None = None
    ) -> None:
        if (homeotic is None) != (language.homeotic is None):
            raise InputError(f"Expected {language.cells} homeotic gene(s), as the language has.")
        self.language, self.chromosome = language, chromosome.copy()
        self.homeotic = None if homeotic is None else homeotic.copy()
        if language.domain:
            bind_constants(self.chromosome, language.gene_length)

    @classmethod
    def from_karva(
        cls, language: Language, text: str, constants: Sequence[Sequence[float]] = ()
    ) -> Program:
        """Parse the Karva `text` that `str` gives. `constants` has each gene's array for Dc."""
        tokens = text.split() if _needs_spaces(language) else list("".join(text.split()))
        cell_language, width = language.homeotic, language.gene_length + language.domain
        end, cell_length = language.genes * width, cell_language.gene_length if cell_language else 0
        if len(tokens) != end + language.cells * cell_length:
            expected = f"{language.genes} gene(s) of {width} symbols"
            expected += f" and {language.cells} of {cell_length}" if cell_language else ""
            raise InputError(f"Expected {expected}, but the text ends at position {len(tokens)}.")
        chromosome = _parse_genes(language, tokens[:end], 0, "gene")
        if constant_count := min(language.domain, MAX_CONSTANT_COUNT):
            if np.shape(constants) != (language.genes, constant_count):
                expected = f"{constant_count} constants for each of {language.genes} gene(s)"
                raise InputError(f"Expected {expected}, but got the shape {np.shape(constants)}.")
            chromosome["number"][:, language.gene_length :][:, :constant_count] = constants
        if cell_language is None:
            return cls(language, chromosome)
        cells = _parse_genes(cell_language, tokens[end:], end, "homeotic gene")
        return cls(language, chromosome, cells)

    def __str__(self) -> str:
        """Return the Karva text, with spaces between symbols if any has several characters."""
        tokens = _format_genes(self.language, self.chromosome)
        if self.language.homeotic and self.homeotic is not None:
            tokens += _format_genes(self.language.homeotic, self.homeotic)
        return (" " if _needs_spaces(self.language) else "").join(tokens)

    def __repr__(self) -> str:
        return f"Program({str(self)!r})"

    @property
    def constants(self) -> list[list[float]]:
        """Each gene's array of constants."""
        start = self.language.gene_length
        return self.chromosome["number"][:, start : start + MAX_CONSTANT_COUNT].tolist()

    @cached_property
    def trees(self) -> list[ProgramNode]:
        """Each gene's expression tree."""
        return _decode_genes(self.language, self.chromosome)

    @cached_property
    def cells(self) -> list[ProgramNode]:
        """Each homeotic gene's main program, whose terminals are indices of `trees`."""
        language, genes = self.language.homeotic, self.homeotic
        return _decode_genes(language, genes) if language and genes is not None else []

    @cached_property
    def tree(self) -> ProgramNode:
        """The linked trees of the genes; or the first cell, with its ADFs inlined."""
        if self.cells:
            return fold_tree(self.cells[0], self.trees.__getitem__, _make_call)
        return self.language.join(self.trees, lambda *args: _make_call(self.language.link, args))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Return the value, or a tuple for several cells. Division by 0 is an `ArithmeticError`."""
        terminals = self.language.terminals
        if len(args) > len(terminals) or set(kwargs) != set(terminals[len(args) :]):
            raise InputError(f"Expected a value for each of the terminals {', '.join(terminals)}.")
        inputs = [*args, *(kwargs[name] for name in terminals[len(args) :])]
        if not self.cells:
            return _evaluate_tree(self.tree, inputs.__getitem__)
        outputs = tuple(evaluate_cell() for evaluate_cell in self.expressed(inputs))
        return outputs if len(outputs) > 1 else outputs[0]

    def expressed(self, inputs: Sequence[Any]) -> list[Callable[[], Any]]:
        """Return a function per cell that evaluates it on `inputs`. ADFs are lazy and memoized."""
        evaluate_adf = cache(lambda index: _evaluate_tree(self.trees[index], inputs.__getitem__))
        return [partial(_evaluate_tree, cell, evaluate_adf) for cell in self.cells]

    def to_infix(self) -> str:
        """Return the linked genes in ordinary notation; or an equation for each ADF and cell."""
        names = [*map(quote_name, self.language.terminals)]
        if not self.cells:
            return _format_infix(self.tree, names)
        adf_names = [f"ADF{index}" for index in range(len(self.trees))]
        adfs = zip(adf_names, self.trees, strict=True)
        lines = [f"{name} = {_format_infix(tree, names)}" for name, tree in adfs]
        lines += [
            f"cell{i} = {_format_infix(cell, adf_names)}" for i, cell in enumerate(self.cells)
        ]
        return "\n".join(lines)

    def draw(self) -> str:
        """Return the tree of each gene as text, for a terminal."""

        def iter_lines(node: ProgramNode, prefix: str, indent: str) -> Iterator[str]:
            yield prefix + node.label
            for number, child in enumerate(node.args, 1):
                branch, padding = ("└─ ", "   ") if number == len(node.args) else ("├─ ", "│  ")
                yield from iter_lines(child, indent + branch, indent + padding)

        blocks = ([key, *iter_lines(tree, "  ", "  ")] for key, tree in self._label_trees().items())
        return "\n".join(line for block in blocks for line in block)

    def to_graphviz(self) -> str:
        """Return DOT source for the linked tree, or for each ADF and cell under its title."""
        titled_trees = [ProgramNode(key, 0, (tree,)) for key, tree in self._label_trees().items()]
        queue, lines = titled_trees if self.cells else [self.tree], []
        for index, node in enumerate(queue):  # breadth-first: the queue grows during iteration
            label = node.label.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
            lines.append(f'  n{index} [label="{label}"];')
            lines += [f"  n{index} -> n{len(queue) + offset};" for offset in range(len(node.args))]
            queue += node.args
        return "\n".join(["digraph {", "  ordering=out;", *lines, "}"])

    def _label_trees(self) -> dict[str, ProgramNode]:
        if not self.cells:
            return {f"gene {number}": tree for number, tree in enumerate(self.trees, 1)}
        adfs = {f"ADF {index}": tree for index, tree in enumerate(self.trees)}
        return adfs | {f"cell {index}": tree for index, tree in enumerate(self.cells)}


def fold_tree(
    node: ProgramNode, on_terminal: Callable[[int], Any], on_call: Callable[..., Any]
) -> Any:
    """Fold `node` bottom-up by `on_terminal(index)` and `on_call(function, arguments)`."""
    if isinstance(node.meaning, GeneFunction):
        return on_call(node.meaning, [fold_tree(arg, on_terminal, on_call) for arg in node.args])
    return on_terminal(node.meaning) if isinstance(node.meaning, int) else node.meaning


def _format_infix(tree: ProgramNode, names: Sequence[str]) -> str:
    """Return `tree` as text. A gate or a custom function is written as a call of its symbol."""

    def format_node(node: ProgramNode) -> tuple[str, Precedence]:
        if isinstance(meaning := node.meaning, int):
            return names[meaning], Precedence.ATOM
        if not isinstance(meaning, GeneFunction):
            return format_number(
                float(meaning)
            ), Precedence.SIGN if meaning < 0 else Precedence.ATOM
        operands = [*map(format_node, node.args)]
        if meaning.op is None:
            return f"{meaning.symbol}({', '.join(text for text, _ in operands)})", Precedence.ATOM
        outer = PRIMITIVES[meaning.op].precedence
        texts = [
            f"({text})" if needs_parentheses(outer, inner, index) else text
            for index, (text, inner) in enumerate(operands)
        ]
        return PRIMITIVES[meaning.op].format_string.format(*texts), outer

    return format_node(tree)[0]


def _evaluate_tree(tree: ProgramNode, get_terminal: Callable[[int], Any]) -> Any:
    with np.errstate(all="raise", under="ignore"):  # no operator is protected
        return fold_tree(tree, get_terminal, lambda function, args: function.apply(*args))


def _make_call(function: GeneFunction, args: Iterable[ProgramNode]) -> ProgramNode:
    return ProgramNode(function.symbol, function, tuple(args))


def _decode_genes(language: Language, genes: Chromosome) -> list[ProgramNode]:
    def make_leaf(symbol: int, number: float) -> ProgramNode:
        if symbol == CONSTANT:
            return ProgramNode(f"{number:.7g}", number)
        return ProgramNode(language.symbols[symbol], karva.get_column_index(symbol))

    def make_branch(symbol: int, args: list[ProgramNode]) -> ProgramNode:
        return _make_call(language.by_code[symbol], args)

    return [karva.decode(gene, language.alphabet.arity, make_leaf, make_branch) for gene in genes]


def _format_genes(language: Language, genes: Chromosome) -> list[str]:
    loci = (locus for gene in genes["symbol"].tolist() for locus in enumerate(gene))
    return [language.symbols[code] if i < language.gene_length else str(code) for i, code in loci]


def _parse_genes(language: Language, tokens: list[str], offset: int, kind: str) -> Chromosome:
    """Parse `tokens`. Errors count positions from `offset`, and call a gene a `kind`."""
    codes = {symbol: code for code, symbol in language.symbols.items()}
    head, tail = ("head", codes), ("tail", {s: code for s, code in codes.items() if code < 0})
    domain = "domain Dc", {str(i): i for i in range(min(language.domain, MAX_CONSTANT_COUNT))}
    genes = np.zeros((language.genes, language.gene_length + language.domain), LOCUS)
    for index, token in enumerate(tokens):
        gene_index, position = divmod(index, genes.shape[1])
        is_coding = position < language.gene_length
        region, allowed = head if position < language.head else tail if is_coding else domain
        if token not in allowed:
            raise InputError(
                f"Position {offset + index} has {token[:20]!r}, but lies in the {region} of {kind} "
                f"{gene_index}, which may hold only {' '.join(allowed)}. Positions count from 0."
            )
        genes["symbol"][gene_index, position] = allowed[token]
    return genes


def _needs_spaces(language: Language) -> bool:
    has_long_symbol = any(len(symbol) != 1 for symbol in language.symbols.values())
    return has_long_symbol or bool(language.homeotic and _needs_spaces(language.homeotic))
