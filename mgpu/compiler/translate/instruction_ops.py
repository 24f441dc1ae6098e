"""The PTX of the `lane` dialect, whose table is in `ir/instructions.py`.

A spelling gets an op's attributes by name, and its operands and `results` as the text that stands for them in inline
PTX. It returns the PTX.
"""

import functools
from collections.abc import Callable, Iterable
from types import SimpleNamespace

from mgpu.compiler.translate.builder import CONVERGENT, PURE, RULES, Builder, rule
from mgpu.compiler.translate.inline_asm import REGISTERS, constraint_for, from_register, to_register
from mgpu.compiler.translate.llvm_types import Val, quoted, total_bits
from mgpu.ir import instructions as lane
from mgpu.ir import targets, types
from mgpu.ir.bindings import Operation, Type
from mgpu.ir.program import TENSOR_MAP_BYTES

Fields = SimpleNamespace
Spelling = Callable[[Fields], str]

_TYPE_NAMES = {"f8E4M3FN": "e4m3", "f8E5M2": "e5m2"}
_SWIZZLE_CODES = {16: 0, 128: 1, 64: 2, 32: 3}
_COUNTS_BYTES = "mbarrier::complete_tx::bytes"
_GROUPS = {"cp.async": "cp.async.{}", "tma": "cp.async.bulk.{}", "wgmma": "wgmma.{}.sync.aligned"}
_RELEASE_FENCES = {
    "all": "acq_rel",
    "shared": "release.sync_restrict::shared::cta",
    "mbarrier_init": "mbarrier_init.release",
}
_COPIES = {1: "", 2: ".warpx2::01_23", 4: ".warpx4"}


def _if(condition: object, text: str) -> str:
    return text if condition else ""


def _list(*operands: object) -> str:
    return ", ".join(str(x) for x in operands if x is not None)


def _text(message: str) -> str:
    return _vector(map(str, message.encode()))


def _vector(operands: Iterable[str]) -> str:
    return "{" + ", ".join(operands) + "}"


def _type(ty: Type) -> str:
    """`si8` is `s8`, and so on."""
    return _TYPE_NAMES.get(str(ty), str(ty).replace("i", ""))


def _operand_type(ty: Type) -> str:
    return "tf32" if str(ty) == "f32" else _type(ty)


def _space(x: Fields, *pointers: str) -> str:
    """Names the narrowest state space. On sm_120 a copy to `shared::cluster` is a slow call into the driver."""
    return "shared::cluster" if any(x.spaces[name] == types.CLUSTER_SPACE for name in pointers) else "shared::cta"


def _barrier(x: Fields) -> str:
    return "bar.warp.sync -1;" if x.scope == "warp" else f"bar.sync {_list(x.number or 0, x.threads)};"


def _vote(x: Fields) -> str:
    if x.scope == "warp":
        return f"vote.sync.all.pred $0, {x.condition}, -1;"
    return f"bar.red.and.pred $0, {_list(x.number or 0, x.threads, x.condition)};"


def _arrive(x: Fields) -> str:
    space = _space(x, "barrier")
    form = ".expect_tx" if x.expected_bytes else _if(not x.can_complete, ".noComplete")
    order = _if(space == "shared::cluster", ".relaxed.cluster" if x.relaxed else ".release.cluster")
    count = x.count if x.count > 1 or not x.can_complete else None
    return f"mbarrier.arrive{form}{order}.{space}.b64 _, {_list(f'[{x.barrier}]', x.expected_bytes or count)};"


def _complete_tx(x: Fields) -> str:
    space = _space(x, "barrier")
    return f"mbarrier.complete_tx.relaxed.{space.removeprefix('shared::')}.{space}.b64 [{x.barrier}], {x.bytes};"


def _poll(x: Fields, name: str, done: str) -> tuple[str, str]:
    """Returns one look at a barrier, and the fence that must follow the last."""
    order = fence = ""
    if x.scope == "cluster" and x.orders == "all":
        order = ".acquire.cluster"  # This empties the multiprocessor's L1 cache.
    elif x.scope == "cluster":
        order, fence = ".relaxed.cluster", " fence.acquire.sync_restrict::shared::cluster.cluster;"
    return f"mbarrier.{name}.parity{order}.shared::cta.b64 {done}, [{x.barrier}], {x.parity};", fence


def _wait(x: Fields) -> str:
    poll, fence = _poll(x, "try_wait" if targets.has("tma") else "test_wait", "done")
    return f"{{ .reg .pred done; poll: {poll} @!done bra poll;{fence} }}"


def _counter_add(x: Fields) -> str:
    form = f"{'relaxed' if x.relaxed else 'release'}.{x.scope}.global.add"
    return f"{f'atom.{form}.u32 $0,' if x.results else f'red.{form}.s32'} [{x.counter}], {x.amount};"


def _tcgen05_commit(x: Fields) -> str:
    form = f"cta_group::{x.blocks}.mbarrier::arrive::one.shared::cluster{_if(x.multicast, '.multicast::cluster')}"
    return f"tcgen05.commit.{form}.b64 {_list(f'[{x.barrier}]', x.multicast)};"


def _box(x: Fields) -> tuple[str, str]:
    """Returns a tensor copy's rank as a qualifier, and its operand in global memory."""
    return f"tensor.{2 if x.mode == 'rows' else len(x.coordinates)}d", f"[{x.map}, {_vector(x.coordinates)}]"


def _tma_load(x: Fields) -> str:
    (rank, box), mode = _box(x), {"tile": "", "im2col": ".im2col", "rows": ".tile::gather4"}[x.mode]
    spread = ".multicast::cluster" if x.multicast else _if(x.blocks == 2, ".cta_group::2")
    space = "shared::cluster" if spread else _space(x, "destination", "barrier")
    offsets = _vector(x.filter_offsets) if x.filter_offsets else None
    operands = _list(f"[{x.destination}]", box, f"[{x.barrier}]", offsets, x.multicast)
    return f"cp.async.bulk.{rank}.{space}.global{mode}.{_COUNTS_BYTES}{spread} {operands};"


def _tma_store(x: Fields) -> str:
    rank, box = _box(x)
    form = f".{x.reduction}" if x.reduction else _if(x.mode == "rows", ".tile::scatter4")
    name = f"cp{_if(x.reduction, '.reduce')}.async.bulk.{rank}"
    return f"{name}.global.shared::cta{form}.bulk_group {box}, [{x.source}];"


def _bulk_load(x: Fields) -> str:
    target = "shared::cluster" if x.multicast else _space(x, "destination", "barrier")
    source = "shared::cta" if x.spaces["source"] == types.SHARED_SPACE else "global"
    operands = _list(f"[{x.destination}]", f"[{x.source}]", x.bytes, f"[{x.barrier}]", x.multicast)
    return f"cp.async.bulk.{target}.{source}.{_COUNTS_BYTES}{_if(x.multicast, '.multicast::cluster')} {operands};"


def _cp_async(x: Fields) -> str:
    operands = _list(f"[{x.destination}]", f"[{x.source}]", x.bytes, x.source_bytes)
    return f"cp.async.{'cg' if x.bytes == 16 else 'ca'}.shared.global {operands};"


def _tcgen05_copy(x: Fields) -> str:
    form = f"cta_group::{x.blocks}.{x.shape[0]}x{x.shape[1]}b{_COPIES[x.copies]}"
    return f"tcgen05.cp.{form} [{x.destination}], {x.descriptor};"


def _copy_map(x: Fields) -> str:
    moves = "".join(
        f"ld.v2.b64 {{low, high}}, [{x.map} + {at}]; st.v2.b64 [{x.destination} + {at}], {{low, high}}; "
        for at in range(0, TENSOR_MAP_BYTES, 16)
    )
    replace = f"tensormap.replace.tile.global_address.b1024.b64 [{x.destination}], {x.base};"
    return f"{{ .reg .b64 low, high; {moves} {replace} fence.proxy.tensormap::generic.release.gpu; }}"


def _mma(x: Fields) -> str:
    total, shape = _type(x.accumulator_type), "m{}n{}k{}".format(*x.shape)
    operands = _list(*map(_vector, (x.results, x.a, x.b, x.accumulator)))
    suffixes = f"{total}.{_operand_type(x.a_type)}.{_operand_type(x.b_type)}.{total}"
    return f"mma.sync.aligned.{shape}.row.col.{suffixes} {operands};"


def _wgmma(x: Fields) -> str:
    def descriptor(name: str, low: str, stride: int, swizzle: int) -> str:
        return f"mov.b64 {name}, {{{low}, {stride // 16 + (_SWIZZLE_CODES[swizzle] << 30):#x}}};"

    setup, a = descriptor("b", x.b_descriptor, x.b_stride, x.b_swizzle), _vector(x.a)
    transposes = [x.b_transposed]
    if x.a_descriptor:
        setup, a = f"{setup} {descriptor('a', x.a_descriptor, x.a_stride, x.a_swizzle)}", "a"
        transposes.insert(0, bool(x.a_transposed))
    # Floats take a sign for each operand, and 16-bit ones can be transposed.
    immediates = [1, 1] * types.is_float(x.a_type) + list(map(int, transposes)) * (x.a_type.width == 16)
    suffixes = f"{_type(x.accumulator_type)}.{_operand_type(x.a_type)}.{_operand_type(x.b_type)}"
    name = "wgmma.mma_async.sync.aligned.m{}n{}k{}.".format(*x.shape) + suffixes
    return f"{{ .reg .b64 a, b; {setup}\n{name} {_list(_vector(x.results), a, 'b', x.accumulate, *immediates)}; }}"


def _tcgen05_mma(x: Fields) -> str:
    scaling = _if(x.scale_block, f".block_scale.block{x.scale_block}")
    matrices = f"[{x.accumulator}]", x.a_descriptor or f"[{x.a}]", x.b_descriptor, x.metadata and f"[{x.metadata}]"
    operands = _list(*matrices, x.instruction, *(f"[{scale}]" for scale in x.scales), x.accumulate)
    return f"tcgen05.mma{_if(x.metadata, '.sp')}.cta_group::{x.blocks}.kind::{x.kind}{scaling} {operands};"


def _tmem_form(x: Fields, packing: str) -> str:
    return f"sync.aligned.{x.shape[0]}x{x.shape[1]}b.x{x.repeats}{_if(x.packs, f'.{packing}::16b')}"


def _tmem_load(x: Fields) -> str:
    if not x.reduction:
        return f"tcgen05.ld.{_tmem_form(x, 'pack')}.b32 {_vector(x.results)}, [{x.start}];"
    reduction = x.reduction[-3:] + _if(x.reduction.startswith("abs") and types.is_float(x.reduced_type), ".abs")
    form = f"{_tmem_form(x, 'pack')}.{reduction}{_if(types.is_float(x.reduced_type), '.NaN')}.{_type(x.reduced_type)}"
    return f"tcgen05.ld.red.{form} {_vector(x.results[:-1])}, {x.results[-1]}, [{x.start}];"


def _try_cancel(x: Fields) -> str:
    form = f"async.shared::cta.{_COUNTS_BYTES}{_if(x.multicast, '.multicast::cluster::all')}.b128"
    return f"clusterlaunchcontrol.try_cancel.{form} [{x.reply}], [{x.barrier}];"


# The fence orders this read before the next reply.
_QUERY_CANCEL = """{{ .reg .b64 low, high; .reg .b128 reply;
    ld.shared.v2.b64 {{low, high}}, [{reply}];
    fence.proxy.async.shared::cta;
    mov.b128 reply, {{low, high}};
    mov.b32 $0, 0; mov.b32 $1, 0; mov.b32 $2, 0;
    clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 $3, reply;
    @$3 clusterlaunchcontrol.query_cancel.get_first_ctaid.v4.b32.b128 {{$0, $1, $2, _}}, reply; }}"""

# A string is a template for `str.format`.
_SPELLINGS: dict[lane.Instruction, Spelling | str] = {
    lane.BARRIER: _barrier,
    lane.VOTE: _vote,
    lane.LANES_BARRIER: "bar.warp.sync {mask};",
    lane.NAMED_BARRIER: lambda x: f"bar.{'sync' if x.waits else 'arrive'} {x.number}, {x.threads};",
    lane.CLUSTER_ARRIVE: lambda x: f"barrier.cluster.arrive{_if(x.relaxed, '.relaxed')}{_if(x.aligned, '.aligned')};",
    lane.CLUSTER_WAIT: lambda x: f"barrier.cluster.wait{_if(x.aligned, '.aligned')};",
    lane.MBARRIER_INIT: "mbarrier.init.shared::cta.b64 [{barrier}], {count};",
    lane.MBARRIER_ARRIVE: _arrive,
    lane.MBARRIER_COMPLETE_TX: _complete_tx,
    lane.MBARRIER_WAIT: _wait,
    lane.MBARRIER_TEST: lambda x: "".join(_poll(x, "test_wait", "$0")),
    lane.COUNTER_LOAD: "ld.acquire.{scope}.global.s32 $0, [{counter}];",
    lane.COUNTER_ADD: _counter_add,
    lane.COUNTER_SWAP: "atom.acquire.{scope}.global.cas.b32 $0, [{counter}], {expected}, {new};",
    lane.RELEASE_FENCE: lambda x: f"fence.{_RELEASE_FENCES[x.orders]}.{x.scope};",
    lane.PROXY_FENCE: "fence.proxy.async.{space};",
    lane.WGMMA_FENCE: "wgmma.fence.sync.aligned;",
    lane.TCGEN05_FENCE: "tcgen05.fence::{side}_thread_sync;",
    lane.COMMIT_GROUP: lambda x: f"{_GROUPS[x.unit].format('commit_group')};",
    lane.WAIT_GROUP: lambda x: f"{_GROUPS[x.unit].format('wait_group')}{_if(x.read_only, '.read')} {x.pending};",
    lane.CP_ASYNC_ARRIVE: "cp.async.mbarrier.arrive.shared.b64 [{barrier}];",
    lane.TCGEN05_COMMIT: _tcgen05_commit,
    lane.TMEM_WAIT: lambda x: f"tcgen05.wait::{'ld' if x.access == 'load' else 'st'}.sync.aligned;",
    lane.TMA_LOAD: _tma_load,
    lane.TMA_STORE: _tma_store,
    lane.TMA_PREFETCH: lambda x: "cp.async.bulk.prefetch.{}.L2.global {};".format(*_box(x)),
    lane.BULK_LOAD: _bulk_load,
    lane.BULK_STORE: "cp.async.bulk.global.shared::cta.bulk_group [{destination}], [{source}], {bytes};",
    lane.PREFETCH: "prefetch.global.L2 [{source}];",
    lane.BULK_PREFETCH: "cp.async.bulk.prefetch.L2.global [{source}], {bytes};",
    lane.CP_ASYNC: _cp_async,
    lane.TCGEN05_COPY: _tcgen05_copy,
    lane.PREFETCH_MAP: "prefetch.tensormap [{map}];",
    lane.COPY_MAP: _copy_map,
    lane.ACQUIRE_MAP: f"fence.proxy.tensormap::generic.acquire.gpu [{{map}}], {TENSOR_MAP_BYTES};",
    lane.MMA: _mma,
    lane.WGMMA: _wgmma,
    lane.TCGEN05_MMA: _tcgen05_mma,
    lane.TMEM_ALLOC: "tcgen05.alloc.cta_group::{blocks}.sync.aligned.shared::cta.b32 [{result}], {columns};",
    lane.TMEM_DEALLOC: "tcgen05.dealloc.cta_group::{blocks}.sync.aligned.b32 {start}, {columns};",
    lane.TMEM_RELINQUISH: "tcgen05.relinquish_alloc_permit.cta_group::{blocks}.sync.aligned;",
    lane.TMEM_LOAD: _tmem_load,
    lane.TMEM_STORE: lambda x: f"tcgen05.st.{_tmem_form(x, 'unpack')}.b32 [{x.start}], {_vector(x.words)};",
    lane.MAP_TO_BLOCK: "mapa.shared::cluster.u32 $0, {pointer}, {rank};",
    lane.TRY_CANCEL: _try_cancel,
    lane.QUERY_CANCEL: _QUERY_CANCEL,
    lane.AWAIT_PREVIOUS_KERNEL: "griddepcontrol.wait;",
    lane.LAUNCH_DEPENDENTS: "griddepcontrol.launch_dependents;",
    lane.WARP_UNIFORM: "shfl.sync.idx.b32 $0, {value}, 0, 31, -1;",
    lane.CHECK: lambda x: f"check.that {x.holds}, {x.value}, {_text(x.message)};",
    lane.CHECK_SAME: lambda x: f"check.same {x.value}, {x.group}, {x.site}, {_text(x.message)};",
}


@functools.lru_cache(maxsize=4096)
def _escaped(ptx: str) -> str:
    return quoted(ptx.encode())[1:-1]


def _spell(instruction: lane.Instruction, op: Operation, count: int) -> str:
    results = [f"${i}" for i in range(len(op.results))]
    fields = instruction.split(op, (f"${i}" for i in range(len(results), len(results) + count)))
    pointers = [x.name for x in instruction.operands if x.kind == "address"]
    operands = instruction.split(op) if pointers else {}
    spaces = {name: getattr(operands[name].type, "address_space", None) for name in pointers}
    fields |= instruction.read(op) | {"results": results, "spaces": spaces}
    spelling, guard = _SPELLINGS[instruction], fields["predicate"]
    ptx = spelling.format(**fields) if isinstance(spelling, str) else spelling(Fields(**fields))
    if guard is None:
        return ptx
    return f"@{guard} {ptx}" if ptx.count(";") == 1 else f"{{ @!{guard} bra skip; {ptx} skip: }}"


def _translate(instruction: lane.Instruction, b: Builder, op: Operation, *operands: Val) -> list[Val]:
    wanted = [b.type(result.type) for result in op.results]
    outputs = [REGISTERS[constraint_for(ty)] for ty in wanted]
    constraints = [f"={constraint_for(ty)}" for ty in wanted] + [constraint_for(x.ty) for x in operands]
    if instruction is lane.WGMMA:  # It accumulates in place.
        constraints[len(wanted) : 2 * len(wanted)] = map(str, range(len(wanted)))
    if not instruction.pure:
        constraints.append("~{memory}")
    # A product is pure, but the lanes of a warp must run it together.
    effects = CONVERGENT if not instruction.pure else f"convergent {PURE}" if instruction is lane.MMA else PURE
    inputs = [to_register(b, x, REGISTERS[constraint_for(x.ty)]) for x in operands]
    for side in (outputs, [x.ty for x in inputs]):
        b.widest_instruction = max(b.widest_instruction, sum(total_bits(ty) // 32 for ty in side))
    packed = "{" + ", ".join(outputs) + "}" if len(outputs) > 1 else next(iter(outputs), "void")
    ptx = _escaped(_spell(instruction, op, len(operands)))
    result = b.asm(packed, ptx, ",".join(constraints), *inputs, effects=effects)
    if len(outputs) > 1:
        registers = [b.emit(ty, f"extractvalue {result}, {i}") for i, ty in enumerate(outputs)]
    else:
        registers = [result] * len(outputs)
    return [from_register(b, x, ty) for x, ty in zip(registers, wanted, strict=True)]


RULES.update({instruction.name: functools.partial(_translate, instruction) for instruction in _SPELLINGS})


@rule(lane.END_OF_ENTRY.name, lane.START_OF_EXIT.name)
def _no_code(b: Builder, op: Operation, *operands: object) -> None:
    pass
