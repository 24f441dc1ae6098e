"""The GPUs that mgpu compiles for, and what each can do."""

import dataclasses

from mgpu.ir.traced_setting import TracedSetting

# The 32-bit registers of a multiprocessor, on every target.
REGISTER_FILE = 65536


@dataclasses.dataclass(frozen=True)
class Target:
    """A GPU architecture. `multiprocessors` is the count of its flagship, which the simulator models."""

    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_memory_bytes: int
    features: frozenset[str]
    # The most that one multiprocessor runs at once.
    resident_threads: int = 2048
    resident_blocks: int = 32

    @property
    def is_portable(self) -> bool:
        """Whether its binaries run on the later GPUs of its generation, and its PTX on every later GPU."""
        return not self.name.endswith("a")


# "wide mma" is mma.sync on tf32 and f64, and its full depth on the other types.
_AMPERE = frozenset({"cp.async", "mbarrier", "redux", "bf16", "wide mma"})
# What later GPUs keep of Hopper. The rest is only in targets whose name ends in `a`.
_SINCE_HOPPER = _AMPERE | {
    "tma",
    "clusters",
    "stmatrix",
    "elect",
    "fp8",
    "bf16 arithmetic",
    "vector atomics",
    "f64 m16",
}
_HOPPER = _SINCE_HOPPER | {"setmaxnreg"}
_BLACKWELL = _HOPPER | {"tcgen05", "tma gather", "cluster launch control", "fp4", "8-bit ldmatrix", "redux f32"}

TARGETS = {
    target.name: target
    for target in (
        Target("sm_75", (7, 5), 72, 64 * 1024, frozenset(), 1024, 16),
        Target("sm_80", (8, 0), 108, 163 * 1024, _AMPERE),
        Target("sm_86", (8, 6), 84, 99 * 1024, _AMPERE, 1536, 16),
        Target("sm_89", (8, 9), 142, 99 * 1024, _AMPERE | {"fp8"}, 1536, 24),
        Target("sm_90a", (9, 0), 132, 227 * 1024, _HOPPER | {"wgmma"}),
        Target("sm_100a", (10, 0), 148, 227 * 1024, _BLACKWELL | {"tcgen05 int8"}),
        Target("sm_103a", (10, 3), 148, 227 * 1024, _BLACKWELL | {"tcgen05 load-reduce"}),
        Target("sm_120", (12, 0), 170, 99 * 1024, _SINCE_HOPPER, 1536, 24),
    )
}

_traced = TracedSetting[Target]("traced_target")
tracing_for, traced_target = _traced.set_to, _traced.get


def has(feature: str) -> bool:
    """Returns whether the kernel being traced may use a hardware feature."""
    return feature in traced_target().features


def require(feature: str, what: str, instead: str = "") -> None:
    """Refuses `what` if the target lacks the feature. `instead` names an alternative, as a sentence."""
    if has(feature):
        return
    names = [name for name, target in TARGETS.items() if feature in target.features]
    capable = f"{names[0]} or later" if names == list(TARGETS)[-len(names) :] else " or ".join(names)
    raise NotImplementedError(
        f"{what} needs {capable}, but this kernel is being built for {traced_target().name}. "
        f"{instead + ' ' if instead else ''}To change the target, use `with mgpu.target(...)` or MGPU_TARGET."
    )
