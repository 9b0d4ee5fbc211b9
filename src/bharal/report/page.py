"""The elements of a self-contained HTML page: text, tables, MathML, and figures as SVG."""

import io
import warnings
from collections.abc import Callable, Iterable
from html import escape
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from bharal import __version__
from bharal.runtime.atomic_write import PathLike, write_atomically

_CSS = """
body { margin: 0; background: #f3f5f8; color: #22272e; font: 16px/1.5 system-ui, sans-serif; }
main { max-width: 62rem; margin: 0 auto; padding: 2rem 2.5rem 3rem; background: white; }
h1 { font-size: 1.7rem; margin: 0; } h1, td, th, p { overflow-wrap: anywhere; }
h2 { font-size: 1.15rem; margin: 2.2rem 0 .6rem; padding-top: .8rem;
  border-top: 1px solid #dde2e8; }
.note, figcaption, footer { color: #5b6572; font-size: .88rem; }
.answer { margin: 1.2rem 0; padding: .3rem 1.4rem; background: #f3f7fc; overflow-x: auto;
  border-left: 4px solid #2563a8; }
.answer p:not(.note) { font-size: 1.3rem; line-height: 2.4; }
math { font-family: "Latin Modern Math", "STIX Two Math", "Cambria Math", math, serif; }
.answer p:not(.note):has(code) { line-height: 1.2; }
code { font: .88rem ui-monospace, monospace; overflow-wrap: anywhere; }
table { border-collapse: collapse; margin: .8rem 0; font-size: .92rem;
  font-variant-numeric: tabular-nums; }
th { border-bottom: 1.5px solid #22272e; } td { border-bottom: 1px solid #e6eaef; }
th, td { padding: .3rem .8rem; vertical-align: top; } [style*=right] { white-space: nowrap; }
.marked { background: #fdf0e3; font-weight: 600; }
.figures { display: flex; flex-wrap: wrap; align-items: start; gap: .5rem 1.5rem;
  overflow-x: auto; }
.block { flex: 1 1 16rem; min-width: min-content; font-size: .95rem; }
.block th, .block td { padding: .2rem .6rem; }
.block p { margin: .6rem 0; } td p { margin: 0; line-height: 2; } th:empty { padding: 0; }
th, td:first-child { overflow-wrap: normal; } .figures table { margin: .5rem 0; }
.rivals { overflow-x: auto; } .rivals th { border: 0; } .rivals math { font-size: 1.15rem; }
.rivals td:first-child { white-space: nowrap; vertical-align: middle; }
.long th { position: sticky; top: 0; background: white; }
.warning { padding: .5rem 1.4rem; background: #fdf0e3; border-left: 4px solid #d9711a; }
figure { margin: .5rem 0; max-width: 100%; width: min-content; break-inside: avoid; }
svg { max-width: calc(100vw - 5rem); height: auto; } footer { margin-top: 2.5rem; }
@media print { body { background: white; } main { padding: 0; }
  .long { max-height: none !important; } h2 { break-after: avoid; } }
"""
# Text is not converted to paths, so that the browser's fonts can show any writing system.
_SVG_PARAMS: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "bharal",
    "font.size": 9.5,
    "text.usetex": False,
}


def render_figure(
    draw: Callable[[Any], object],
    caption: str = "",
    size: tuple[float, float] = (4.7, 3.3),
    grid: tuple[int, int] = (1, 1),
) -> str:
    """Return what `draw` plots on one axes, or on a `grid` of them, as SVG of `size` inches."""
    file = io.StringIO()
    with rc_context(_SVG_PARAMS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|constrained_layout not applied")
        figure = Figure(size, layout="constrained")
        draw(figure.subplots(*grid, sharex=True, sharey=True))
        no_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(file, format="svg", metadata=no_metadata)
    svg = file.getvalue()
    return f"<figure>{svg[svg.index('<svg') :]}<figcaption>{escape(caption)}</figcaption></figure>"


def render_row(*elements: str) -> str:
    """Return a container that lays out the HTML `elements` side by side, and wraps them."""
    return f'<div class="figures">{"".join(elements)}</div>'


def render_block(*elements: str) -> str:
    """Return a container that stacks the HTML `elements` as one item of a row."""
    return f'<div class="block">{"".join(elements)}</div>'


def render_answer(*elements: str) -> str:
    """Return a highlighted container for the HTML `elements` of the main result."""
    return f'<div class="answer">{"".join(elements)}</div>'


def render_heading(title: str) -> str:
    """Return `title` as a section heading."""
    return f"<h2>{escape(title)}</h2>"


def render_paragraph(text: str, css_class: str = "") -> str:
    """Return `text` as a paragraph. `css_class` may be "note" or "warning"."""
    return f'<p class="{css_class}">{escape(text)}</p>' if css_class else f"<p>{escape(text)}</p>"


def render_note(*sentences: str) -> str:
    """Return `sentences` as one paragraph in small type."""
    return render_paragraph(" ".join(sentences), "note")


def render_code(line: str) -> str:
    """Return `line` as a monospaced paragraph."""
    return f"<p><code>{escape(line)}</code></p>"


def write_page(path: PathLike, title: str, elements: Iterable[str]) -> None:
    """Write a page of HTML `elements` to `path`. Its policy forbids scripts and fetches."""
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'; img-src data:\">"
        f"<title>{escape(title)}</title><style>{_CSS}</style>"
    )
    footer = f"<footer>Made by bharal {__version__}.</footer>"
    body = f"<h1>{escape(title)}</h1>{''.join(elements)}{footer}"
    page = f'<!doctype html>\n<html lang="en"><head>{head}</head>'
    page += f"<body><main>{body}</main></body></html>\n"
    write_atomically(path, page.encode(errors="replace"))
