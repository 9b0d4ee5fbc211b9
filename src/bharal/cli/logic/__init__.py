"""The command `bharal logic`: a small circuit from a truth table or a Boolean expression."""

import os
import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from bharal.cli import options
from bharal.cli.options import make_option
from bharal.cli.terminal import notify, print_json, print_lines, show_progress
from bharal.errors import InputError, format_count
lazy from bharal.io.source import ReadOptions
lazy from bharal.io.truth_tables import ColumnSelection, read_truth_table
lazy from bharal.logic.api import synthesize
lazy from bharal.models.logic.model import Circuit
lazy from bharal.report.contents import render_circuit
lazy from bharal.runtime.workers import connect_cluster

_SOURCE_HELP = 'A truth table (a table, .pla or .truth), or logic: "a&b | a&c" or "m(1,3)+d(0)".'
_OUTPUTS_HELP = "The output columns or equations. [default: a CSV file's last]"


@options.flatten_option_groups
def run_logic(
    source: Annotated[str, Argument(metavar="FILE|EXPRESSION", help=_SOURCE_HELP)],
    *,
    gates: Annotated[
        str, make_option("A,B", "From and, or, not, xor, nand, nor, xnor, majority and if.")
    ] = "and,or,not",
    cost: Annotated[
        str, make_option("NAME", "literals, for a formula an output; or gates, which they share.")
    ] = "literals",
    form: Annotated[
        str | None, make_option("NAME", "sop or pos: the smallest sum of products, or its dual.")
    ] = None,
    max_depth: Annotated[
        int | None, make_option("N", "With --cost gates: the most gates on any path.")
    ] = None,
    output_names: Annotated[str, make_option("A,B", _OUTPUTS_HELP, "--outputs", "--target")] = "",
    ignore: options.Ignore = "",
    features: options.Features = "",
    run_options: options.RunOptions,
    sheet: options.SheetName = None,
    encoding: options.Encoding = None,
    separator: options.Separator = None,
    header: options.Header = None,
    outputs: options.OutputOptions,
) -> None:
    """Find a small logic circuit for a truth table or an expression."""
    path = None if _is_expression(source) else Path(source)
    outputs.check_paths([path], run_options.checkpoint)
    selection = ColumnSelection(*map(_split_names, (output_names, features, ignore)))
    inputs: Any = source
    targets: Any = selection.outputs
    if path:
        overrides = ReadOptions(sheet=sheet, encoding=encoding, separator=separator, header=header)
        inputs, targets = read_truth_table(path, selection, notify, overrides)
    elif features or ignore:
        raise InputError(
            "--features and --ignore choose a file's columns, but this is an expression."
        )
    unit = "gates" if cost == "gates" else "literals in this output"
    progress = show_progress(lambda now: f"{now.size} {unit}")
    settings: dict[str, Any] = run_options.as_settings() | {"cost": cost, "max_depth": max_depth}
    settings["form"] = form
    with connect_cluster(run_options.cluster) as client, progress as observer:
        circuit = synthesize(inputs, targets, gates, executor=client, observer=observer, **settings)
    outputs.save_model(circuit)
    row_count = inputs.rows if path else 2 ** len(circuit.schema.features)
    if outputs.as_json:
        print_json(_summarize_circuit(circuit) | {"rows": row_count})
    else:
        print_lines(*circuit.lines(), _describe_size(circuit, row_count, cost))
    title = f"A circuit for {path.name if path else 'an expression'}"
    outputs.write_report(title, lambda: render_circuit(circuit, row_count))


def _split_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _is_expression(source: str) -> bool:
    """Return whether `source` has an operator, has no dot or slash, and names no existing file."""
    masked = re.sub("`[^`]*`", "name", source)
    has_operator = re.search(r"[^\w\s-]|\b(not|and|or|xor)\s", masked, re.IGNORECASE)
    return bool(has_operator) and not re.search(r"[./\\]", masked) and not os.path.lexists(source)


def _describe_size(circuit: Circuit, row_count: int, cost: str) -> str:
    size = f"{format_count(circuit.gate_count, 'gate')}, depth {circuit.depth:,}"
    exactness = f"{'' if circuit.exact else 'NOT '}exact on {format_count(row_count, 'row')}"
    if cost == "gates":
        return f"{size}, {exactness}."
    return f"{format_count(circuit.size, 'literal')}, {exactness}. That is {size}."


def _summarize_circuit(circuit: Circuit) -> dict[str, Any]:
    return {
        "model": str(circuit),
        **{name: getattr(circuit, name) for name in ("size", "sizes", "gate_count", "depth")},
        "target": ",".join(circuit.outputs),
        "outputs": list(circuit.outputs),
        "features": [feature.name for feature in circuit.schema.features],
        "exact": circuit.exact,
    }
