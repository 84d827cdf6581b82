"""The `mxtrain` command. It starts without MXNet, so that `doctor` can say what is wrong with it."""

from __future__ import annotations

import argparse
import io
import sys
from collections.abc import Sequence

from mxtrain.commands import doctor, launch, run
from mxtrain.errors import InputError, MXTrainError
from mxtrain.runtime import builds

__all__ = ["main"]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="mxtrain", description="Tools for training with Apache MXNet.")
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, summary: str, usage: str | None = None) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, usage=usage)

    check = add("doctor", "check the installation, and train one step on each device")
    check.add_argument("--context", help="try only this context, and fail unless it works")
    check.add_argument("--backend", default="auto", choices=["auto", "mxnet", "torch"], help="as for a Session")

    usage = "%(prog)s [--cpu] [--stock] (SCRIPT | -m MODULE) [ARG ...]"
    old = add("run", "run an unchanged MXNet script, on today's NumPy and with MXNet's faulty kernels corrected", usage)
    old.add_argument("--cpu", action="store_true", help="run a script that was written for GPUs on the CPU")
    old.add_argument("--stock", action="store_true", help="keep MXNet's own kernels, to reproduce an old result")
    old.add_argument("-m", dest="module", action="store_true", help="run a module, as python -m does")
    job = add("launch", "run a script as a distributed job on this machine", "%(prog)s -n N [options] SCRIPT [ARG ...]")
    job.add_argument("-n", "--workers", type=int, required=True, metavar="N", help="the number of workers")
    job.add_argument("-s", "--servers", type=int, default=1, metavar="N", help="the number of servers (default: 1)")
    job.add_argument(
        "--grace",
        type=float,
        default=launch.GRACE,
        metavar="SECONDS",
        help="how long workers have to save and exit after Ctrl-C or SIGTERM (default: %(default)s)",
    )
    for command in (old, job):  # one argument for both, or argparse would swallow a "--" meant for the script
        command.add_argument("script", nargs=argparse.REMAINDER, metavar="SCRIPT", help="the script and its arguments")

    add("inspect", "describe a parameter file, a model or a checkpoint").add_argument("path")
    convert = add("convert", "convert a parameter file or a model to the format that the target's suffix names")
    convert.add_argument("source")
    convert.add_argument("target")
    convert.add_argument(
        "--input",
        action="append",
        default=[],
        metavar="NAME=SHAPE[:DTYPE][@BATCH_AXIS]",
        help="an input of the model, such as data=1,3,224,224; once for each",
    )
    convert.add_argument("--to", choices=["onnx", "torch"], help="for torch, the target is a folder or a .py file")
    convert.add_argument("--no-verify", action="store_true", help="write a model without checking it against MXNet")
    return parser


def _dispatch(options: argparse.Namespace) -> int:
    if options.command == "doctor":
        return doctor.doctor(options.context, options.backend)
    builds.require_installed()
    if options.command == "inspect":
        from mxtrain.storage.inspection import describe

        print(describe(options.path))
        return 0
    if options.command == "convert":
        from mxtrain.commands.convert import convert

        convert(options.source, options.target, options.input, options.to, not options.no_verify)
        return 0
    words = options.script[1:] if options.script[:1] == ["--"] else options.script
    if not words:
        raise InputError(f"Name the script to {options.command}.")
    if options.command == "run":
        return run.run(words[0], words[1:], module=options.module, cpu=options.cpu, stock=options.stock)
    return launch.launch(words[0], words[1:], workers=options.workers, servers=options.servers, grace=options.grace)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit code."""
    options = _parser().parse_args(argv)
    if options.command == "inspect" and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Names may hold what the locale can't show.
    try:
        return _dispatch(options)
    except (MXTrainError, OSError) as error:
        print(f"mxtrain {options.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
