"""`mgpu check`: the checker, on generated inputs."""

import argparse

import mgpu
from mgpu.tools import spelling, subject, terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the call to check, and the checker's options."""
    subject.add_arguments(parser, runs=True)
    text = "orders of warps and asynchronous work to try (default: 2)"
    parser.add_argument("--schedules", type=spelling.positive, default=2, metavar="N", help=text)
    text = "the warp instructions after which a cluster counts as livelocked"
    parser.add_argument("--step-limit", type=spelling.positive, metavar="N", help=text)
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    with subject.opened(options) as call:
        inputs, target = call.inputs(options), mgpu.current_target().name
        with call.running(), terminal.busy(f"Simulating {call}"):
            report = mgpu.sim.check(call.function, *inputs, schedules=options.schedules, step_limit=options.step_limit)
    call.require_kernels(report.launches)
    counts = f"{terminal.counted(report.launches, 'kernel')}, {terminal.counted(options.schedules, 'schedule')}"
    print(f"{call} on {target}: {counts}\n{report}")
    return int(bool(report.findings))
