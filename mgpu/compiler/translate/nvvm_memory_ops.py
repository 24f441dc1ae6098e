"""The `nvvm` ops that take pointers, which Mosaic GPU uses: mbarriers, copies, matrix moves and tensor memory.

A spelling gets the op, and its operands and `results` by name, as the text that stands for them in inline PTX.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

from mgpu.compiler.translate.builder import RULES, Builder, flag
from mgpu.compiler.translate.inline_asm import REGISTERS, constraint_for, to_register
from mgpu.compiler.translate.llvm_types import Val, quoted
from mgpu.ir import targets, types
from mgpu.ir.attributes import keyword
from mgpu.ir.bindings import Operation, Value, llvm

_SPACES = {types.GENERIC_SPACE: "", types.SHARED_SPACE: ".shared::cta", types.CLUSTER_SPACE: ".shared::cluster"}


class _Fields:
    """An op's operands, under the names that MLIR gives them. One that is left out is None."""

    def __init__(self, b: Builder, op: Operation, result_count: int) -> None:
        self.op, self.inputs, self._builder, self._first = op, list[Val](), b, result_count
        self.results = _vector([f"${i}" for i in range(result_count)])

    def __getattr__(self, name: str) -> Any:
        operand = getattr(self.op.opview, name, None)
        return (
            self._text(operand) if isinstance(operand, Value) else operand and _vector(list(map(self._text, operand)))
        )

    def _text(self, operand: Value) -> str:
        self.inputs.append(self._builder.values[operand])
        return f"${self._first + len(self.inputs) - 1}"

    def case(self, name: str, default: str = "") -> str:
        """Returns the case of an enum attribute."""
        return keyword(self.op.attributes[name]) if name in self.op.attributes else default

    @property
    def space(self) -> str:
        """The state space of the first operand."""
        return _SPACES[self.op.operands[0].type.address_space]

    @property
    def group(self) -> str:
        """How many blocks a tcgen05 instruction is for."""
        return f"cta_group::{self.case('group', '1')[-1]}"


def _vector(operands: list[str]) -> str:
    return "{" + ", ".join(operands) + "}"


def _list(*operands: str | None) -> str:
    return ", ".join(filter(None, operands))


def _arrive_expecting(x: _Fields) -> str:
    # MLIR spells the predicated form as inline PTX of its own, which drops the scope.
    order = "" if x.op.opview.predicate is not None else f".release.{x.case('scope', 'cta')}"
    return f"mbarrier.arrive.expect_tx{order}{x.space}.b64 {'$0' if x.op.results else '_'}, [{x.addr}], {x.txcount};"


def _test(x: _Fields) -> str:
    parity = ".parity" * (x.op.operands[1].type.width == 32)
    return f"mbarrier.test_wait{parity}.acquire.{x.case('scope', 'cta')}{x.space}.b64 $0, [{x.addr}], {x.stateOrPhase};"


def _wait(x: _Fields) -> str:
    poll = f"mbarrier.try_wait.parity{x.space}.b64 done, [{x.addr}], {x.phase}, {x.ticks};"
    return f"{{ .reg .pred done; poll: {poll} @!done bra poll; }}"


def _box(x: _Fields) -> tuple[str, str]:
    if x.case("mode", "tile") != "tile":
        raise NotImplementedError(f"mgpu cannot compile `{x.op.name}` in the mode {x.case('mode')}. Use inline PTX.")
    return f"cp.async.bulk.tensor.{len(x.op.opview.coordinates)}d", f"[{x.tmaDescriptor}, {x.coordinates}]"


def _tma_load(x: _Fields) -> str:
    (name, box), mask = _box(x), x.multicastMask
    form = "mbarrier::complete_tx::bytes" + ".multicast::cluster" * bool(mask) + f".{x.group}" * bool(x.case("group"))
    space = "shared::cta" if flag(x.op, "isCTAOnly") else "shared::cluster"
    return f"{name}.{space}.global.{form} {_list(f'[{x.dstMem}]', box, f'[{x.mbar}]', mask)};"


def _tma_store(x: _Fields) -> str:
    return "{}.global.shared::cta.bulk_group {}, [{}];".format(*_box(x), x.srcMem)


def _prefetch(x: _Fields) -> str:
    return f"prefetch.{'tensormap' if flag(x.op, 'tensormap') else x.case('cacheLevel')} [{x.addr}];"


def _cp_async(x: _Fields) -> str:
    operands = _list(f"[{x.dst}]", f"[{x.src}]", str(x.op.attributes["size"].value), x.cpSize)
    return f"cp.async.{x.case('modifier')}.shared.global {operands};"


def _matrices(x: _Fields, count: int) -> str:
    rows, columns = re.findall(r"\d+", str(x.op.attributes["shape"]))
    return f"sync.aligned.m{rows}n{columns}.x{count}{'.trans' * (x.case('layout') == 'col')}.shared.{x.case('eltType')}"


def _commit(group: str, barrier: str, mask: str | None) -> str:
    form = f"{group}.mbarrier::arrive::one.shared::cluster{'.multicast::cluster' * bool(mask)}"
    return f"tcgen05.commit.{form}.b64 {_list(f'[{barrier}]', mask)};"


def _tcgen05_copy(x: _Fields) -> str:
    if "srcFormat" in x.op.attributes:
        raise NotImplementedError("mgpu cannot compile a `nvvm.tcgen05.cp` that widens its source. Use inline PTX.")
    spread = re.sub("(?<=warpx2)_", "::", f".{x.case('multicast', 'none')}").removesuffix(".none")
    return f"tcgen05.cp.{x.group}.{x.case('shape').removeprefix('shape_')}{spread} [{x.taddr}], {x.smem_desc};"


def _intrinsic(x: _Fields) -> str:
    """jax 0.10 calls LLVM's intrinsic for a commit."""
    name = x.op.attributes["intrin"].value
    if not (found := re.fullmatch(r"llvm\.nvvm\.tcgen05\.commit(?:\.mc)?(?:\.shared)?\.cg(\d)", name)):
        raise NotImplementedError(f"mgpu cannot compile `{x.op.name}` of `{name}`. Use inline PTX.")
    barrier, *mask = x.args.strip("{}").split(", ")
    return _commit(f"cta_group::{found[1]}", barrier, next(iter(mask), None))


# Each op's spelling, and the feature that it needs.
_SPELLINGS: dict[str, tuple[Callable[[_Fields], str], str | None]] = {
    "nvvm.mbarrier.init": (lambda x: f"mbarrier.init{x.space}.b64 [{x.addr}], {x.count};", "mbarrier"),
    "nvvm.mbarrier.arrive.expect_tx": (_arrive_expecting, "tma"),
    "nvvm.mbarrier.arrive.nocomplete": (
        lambda x: f"mbarrier.arrive.noComplete{x.space}.b64 $0, [{x.addr}], {x.count};",
        "mbarrier",
    ),
    "nvvm.mbarrier.test.wait": (_test, "mbarrier"),
    "nvvm.mbarrier.try_wait.parity": (_wait, "tma"),
    "nvvm.cp.async.bulk.tensor.shared.cluster.global": (_tma_load, "tma"),
    "nvvm.cp.async.bulk.tensor.global.shared.cta": (_tma_store, "tma"),
    "nvvm.prefetch": (_prefetch, None),
    "nvvm.cp.async.shared.global": (_cp_async, "cp.async"),
    "nvvm.cp.async.mbarrier.arrive": (
        lambda x: f"cp.async.mbarrier.arrive{'.noinc' * flag(x.op, 'noinc')}{x.space}.b64 [{x.addr}];",
        "cp.async",
    ),
    "nvvm.ldmatrix": (lambda x: f"ldmatrix.{_matrices(x, x.op.attributes['num'].value)} {x.results}, [{x.ptr}];", None),
    "nvvm.stmatrix": (lambda x: f"stmatrix.{_matrices(x, len(x.op.operands) - 1)} [{x.ptr}], {x.sources};", "tma"),
    "nvvm.tcgen05.alloc": (
        lambda x: f"tcgen05.alloc.{x.group}.sync.aligned{x.space}.b32 [{x.addr}], {x.nCols};",
        "tcgen05",
    ),
    "nvvm.tcgen05.dealloc": (lambda x: f"tcgen05.dealloc.{x.group}.sync.aligned.b32 {x.taddr}, {x.nCols};", "tcgen05"),
    "nvvm.tcgen05.relinquish_alloc_permit": (
        lambda x: f"tcgen05.relinquish_alloc_permit.{x.group}.sync.aligned;",
        "tcgen05",
    ),
    "nvvm.tcgen05.commit": (lambda x: _commit(x.group, x.addr, x.multicastMask), "tcgen05"),
    "nvvm.tcgen05.cp": (_tcgen05_copy, "tcgen05"),
    "llvm.call_intrinsic": (_intrinsic, None),
}


def _translate(spell: Callable[[_Fields], str], feature: str | None, b: Builder, op: Operation, *_: Val) -> Any:
    if feature:
        targets.require(feature, f"`{op.name}`")
    wanted = [result.type for result in op.results if str(result.type) != "!llvm.void"]
    outputs = [b.type(x) for ty in wanted for x in (ty.body if isinstance(ty, llvm.StructType) else [ty])]
    fields = _Fields(b, op, len(outputs))
    ptx = spell(fields)
    if guard := fields.predicate:
        ptx = f"@{guard} {ptx}"
    letters = [constraint_for(x.ty) for x in fields.inputs]
    inputs = [to_register(b, x, REGISTERS[letter]) for x, letter in zip(fields.inputs, letters, strict=True)]
    constraints = ",".join([*(f"={constraint_for(ty)}" for ty in outputs), *letters, "~{memory}"])
    result = b.asm(b.type(wanted[0]) if wanted else "void", quoted(ptx.encode())[1:-1], constraints, *inputs)
    return [result] * len(op.results)


RULES.update({name: functools.partial(_translate, *row) for name, row in _SPELLINGS.items()})
