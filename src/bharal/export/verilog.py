"""A combinational module in Verilog-2001."""

from bharal.export.codegen import (
    BITWISE_FORMATS,
    create_identifiers,
    quote_for_comment,
    write_gates,
)
from bharal.models.logic.model import Circuit

_RESERVED = """
always and assign automatic begin bit bool buf bufif0 bufif1 byte case casex casez cell class cmos
config const deassign default defparam design disable do edge else end endcase endconfig
endfunction endgenerate endmodule endprimitive endspecify endtable endtask enum event for force
forever fork function generate genvar highz0 highz1 if ifnone incdir include initial inout input
instance int integer join large liblist library localparam logic macromodule medium module nand
negedge new nmos nor noshowcancelled not notif0 notif1 or output parameter pmos posedge primitive
priority pull0 pull1 pulldown pullup pulsestyle_ondetect pulsestyle_onevent rcmos real realtime ref
reg release repeat return rnmos rpmos rtran rtranif0 rtranif1 scalared showcancelled signed small
specify specparam string strong0 strong1 supply0 supply1 table task time tran tranif0 tranif1 tri
tri0 tri1 triand trior trireg type unsigned use uwire var vectored void wait wand weak0 weak1 while
wire wone wor wreal xnor xor circuit
""".split()
_GATE_FORMATS = BITWISE_FORMATS | {"not": "~{0}", "if": "({0} ? {1} : {2})"}
_GATE_FORMATS |= {"nand": "~({0} & {1})", "nor": "~({0} | {1})", "xnor": "~({0} ^ {1})"}


def write_circuit(model: Circuit) -> str:
    """Return `module circuit`, with a port for each input and output, and a wire for each step."""
    ports = create_identifiers(model.ports, _RESERVED)
    names, equations = model.equations(ports)
    nets, formulas = zip(*equations, strict=True)
    wires, values = write_gates(formulas, (), ["1'b0", "1'b1", *names], _GATE_FORMATS, "w{}_")
    assignments, port_set = [*wires, *zip(nets, values, strict=True)], set(ports)
    lines = [f"module circuit({', '.join(ports)});"]
    for index, (port, name) in enumerate(zip(ports, model.ports, strict=True)):
        direction = "input" if index < len(model.schema.features) else "output"
        lines.append(f"  {direction} {port};" + f"  // {quote_for_comment(name)}" * (port != name))
    lines += [f"  wire {net};" for net, _ in assignments if net not in port_set]
    lines += [f"  assign {net} = {_simplify_value(value)};" for net, value in assignments]
    return "\n".join([*lines, "endmodule\n"])


def _simplify_value(value: str) -> str:
    """Remove outer parentheses, and double inversions, which the grammar does not allow."""
    return (value[1:-1] if value.startswith("(") else value).replace("~~", "")
