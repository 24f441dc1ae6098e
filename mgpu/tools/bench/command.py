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
from mgpu.tools.subject import loading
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
    """Adds a subcommand for each workload, `file` and `show`."""
    rows = parser.add_subparsers(dest="workload", required=True, metavar="WORKLOAD")
    for name, workload in WORKLOADS.items():
        row = rows.add_parser(name, help=f"against {workload.peer}")
        shape = functools.partial(_shape, workload)
        row.add_argument("--shape", type=shape, nargs="+", action="extend", metavar=workload.dimensions)
        row.add_argument("--dtype", type=_dtype_name, choices=workload.dtypes, default=workload.dtypes[0])
        for switch, text in workload.switches.items():
            row.add_argument(_flag(switch), action="store_true", help=text)
        row.set_defaults(run=_measure)
    own = rows.add_parser("file", help="the workloads that a file of yours defines")
    own.add_argument("file", type=files.input_path, metavar="FILE.py", help="a program with a dict named WORKLOADS")
    own.add_argument("names", nargs="*", metavar="NAME", help="which of them to measure (default: all)")
    own.set_defaults(run=_measure_file)
    for row in rows.choices.values():
        row.add_argument("--rounds", type=spelling.positive, default=20, help="turns of each side (default: 20)")
        row.add_argument("--json", type=files.output_path, metavar="FILE", help="save every round's times")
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


def _gpu_name() -> str:
    if (gpu := devices.gpu_in_use()) is None:
        raise measure.BenchmarkError("Benchmarks need a GPU, and JAX has none. `mgpu doctor` says what is missing.")
    return str(gpu.device_kind)


def _run(name: str, workload: Workload, options: argparse.Namespace) -> results.Run:
    """Measures a workload and prints its table. What `options` leaves out has the workload's default."""
    switches = {switch: getattr(options, switch, False) for switch in workload.switches}
    run = results.Run(
        workload=name,
        flags=[_flag(switch) for switch, is_on in switches.items() if is_on],
        dtype=getattr(options, "dtype", workload.dtypes[0]),
        dimensions=workload.dimensions,
        unit=workload.unit,
        peer=workload.peer,
        device=_gpu_name(),
        versions={"mgpu": versions.of_mgpu(), "jax": jax.__version__},
        rounds=options.rounds,
        rows=[],
    )
    print(run.heading(), flush=True)
    shapes = getattr(options, "shape", None) or workload.shapes
    for number, shape in enumerate(shapes, 1):
        with _progress(f"{shape_text(shape)} ({number} of {len(shapes)})", options.rounds) as on_round:
            case = workload.build(shape, run.dtype, **switches)
            run.rows.append(results.Row(shape, case.work, measure.compare(workload, case, options.rounds, on_round)))
        print(run.rows[-1], flush=True)
        if options.json:  # After each shape, so that a later failure loses nothing.
            results.save(run, options.json)
    print(run.footing(), end="")
    return run


def _measure(options: argparse.Namespace) -> None:
    run = _run(options.workload, WORKLOADS[options.workload], options)
    if options.plot:
        plot.save([run], options.plot)


def _measure_file(options: argparse.Namespace) -> None:
    with loading.imported(str(options.file)) as (module, *_):
        workloads = getattr(module, "WORKLOADS", None)
        if not (isinstance(workloads, dict) and workloads and all(isinstance(x, Workload) for x in workloads.values())):
            raise ValueError(
                f"{options.file} needs `WORKLOADS`, a dict from names to `mgpu.tools.workloads.Workload`s."
            )
        names = options.names or list(workloads)
        for name in (name for name in names if name not in workloads):
            raise ValueError(f"{options.file} has no workload {name!r}. It has {spelling.listed([*workloads], 'and')}.")
        if options.json and len(names) > 1:
            raise ValueError(f"--json saves one workload. Name one after the file, such as {names[0]}.")
        runs = []
        for name in names:
            print(name, flush=True)
            runs.append(_run(name, workloads[name], options))
    if options.plot:
        plot.save(runs, options.plot)


def _show(options: argparse.Namespace) -> None:
    runs = [results.load(path) for path in options.saved]
    for run in runs:
        print(f"mgpu bench {run.title}", run.heading(), *run.rows, run.footing(), sep="\n", end="")
    if options.plot:
        plot.save(runs, options.plot)
