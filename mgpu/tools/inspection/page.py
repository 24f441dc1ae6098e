"""One self-contained page, with each kernel's Python, MLIR, LLVM IR, PTX and SASS side by side.

Every block of code has a `data-line` that numbers its line of Python. The script joins blocks by that alone, so no
text of the user's reaches it.
"""

import base64
import collections
import hashlib
import importlib.resources
import linecache
import string
from collections.abc import Iterator, Mapping, Sequence
from html import escape

import pygments
from pygments.formatters.html import HtmlFormatter
from pygments.token import Name, Operator, Punctuation, Text, Whitespace

from mgpu.ir.locations import SourceLine
from mgpu.tools import terminal
from mgpu.tools.inspection import summary
from mgpu.tools.inspection.lexers import lexer
from mgpu.tools.inspection.listings import STAGES, Listings, Stretch

# These have no colour, and their tags would double the page.
_PLAIN = (Name, Operator, Punctuation, Whitespace)
_HEADINGS = {"python": "Python", "mlir": "MLIR", "llvm": "LLVM IR", "ptx": "PTX", "sass": "SASS"}


def _asset(name: str) -> str:
    return importlib.resources.files(__package__).joinpath(name).read_text("utf-8")


def _coloured_lines(code: str, language: str) -> list[str]:
    tokens = ((Text if kind in _PLAIN else kind, text) for kind, text in lexer(language).get_tokens(code + "\n"))
    return pygments.format(tokens, HtmlFormatter(nowrap=True)).split("\n")


def _stage(stage: str, stretches: Sequence[Stretch], numbers: Mapping[SourceLine, int]) -> Iterator[str]:
    lines = iter(_coloured_lines("\n".join(stretch.abridged for stretch in stretches), stage))
    for source, text in stretches:
        own = [next(lines) for _ in text.split("\n")]
        link = f' data-line="{numbers[source]}"' if source else ""
        yield f'<div{link} class="run" style="--lines:{len(own)}">{"<br>".join(own)}</div>'


def _python(listings: Listings, numbers: Mapping[SourceLine, int]) -> Iterator[str]:
    for file, _ in collections.Counter(line.file for line in numbers).most_common():
        yield f"<h3>{escape(terminal.short_path(file))}</h3>"
        lines = _coloured_lines("".join(linecache.getlines(file)).rstrip("\n"), "python")[:-1]
        # Code from `exec` or a prompt has lines, but no text.
        lines += [""] * (max(line.line for line in numbers if line.file == file) - len(lines))
        for number, code in enumerate(lines, 1):
            line = SourceLine(file, number)
            link = f' data-line="{numbers[line]}"' if line in numbers else ""
            count = f'<b title="SASS instructions">{len(listings.opcodes.get(line, ())) or ""}</b>'
            indent = len(code) - len(code.lstrip(" "))
            yield f'<div{link} style="--hang:{indent + 14}ch"><i>{number}</i>{count}{code}</div>'


def _summary(listings: Listings) -> Iterator[str]:
    sections = summary.sections(listings)
    gist = " · ".join(f"{x.title}: {x.text}" for x in sections if x.title in ("Registers", "Shared memory", "Warning"))
    yield f"<details><summary>{escape(gist)}</summary><table>"
    for section in sections:
        yield f'<tr class="section"><th>{section.title}</th><td colspan="3">{escape(section.text)}</td></tr>'
        for label, figure, (start, end), detail in section.rows:
            bar = f'<div class="bar"><div style="margin-left:{start:.2%};width:{end - start:.2%}"></div></div>'
            yield f"<tr><td>{escape(label)}</td><td>{figure}</td><td>{bar}</td><td>{escape(detail)}</td></tr>"
    yield "</table></details>"


def _kernel(listings: Listings) -> str:
    sources = dict.fromkeys(x.source for stage in STAGES for x in listings.stage(stage) if x.source)
    numbers = {source: number for number, source in enumerate(sources)}
    panes = {"python": _python(listings, numbers), **{x: _stage(x, listings.stage(x), numbers) for x in STAGES}}
    columns = "".join(
        f'<section data-stage="{stage}"><h2>{_HEADINGS[stage]} <button hidden title="Go to the next stretch"></button>'
        f'</h2><div class="code" tabindex="0">{"".join(blocks)}</div></section>'
        for stage, blocks in panes.items()
    )
    return f"<article>{''.join(_summary(listings))}<main>{columns}</main></article>"


def render(title: str, kernels: Mapping[str, Listings]) -> str:
    """Returns the page for kernels, which are keyed by their titles."""
    script = _asset("page.js")
    return string.Template(_asset("page.html")).substitute(
        title=escape(title),
        style=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        choices="".join(f"<option>{escape(name)}</option>" for name in kernels),
        switches="".join(
            f'<label><input type="checkbox" value="{stage}"{" checked" * (stage != "llvm")}> {heading}</label>'
            for stage, heading in _HEADINGS.items()
        ),
        kernels="".join(map(_kernel, kernels.values())),
    )
