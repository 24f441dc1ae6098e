"""The arguments and the output of `mgpu bench`."""

import argparse
import contextlib
import functools
import sys
from collections.abc import Callable, Iterator

import jax

from mgpu.layouts.naming import shape_text
from mgpu.runtime import devices
from mgpu.tools import figures, files, spelling, versions
from mgpu.tools.bench import measure, plot, results
from mgpu.tools.workloads import WORKLOADS, Shape, Workload


def _shape(workload: Workload, text: str) -> Shape:
    rank, sizes = len(workload.dimensions.split("x")), spelling.shape(text)
    if len(sizes) not in (1, rank):
        raise ValueError(f"{text!r} is neither {workload.dimensions} nor one size for all.")
    return sizes * (rank // len(sizes))


def _dtype_name(text: str) -> str:
    return spelling.dtype(text).name


def _flag(switch: str) -> str:
    return "--" + switch.replace("_", "-")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds a subcommand for each workload, and `show`."""
    rows = parser.add_subparsers(dest="workload", required=True, metavar="WORKLOAD")
    for name, workload in WORKLOADS.items():
        row = rows.add_parser(name, help=f"against {workload.peer}")
        shape = functools.partial(_shape, workload)
        row.add_argument("--shape", type=shape, nargs="+", action="extend", metavar=workload.dimensions)
        row.add_argument("--dtype", type=_dtype_name, choices=workload.dtypes, default=workload.dtypes[0])
        row.add_argument("--rounds", type=spelling.positive, default=20, help="turns of each side (default: 20)")
        for switch, text in workload.switches.items():
            row.add_argument(_flag(switch), action="store_true", help=text)
        row.add_argument("--json", type=files.output_path, metavar="FILE", help="save every round's times")
        row.set_defaults(run=_measure)
    show = rows.add_parser("show", help="print or plot saved results, without a GPU")
    show.add_argument("saved", type=files.input_path, nargs="+", metavar="FILE", help="what --json wrote")
    show.set_defaults(run=_show)
    for row in rows.choices.values():
        row.add_argument("--plot", type=figures.output_path, metavar="FILE", help="draw bars, as .svg, .png or .pdf")


@contextlib.contextmanager
def _progress(what: str, rounds: int) -> Iterator[Callable[[int], None]]:
    """Shows a bar on a terminal, and nothing in a log. Yields the function that takes the count of rounds done."""
    if not sys.stderr.isatty():
        yield lambda done: None
        return
    from rich import console, progress

    columns = progress.TextColumn("{task.description}"), progress.BarColumn(), progress.TimeElapsedColumn()
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task(f"{what}: compiling and checking", total=None)
        yield lambda done: bar.update(
            task, description=f"{what}: round {done} of {rounds}", completed=done, total=rounds
        )


def _measure(options: argparse.Namespace) -> None:
    if (gpu := devices.gpu_in_use()) is None:
        raise measure.BenchmarkError("Benchmarks need a GPU, and JAX has none. `mgpu doctor` says what is missing.")
    workload = WORKLOADS[options.workload]
    switches = {switch: getattr(options, switch) for switch in workload.switches}
    run = results.Run(
        workload=options.workload,
        flags=[_flag(switch) for switch, is_on in switches.items() if is_on],
        dtype=options.dtype,
        dimensions=workload.dimensions,
        unit=workload.unit,
        peer=workload.peer,
        device=gpu.device_kind,
        versions={"mgpu": versions.of_mgpu(), "jax": jax.__version__},
        rounds=options.rounds,
        rows=[],
    )
    print(run.heading(), flush=True)
    shapes = options.shape or workload.shapes
    for number, shape in enumerate(shapes, 1):
        with _progress(f"{shape_text(shape)} ({number} of {len(shapes)})", options.rounds) as on_round:
            case = workload.build(shape, options.dtype, **switches)
            run.rows.append(results.Row(shape, case.work, measure.compare(workload, case, options.rounds, on_round)))
        print(run.rows[-1], flush=True)
        if options.json:  # After each shape, so that a later failure loses nothing.
            results.save(run, options.json)
    print(run.footing(), end="")
    if options.plot:
        plot.save([run], options.plot)


def _show(options: argparse.Namespace) -> None:
    runs = [results.load(path) for path in options.saved]
    for run in runs:
        print(f"mgpu bench {run.title}", run.heading(), *run.rows, run.footing(), sep="\n", end="")
    if options.plot:
        plot.save(runs, options.plot)
