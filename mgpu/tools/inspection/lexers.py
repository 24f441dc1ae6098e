"""Syntax colouring for each stage."""

from typing import Any, ClassVar

from pygments import token
from pygments.lexer import Lexer, RegexLexer, bygroups
from pygments.lexers.asm import LlvmLexer
from pygments.lexers.python import PythonLexer


class _AssemblyLexer(RegexLexer):
    """MLIR, PTX and SASS, a line at a time. Pygments lacks two of them, and takes recent PTX for errors."""

    tokens: ClassVar[dict[str, Any]] = {
        "root": [
            (r"//.*|/\*.*?\*/", token.Comment),
            (r'"[^"\n]*"', token.String),
            (r"[$.^]\w+:", token.Name.Label),
            (r"@!?[%\w]+", token.Name.Decorator),
            (r"%[\w#.]+|U?[RP](\d+|[ZT])\b", token.Name.Variable),
            (r"(\s*)(\.\w+|![\w.]+|(?:[fi]\d+|bf16|index|vector|memref)\b)", bygroups(token.Text, token.Keyword.Type)),
            (r"-?\d[\w.+-]*", token.Number),
            (r"[a-z]\w*(?:(?:\.|::)\w+)+|[A-Z][A-Z0-9_]+(?:\.\w+)*\b|(?:bra|ret)\b", token.Keyword),
            (r"\w+|\s+|.", token.Text),
        ]
    }


def lexer(language: str) -> Lexer:
    """Returns the lexer of "python" or of a stage."""
    kind = {"python": PythonLexer, "llvm": LlvmLexer}.get(language, _AssemblyLexer)
    return kind(stripnl=False)
