"""Moving registers between warpgroups, and checking that the block has as many as they ask for."""

import dataclasses
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, Literal

from mgpu.ir import targets
from mgpu.ir.bindings import Value, ir, nvvm
from mgpu.ir.values import constant_value
from mgpu.lang.scalars import defining_op
from mgpu.lang.threads import UNIFORM_COPY, WARPGROUP_SIZE
from mgpu.lang.trace import LaunchShape

_REGISTER_FILE = 65536
_COUNTS = range(24, 257, 8)
_MOST_AT_LAUNCH = 248

_ARITHMETIC: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("index_cast", "index_castui", "extsi", "extui", "trunci"), int),
    **dict.fromkeys(("divsi", "divui", "floordivsi"), lambda x, y: x // y if y else 0),
    **dict.fromkeys(("remsi", "remui"), lambda x, y: x % y if y else 0),
    **dict.fromkeys(("shrsi", "shrui"), operator.rshift),
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "shli": operator.lshift,
    "andi": operator.and_,
    "ori": operator.or_,
    "xori": operator.xor,
    "select": lambda chosen, x, y: x if chosen else y,
}
# In the order of arith.cmpi's predicates.
_COMPARISONS = (operator.eq, operator.ne, *(operator.lt, operator.le, operator.gt, operator.ge) * 2)


def _check_count(count: Any) -> None:
    targets.require("setmaxnreg", "Reallocating registers")
    if not isinstance(count, int) or count not in _COUNTS:
        raise ValueError(f"A warpgroup's register count must be a multiple of 8 from 24 to 256, and is {count!r}.")


def set_max_registers(count: int, *, action: Literal["increase", "decrease"]) -> None:
    """Sets how many registers each thread of this warpgroup has. An increase waits for others to give theirs up."""
    _check_count(count)
    if action not in ("increase", "decrease"):
        raise ValueError(f"`action` must be 'increase' or 'decrease', not {action!r}.")
    nvvm.setmaxregister(count, getattr(nvvm.SetMaxRegisterAction, action))


def _evaluate(value: Value, thread: int, shape: LaunchShape, depth: int = 32) -> int | None:
    """Returns an integer's value in one thread, if it depends on nothing but that thread's position."""
    op = defining_op(value)
    if op is None or not depth:
        return None
    name = op.name.removeprefix("arith.")
    if name == "constant":
        known = constant_value(value)
        return None if not isinstance(known, int) else known & 1 if str(value.type) == "i1" else known
    if name in ("gpu.thread_id", "gpu.block_dim") or name.startswith("nvvm.read.ptx.sreg.tid."):
        dim = "xyz".index(str(op.attributes["dimension"]).rstrip(">")[-1] if name[0] == "g" else name[-1])
        return (
            shape.block[dim] if name == "gpu.block_dim" else thread // math.prod(shape.block[:dim]) % shape.block[dim]
        )
    if UNIFORM_COPY in op.attributes or name == "nvvm.shfl.sync":
        return _evaluate(op.operands[name == "nvvm.shfl.sync"], thread, shape, depth - 1)
    function: Any = _COMPARISONS[op.attributes["predicate"].value] if name == "cmpi" else _ARITHMETIC.get(name)
    if function is None:
        return None
    operands = [_evaluate(operand, thread, shape, depth - 1) for operand in op.operands]
    return None if None in operands else int(function(*operands))


@dataclasses.dataclass(frozen=True)
class _Request:
    count: int
    is_increase: bool
    op: Any

    def reaches(self, warpgroup: int, shape: LaunchShape) -> bool | None:
        """Returns whether a warpgroup makes this request, or None if that depends on run-time values."""
        outcomes, op = [], self.op
        while (parent := op.parent.operation).name != "func.func":
            if parent.name == "scf.if":
                taken = _evaluate(parent.operands[0], warpgroup * WARPGROUP_SIZE, shape)
                outcomes.append(None if taken is None else bool(taken) == (op.block == parent.regions[0].blocks[0]))
            elif parent.name == "scf.index_switch":
                case, cases = (
                    _evaluate(parent.operands[0], warpgroup * WARPGROUP_SIZE, shape),
                    parent.attributes["cases"],
                )
                region = parent.regions[list(cases).index(case) + 1 if case in list(cases) else 0]
                outcomes.append(None if case is None else op.block == region.blocks[0])
            op = parent
        return False if False in outcomes else None if None in outcomes else True


def _requests(function: Any) -> Iterator[_Request]:
    found: list[Any] = []

    def collect(op: Any) -> Any:
        if op.name == "nvvm.setmaxregister":
            found.append(op)
        return ir.WalkResult.ADVANCE

    function.operation.walk(collect)
    for op in found:
        count = op.attributes["regCount"].value
        _check_count(count)
        yield _Request(count, "increase" in str(op.attributes["action"]), op)


def launch_registers(function: Any, shape: LaunchShape) -> int | None:
    """Returns the registers that each thread must start with for the body's requests to be met, if it makes any."""
    requests = list(_requests(function))
    if not requests:
        return None
    if shape.threads % WARPGROUP_SIZE:
        raise ValueError(f"Registers move between whole warpgroups, so {shape.threads} threads cannot reallocate them.")
    histories = [[r for r in requests if r.reaches(group, shape)] for group in range(shape.warpgroups)]
    firsts = [history[0] for history in histories if history]
    firsts += [r for r in requests if any(r.reaches(group, shape) is None for group in range(shape.warpgroups))]
    limit = min(_MOST_AT_LAUNCH, _REGISTER_FILE // shape.threads // 8 * 8)
    launch = min([limit, *(request.count for request in firsts if request.is_increase)])
    finals = [history[-1].count if history else launch for history in histories]
    if sum(finals) > launch * shape.warpgroups:
        raise ValueError(
            f"The warpgroups ask for {' + '.join(map(str, finals))} = {sum(finals)} registers a thread "
            f"({sum(finals) * WARPGROUP_SIZE:,} in all), and the block's limit is {launch * shape.warpgroups} "
            f"({launch * shape.threads:,} in all), so an increase would wait forever. Lower the requests."
        )
    needed = max((request.count for request in firsts if not request.is_increase), default=0)
    if needed > launch:
        raise ValueError(f"A warpgroup cannot decrease to {needed} registers, as it starts with {launch}. Increase.")
    if all(len(history) == 1 for history in histories) and len(firsts) == len(histories):
        # Taking no more than is asked for may leave room for another block on the multiprocessor.
        return max(needed, -(-sum(finals) // (8 * shape.warpgroups)) * 8)
    return launch
