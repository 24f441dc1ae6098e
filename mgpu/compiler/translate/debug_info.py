"""The metadata behind PTX's `.file` and `.loc` directives."""

import re
import urllib.parse
from typing import Any

from mgpu.compiler.translate.llvm_types import quoted
from mgpu.ir import locations

UNKNOWN_LINE = locations.SourceLine("<kernel>", 0)

# ptxas cannot read quotes or escapes in a `.file` name.
_UNSAFE_IN_FILE_NAME = re.compile(r'[^ -~]|["\\]')


class DebugInfo:
    """A module's numbered metadata nodes."""

    def __init__(self, entry: str, home: locations.SourceLine | None) -> None:
        self._nodes: list[str] = []
        self._scopes: dict[str, str] = {}
        self._lines: dict[locations.SourceLine, str] = {}
        self._attachments: dict[Any, str] = {}
        self._home = home or UNKNOWN_LINE
        file = self._file(self._home.file)
        # LineTablesOnly would make ptxas produce a debug build.
        unit = self.node(
            f"distinct !DICompileUnit(language: DW_LANG_C, file: {file}, isOptimized: true, "
            "emissionKind: DebugDirectivesOnly)"
        )
        self.subprogram = self.node(
            f'distinct !DISubprogram(name: "{entry}", file: {file}, line: {self._home.line}, '
            f"type: !DISubroutineType(types: !{{}}), spFlags: DISPFlagDefinition | DISPFlagOptimized, unit: {unit})"
        )
        version = self.node('!{i32 2, !"Debug Info Version", i32 3}')
        self._header = f"!llvm.dbg.cu = !{{{unit}}}\n!llvm.module.flags = !{{{version}}}"

    def node(self, text: str) -> str:
        """Adds a node and returns its name. `SELF` at the head of its list stands for the node itself."""
        name = f"!{len(self._nodes)}"
        self._nodes.append(f"{name} = " + re.sub(r"^distinct !\{SELF", "distinct !{" + name, text))
        return name

    def attachment(self, location: Any) -> str:
        """Returns the `, !dbg !N` that ends an instruction at this MLIR location."""
        key = location.attr
        if (attachment := self._attachments.get(key)) is None:
            attachment = self._attachments[key] = f", !dbg {self._line(locations.source_line(location) or self._home)}"
        return attachment

    def line_of(self, instruction: str) -> locations.SourceLine | None:
        """Returns the user's line behind one line of the module's text."""
        return next((line for line, name in self._lines.items() if instruction.endswith(f"!dbg {name}")), None)

    def _line(self, line: locations.SourceLine) -> str:
        if line.file not in self._scopes:
            scope = f"!DILexicalBlockFile(scope: {self.subprogram}, file: {self._file(line.file)}, discriminator: 0)"
            self._scopes[line.file] = self.node(scope)
        if line not in self._lines:
            self._lines[line] = self.node(f"!DILocation(line: {line.line}, scope: {self._scopes[line.file]})")
        return self._lines[line]

    def _file(self, path: str) -> str:
        safe = _UNSAFE_IN_FILE_NAME.sub(lambda match: urllib.parse.quote(match[0], errors="replace"), path)
        return self.node(f'!DIFile(filename: {quoted(safe.encode())}, directory: "")')

    def __str__(self) -> str:
        return "\n".join([self._header, *self._nodes])
