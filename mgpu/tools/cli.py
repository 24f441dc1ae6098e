"""The `mgpu` command."""

import argparse
import functools
import statistics
import sys
from collections.abc import Sequence

from mgpu.ir.errors import USER_ERRORS
from mgpu.runtime import devices
from mgpu.tools import bench, demo
from mgpu.tools.workloads import WORKLOADS, Shape, Workload


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _shape(workload: Workload, text: str) -> Shape:
    rank, sizes = len(workload.dimensions.split("x")), text.replace(",", "x").split("x")
    if len(sizes) not in (1, rank):
        raise argparse.ArgumentTypeError(f"{text!r} is neither {workload.dimensions} nor one size for all")
    return tuple(map(_positive, sizes)) * (rank // len(sizes))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="mgpu", description="NVIDIA kernels that also run on a CPU.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="run and check a matmul, on the GPU or in the simulator")
    benchmarks = commands.add_parser("bench", help="time a kernel against its peer, on a GPU")
    rows = benchmarks.add_subparsers(dest="workload", required=True)
    for name, workload in WORKLOADS.items():
        row = rows.add_parser(name, help=f"against {workload.peer}")
        shape = functools.partial(_shape, workload)
        row.add_argument("--shape", type=shape, nargs="+", action="extend", metavar=workload.dimensions)
        row.add_argument("--dtype", choices=workload.dtypes, default=workload.dtypes[0])
        row.add_argument("--rounds", type=_positive, default=20, help="turns that each side takes (default: 20)")
        for switch, text in workload.switches.items():
            row.add_argument("--" + switch.replace("_", "-"), action="store_true", help=text)
    return parser


def _bench(options: argparse.Namespace) -> None:
    if (gpu := devices.gpu_in_use()) is None:
        raise bench.BenchmarkError(
            "Benchmarks need a GPU, and JAX has none. With an NVIDIA driver, install mgpu[cuda12] or mgpu[cuda13]."
        )
    workload = WORKLOADS[options.workload]
    switches = {switch: getattr(options, switch) for switch in workload.switches}
    method = f"normal inputs, CUPTI times in {workload.unit}, median of {options.rounds} rounds"
    print(f"{gpu.device_kind}, {options.dtype}, {method}")
    print(f"{workload.dimensions:>20} {'mgpu':>8} {workload.peer:>8}  ratio (least, most)   the peer's kernels")
    ratios = []
    for shape in options.shape or workload.shapes:
        case = workload.build(shape, options.dtype, **switches)
        times = bench.compare(workload, case, options.rounds)
        rates = " ".join(f"{bench.rate(case, side):8.4g}" for side in (times.ours, times.peer))
        ratios.append(statistics.median(times.speedups))
        ratio = f"{ratios[-1]:.3f} ({min(times.speedups):.3f}, {max(times.speedups):.3f})"
        print(f"{'x'.join(map(str, shape)):>20} {rates}  {ratio}  {' '.join(times.peer_kernels)}", flush=True)
    if len(ratios) > 1:
        print(f"{'geometric mean':>20} {'':17}  {statistics.geometric_mean(ratios):.3f}")


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command, and returns the exit status."""
    options = _parser().parse_args(arguments)
    try:
        if options.command == "demo":
            demo.run()
        else:
            _bench(options)
    except (RuntimeError, OSError, *USER_ERRORS) as error:
        print(f"mgpu: {error}", file=sys.stderr)
        return 1
    return 0
