"""The code that shows each block of a batched launch only its own element. `compiler/batching.py` has the plan."""

import math
import re
from collections.abc import Sequence

from mgpu.compiler.translate import gpu_ops, memory
from mgpu.compiler.translate.builder import Builder
from mgpu.compiler.translate.llvm_types import Val, literal
from mgpu.ir.bindings import Operation
from mgpu.ir.program import TENSOR_MAP_BYTES, Batch

_GRID_REGISTER = re.compile(r"%(n?)(ctaid|clusterid)\b(?:\.([xyz]))?")
_TRY_CANCEL = re.compile(r"(@\S+ )?\s*clusterlaunchcontrol\.try_cancel\S*\s+\[[^\]]*\],\s*\[([^\]]*)\];")
_WAS_CANCELLED = re.compile(r"clusterlaunchcontrol\.query_cancel\.is_canceled\S*\s+([^,]*),[^;]*;")
_CANCEL_REPLY_BYTES = 16


def enter_element(
    b: Builder, batch: Batch, buffers: Sequence[Val], maps: Sequence[Val], table: Val
) -> tuple[list[Val], list[Val]]:
    """Returns the pointers and the tensor maps of this block's element. `table` has room for the copied maps."""
    offsets = _byte_offsets(b, batch, _find_element(b))
    buffers = [memory.advance(b, pointer, offset) for pointer, offset in zip(buffers, offsets, strict=True)]
    maps, specs = list(maps), b.program.tensor_maps
    for number, step in batch.map_steps.items():
        offset = memory.as_value(b, offsets[specs[number].buffer])
        b.batch_coordinates[b.program.tensor_map_parameters[number]] = b.resize(b.binary("udiv", offset, step), "i32")
    if batch.copied_maps:
        addresses = [memory.advance(b, buffers[specs[n].buffer], specs[n].byte_offset) for n in batch.copied_maps]
        copies = _copy_maps(b, [maps[number] for number in batch.copied_maps], addresses, table)
        for number, copy in zip(batch.copied_maps, copies, strict=True):
            maps[number] = copy
    return buffers, maps


def _find_element(b: Builder) -> Val:
    """Records the block's place in its element's grid, and returns the element's number."""
    program = b.program
    rest = b.binary("udiv", gpu_ops.special_register(b, "ctaid.x", program.launch_grid[0]), program.cluster[0])
    for axis, (blocks, size) in enumerate(zip(program.grid, program.cluster, strict=True)):
        cluster, rest = b.binary("urem", rest, blocks // size), b.binary("udiv", rest, blocks // size)
        within = gpu_ops.index_register("cluster.ctaid", b, axis)
        b.element_registers["clusterid", axis] = cluster
        b.element_registers["ctaid", axis] = b.binary("add", b.binary("mul", cluster, size), within)
    return rest


def _byte_offsets(b: Builder, batch: Batch, element: Val) -> list[memory.Extent]:
    offsets: list[memory.Extent] = [0] * len(batch.axes[0].byte_strides)
    for axis in reversed(batch.axes):
        position = b.cast("zext", b.binary("urem", element, axis.size), "i64")
        element = b.binary("udiv", element, axis.size)
        moves = [memory.multiply(b, position, stride) for stride in axis.byte_strides]
        offsets = [memory.add(b, offset, move) for offset, move in zip(offsets, moves, strict=True)]
    return offsets


def _copy_maps(b: Builder, maps: Sequence[Val], addresses: Sequence[Val], table: Val) -> list[Val]:
    """Has the first thread write this block's own tensor maps, which point to `addresses`."""
    if b.program.uses_pdl:
        b.asm("void", "griddepcontrol.wait;", "~{memory}")  # The previous kernel may still use the table's memory.
    block = literal("i64", 0)
    for name, extent in zip("xyz", b.program.launch_grid, strict=True):
        position = b.cast("zext", gpu_ops.special_register(b, f"ctaid.{name}", extent), "i64")
        block = b.binary("add", b.binary("mul", block, extent), position)
    own = memory.advance(b, table, b.binary("mul", block, len(maps) * TENSOR_MAP_BYTES))
    copies = [b.cast("addrspacecast", memory.advance(b, own, i * TENSOR_MAP_BYTES), "ptr") for i in range(len(maps))]
    x, y, z = (gpu_ops.index_register("tid", b, axis) for axis in range(3))
    is_first = b.compare("icmp eq", b.binary("or", b.binary("or", x, y), z), 0)
    moves = "".join(
        f"ld.v2.b64 {{low, high}}, [$1 + {at}]; st.v2.b64 [$0 + {at}], {{low, high}}; "
        for at in range(0, TENSOR_MAP_BYTES, 16)
    )
    text = (
        f"{{ .reg .b64 low, high; @!$3 bra done; {moves} tensormap.replace.tile.global_address.b1024.b64 [$0], $2; "
        "fence.proxy.tensormap::generic.release.gpu; done: }"
    )
    for copy, original, address in zip(copies, maps, addresses, strict=True):
        b.asm("void", text, "l,l,l,b,~{memory}", copy, original, address, is_first)
    b.asm("void", "bar.sync 0;", "~{memory}")
    for copy in copies:
        b.asm("void", f"fence.proxy.tensormap::generic.acquire.gpu [$0], {TENSOR_MAP_BYTES};", "l,~{memory}", copy)
    return copies


def rewrite_ptx(b: Builder, op: Operation, text: str, constraints: str, operands: list[Val]) -> tuple[str, str]:
    """Returns inline PTX that sees the element's grid and tensors, and its constraints. It may add to `operands`."""
    listed = constraints.split(",") if constraints else []
    results = sum(constraint.startswith("=") for constraint in listed)

    def add_operand(value: Val) -> str:
        listed.insert(results + len(operands), "r")
        operands.append(value)
        return f"${results + len(operands) - 1}"

    def read_register(match: re.Match[str]) -> str:
        if not match[3]:
            raise NotImplementedError(f"Under jax.vmap, inline PTX must read {match[0]} by axis, as in {match[0]}.x.")
        read = gpu_ops.extent_register if match[1] else gpu_ops.index_register
        return add_operand(read(match[2], b, "xyz".index(match[3])))

    for coordinate in [b.batch_coordinates[x] for x in op.operands if x in b.batch_coordinates and ".tensor." in text]:
        text = re.sub(r"\.tensor\.(\d)d", lambda match: f".tensor.{int(match[1]) + 1}d", text)
        text = text.replace("}]", f", {add_operand(coordinate)}}}]")
    text = _GRID_REGISTER.sub(read_register, text)
    # A cancelled cluster could be another element's. Any request may fail, so all do.
    text = _TRY_CANCEL.sub(lambda match: _empty_reply(match, math.prod(b.program.cluster)), text)
    return _WAS_CANCELLED.sub(r"mov.pred \1, 0;", text), ",".join(listed)


def _empty_reply(request: re.Match[str], blocks: int) -> str:
    guard, barrier = request[1] or "", request[2]
    done = f"{guard}mbarrier.complete_tx.relaxed.cluster.shared::cluster.b64 [peer], {_CANCEL_REPLY_BYTES};"
    ranks = range(blocks) if "multicast" in request[0] else ["own"]
    steps = " ".join(f"mapa.shared::cluster.u32 peer, {barrier}, {rank}; {done}" for rank in ranks)
    return f"{{ .reg .b32 peer, own; mov.u32 own, %cluster_ctarank; {steps} }}"
