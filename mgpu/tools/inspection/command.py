"""The arguments of `mgpu inspect`."""

import argparse
import pathlib

from mgpu.runtime.inspection import explanation, traced_calls
from mgpu.tools import files, subject, terminal
from mgpu.tools.inspection import summary, text
from mgpu.tools.inspection.listings import STAGES, Listings


def _page_path(text: str) -> pathlib.Path:
    return files.output_path(text, (".html", ".htm"))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the call to inspect, and what to show in place of its summary."""
    subject.add_arguments(parser, runs=False)
    subject.add_kernel_option(parser)
    views = parser.add_mutually_exclusive_group()
    views.add_argument("--stage", type=str.lower, choices=STAGES, help="print that stage, with its lines of Python")
    views.add_argument("--explain", action="store_true", help="say what layout inference and fusion chose, and why")
    text = "write a page with all the stages side by side (default: NAME.html)"
    views.add_argument("--html", type=_page_path, nargs="?", const=True, metavar="FILE", help=text)
    parser.set_defaults(run=_run)


def _kernels(call: subject.Call, options: argparse.Namespace) -> dict[str, Listings]:
    """Returns the call's distinct kernels, by their titles."""
    with call.running(), terminal.busy(f"Compiling {call}"):
        kernels = [kernel.compiled() for kernel in traced_calls(call.function, call.arrays, None)]
    call.require_kernels(len(kernels))
    distinct = list({(kernel.digest, kernel.program.launch_grid): kernel for kernel in kernels}.values())
    titled = {}
    for number, kernel in subject.chosen_kernels(list(enumerate(distinct, 1)), options):
        place = f" (kernel {number} of {len(distinct)})" if len(distinct) > 1 else ""
        titled[f"{terminal.printable(kernel.program.name)} for {kernel.target}{place}"] = Listings(kernel)
    return titled


def _run(options: argparse.Namespace) -> None:
    with subject.opened(options) as call:
        kernels = _kernels(call, options)
    if options.explain:
        print("\n\n".join(explanation(listings.kernel.program) for listings in kernels.values()))
    elif options.html:
        from mgpu.tools.inspection import page

        path = _page_path(f"{call.name}.html") if options.html is True else options.html
        files.write(path, page.render(f"mgpu: {call}", kernels))
        print(f"Wrote {path}.")
    elif options.stage:
        for title, listings in kernels.items():
            text.show_stage(title, options.stage, listings.stage(options.stage))
    else:
        for title, listings in kernels.items():
            text.show_summary(title, summary.sections(listings))
