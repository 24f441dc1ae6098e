"""Breaks a program's synchronization one statement at a time, in its PTX."""

import contextlib
import dataclasses
import re
from unittest import mock

import jax

import mgpu

WAITS = r"mbarrier\.(try|test)_wait"
COPIES = r"cp\.(reduce\.)?async(\.bulk(?!\.(commit|wait|prefetch))|\.c[ag])"
SHARED = r"(ld|st|atom|red)(\.\w+)?\.shared|(ld|st)matrix"
MULTIPLIES = r"wgmma\.mma_async|tcgen05\.(mma|cp)"
TENSOR_MEMORY = r"tcgen05\.(ld|st|mma|cp|alloc|dealloc)"
ANY_USE = rf"{COPIES}|{SHARED}|{MULTIPLIES}|{TENSOR_MEMORY}|mbarrier\."

# What is deleted, and the instructions whose lines a finding must name: those that it was there to order.
TARGETS = {
    WAITS: ANY_USE,
    r"mbarrier\.(arrive|expect_tx)|tcgen05\.commit": rf"mbarrier\.|{COPIES}",
    r"bar(rier)?\.(?!cluster)": ANY_USE,
    r"barrier\.cluster": rf"{ANY_USE}|barrier\.cluster",
    r"fence\.": ANY_USE,
    r"wgmma\.(fence|commit_group|wait_group)": MULTIPLIES,
    r"cp\.async\.(bulk\.)?(commit|wait)_": COPIES,
    r"tcgen05\.(wait|fence)": TENSOR_MEMORY,
}
WARP_WIDE = r"(wgmma\.\w+|tcgen05\.\w+(::\w+)?|[ls][dt]matrix|elect|shfl|vote|bar\.warp|bar)\.sync"
TOUCHES_MEMORY = rf"{SHARED}|(ld|st|atom|red)\.(?!param)"
STATEMENT = re.compile(r"\.loc\s+(?P<place>[^\n]*)|(?<![\w.%$])(?P<opcode>[a-z][a-z0-9]*\.[\w.:]+)(?P<operands>[^;]*);")


@dataclasses.dataclass(frozen=True)
class Mutant:
    """All the instructions with one opcode that come from one place in the source are deleted, or flipped."""

    action: str
    opcode: str
    source: tuple  # (file, line)
    ptx: str = dataclasses.field(repr=False)
    right_lines: frozenset = dataclasses.field(repr=False)
    why_harmless: str | None  # Set if the instructions around show that it is redundant.


def statements(ptx):
    """Yields (match, (file, line), the whole .loc) for each instruction."""
    files, source, place = dict(re.findall(r'\.file\s+(\d+)\s+"([^"]*)"', ptx)), None, None
    for match in STATEMENT.finditer(ptx):
        if match["opcode"]:
            yield match, source, place
        elif (numbers := match["place"].split())[1] != "0":
            source, place = (files[numbers[0]], int(numbers[1])), match["place"]


def rewritten(match, action):
    if not re.match(WAITS, match["opcode"]):
        return "pmevent 0;"  # It does nothing, and can keep the guard.
    done, address, parity, *_ = match["operands"].split(",")
    if action == "delete":
        return f"mov.pred {done}, 1;"
    return f"{{ .reg .b32 flipped; xor.b32 flipped, {parity}, 1; {match['opcode']} {done}, {address}, flipped; }}"


def redundancy(opcodes, position):
    """Why the instruction at `position` adds nothing to those around it, if that is so."""

    def nearest(direction, *patterns):
        others = opcodes[position + direction :: direction]
        return next((i for other in others for i, pattern in enumerate(patterns) if re.match(pattern, other)), None)

    opcode = opcodes[position]
    if opcode == "bar.warp.sync" and 0 in (
        nearest(-1, WARP_WIDE, ANY_USE, TOUCHES_MEMORY),
        nearest(1, WARP_WIDE, ANY_USE, TOUCHES_MEMORY),
    ):
        return "the next or the last instruction that matters is itself warp-wide"
    if opcode.startswith("tcgen05.fence::before") and nearest(1, r"tcgen05\.dealloc", TENSOR_MEMORY) == 0:
        return "it orders only a release, which is synchronous"
    return None


def mutants_of(ptx):
    listed = list(statements(ptx))
    opcodes = [match["opcode"] for match, _, _ in listed]
    for target, ordered in TARGETS.items():
        right_lines = frozenset(source for match, source, _ in listed if re.match(ordered, match["opcode"]))
        groups = {}
        for position, (match, source, place) in enumerate(listed):
            if re.match(target, match["opcode"]):
                groups.setdefault((match["opcode"], source, place), []).append(position)
        for (opcode, source, _), positions in groups.items():
            reasons = [redundancy(opcodes, position) for position in positions]
            for action in ("delete", "flip") if ".parity" in opcode else ("delete",):
                text = ptx
                for match, _, _ in (listed[position] for position in reversed(positions)):
                    text = text[: match.start()] + rewritten(match, action) + text[match.end() :]
                yield Mutant(action, opcode, source, text, right_lines, reasons[0] if all(reasons) else None)


@contextlib.contextmanager
def editing_ptx(edit):
    """Passes the PTX of each kernel that is lowered inside through `edit`."""
    lowering = jax.ffi.ffi_lowering

    def edited_lowering(*args, **options):
        rule = lowering(*args, **options)
        return lambda *operands, code, **rest: rule(*operands, code=edit(code.decode()).encode(), **rest)

    with mock.patch.object(jax.ffi, "ffi_lowering", edited_lowering):
        yield


def mutate(program):
    """Yields each mutant of the kernels that `program()` makes and calls, with its report."""
    originals = []
    with editing_ptx(lambda ptx: originals.append(ptx) or ptx):
        assert not mgpu.sim.check(program).findings
    assert originals
    for original in dict.fromkeys(originals):
        for mutant in mutants_of(original):
            with editing_ptx(lambda ptx, change={original: mutant.ptx}: change.get(ptx, ptx)):
                yield mutant, mgpu.sim.check(program)
