"""mxtrain beside Module, Gluon and, if they are installed, PyTorch and onnxruntime. Run it on an idle machine.

Each contestant has a process of its own. After a warm-up they take turns, one epoch each, so that drift hits them
all alike. The tables are Markdown.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from contestants import CASES

from mxtrain.runtime.threads import usable_cores

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MXNET_OMP_MAX_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
PREDICTING = [name for name, case in CASES.items() if case.optimizer is None]
IMAGES = [name for name, case in CASES.items() if len(case.shape) == 4]
MODERN = [name for name, case in CASES.items() if case.net in ("mobilenet", "face", "transformer")]
UNTRACED = ["mlp-adam", "lenet", "transformer"]


class Contestant(NamedTuple):
    title: str
    loop: str
    options: dict = {}
    cases: Collection[str] = CASES  # Those that it runs unless it is asked for by name
    needs: str = "mxtrain"


CONTESTANTS = {
    "mxtrain": Contestant("**mxtrain**", "mxtrain"),
    "plain": Contestant("mxtrain, `optimize=False`", "mxtrain", {"optimize": False}, ["lenet", "lenet-predict"]),
    "checkout": Contestant("mxtrain, other checkout", "mxtrain"),
    "module": Contestant("Module", "module"),
    "module-1": Contestant("Module, 1 thread", "module", cases=["mlp-adam", "mlp-momentum"]),
    "gluon": Contestant("Gluon", "gluon"),
    "stock": Contestant("Module at MXNet's defaults", "module"),
    "torch": Contestant("PyTorch", "torch", needs="torch"),
    "channels-last": Contestant("PyTorch, channels_last", "torch", {"channels_last": True}, IMAGES, "torch"),
    "compile": Contestant("`torch.compile`", "torch", {"channels_last": True, "compiled": True}, MODERN, "torch"),
    "onnxruntime": Contestant("onnxruntime", "onnxruntime", cases=PREDICTING, needs="onnxruntime"),
    "backend": Contestant('mxtrain, `backend="torch"`', "mxtrain", {"backend": "torch"}, [*MODERN, "lstm"], "torch"),
    "compiled-session": Contestant("mxtrain, `compile=True`", "mxtrain", {"compile": True}, [], "torch"),
    "untraced": Contestant("mxtrain, `trace=False`", "mxtrain", {"trace": False}, UNTRACED),
    "trainer": Contestant("Gluon, not hybridized", "gluon", {"hybridize": False}, UNTRACED),
}
QUICK = ["mxtrain", "checkout", "module", "gluon", "torch", "channels-last", "onnxruntime"]

# Each column of a summary: the figure, the contestants whose lowest one counts, and whose it is divided by.
SPEEDUPS = {
    "Module at MXNet's defaults": ("ms", ["stock"], "mxtrain"),
    "The faster of Module and Gluon, with the same cores": ("ms", ["module", "module-1", "gluon"], "mxtrain"),
    "The fastest PyTorch": ("ms", ["torch", "channels-last", "compile"], "mxtrain"),
    "onnxruntime": ("ms", ["onnxruntime"], "mxtrain"),
}
VARIANTS = {
    '`backend="torch"` over the default': ("ms", ["backend"], "mxtrain"),
    "`compile=True` over `torch.compile`": ("ms", ["compiled-session"], "compile"),
    "`trace=False` over a `Trainer` loop": ("ms", ["untraced"], "trainer"),
    "Time over the other checkout's": ("ms", ["mxtrain"], "checkout"),
    "Peak memory over the other checkout's": ("mib", ["mxtrain"], "checkout"),
}


def environment(name, args):
    """mxtrain runs at its defaults, and its peers get as many threads."""
    variables = {key: value for key, value in os.environ.items() if key not in THREAD_VARIABLES}
    if args.threads or not (name == "stock" or CONTESTANTS[name].loop == "mxtrain"):
        variables["OMP_NUM_THREADS"] = str(args.threads or usable_cores())
    particular = {
        "module-1": {"OMP_NUM_THREADS": "1"},
        "stock": {"MXTRAIN_NO_HOOK": "1"},
        "checkout": {"PYTHONPATH": str(args.checkout)},
        "compile": {"TORCHINDUCTOR_FREEZING": "1"},
    }
    return variables | particular.get(name, {})


def lineup(case, args):
    named = args.contestants or [
        name for name in (QUICK if args.quick else CONTESTANTS) if case in CONTESTANTS[name].cases
    ]
    unfit = {"untraced", "trainer"} if case in PREDICTING else {"onnxruntime"}
    if not args.checkout:
        unfit.add("checkout")
    names = dict.fromkeys(["mxtrain", *named])
    return [name for name in names if name not in unfit and importlib.util.find_spec(CONTESTANTS[name].needs)]


def race(case, args):
    """The results of each contestant's timed epochs. One that fails is reported, and left out."""
    workers, logs, results = {}, {}, {}

    def listen(name):
        if line := workers[name].stdout.readline():
            results[name].append(json.loads(line))
            return
        logs[name].seek(0)
        print(f"{name} failed on {case}:", *logs[name].read().splitlines()[-10:], sep="\n", file=sys.stderr)
        del results[name]

    with contextlib.ExitStack() as stack:
        for name in lineup(case, args):
            loop, options = CONTESTANTS[name].loop, json.dumps(CONTESTANTS[name].options)
            command = [sys.executable, Path(__file__).with_name("contestants.py"), loop, case, options]
            logs[name], results[name] = stack.enter_context(tempfile.TemporaryFile("w+")), []
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": logs[name], "bufsize": 0}
            workers[name] = stack.enter_context(subprocess.Popen(command, env=environment(name, args), **pipes))
        for name in list(results):
            listen(name)
        for _ in range(1 + args.repeats):
            for name in list(results):
                time.sleep(0.02)  # The last one's threads spin for a while before they sleep.
                with contextlib.suppress(BrokenPipeError):
                    workers[name].stdin.write(b"\n")
                listen(name)
    return {name: answers[2:] for name, answers in results.items()}  # Without the start and the warm-up


def row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def report(case, results):
    """Print a net's rows, and return each contestant's median time and peak memory."""
    figures = {
        name: {"ms": statistics.median(epoch["ms"] for epoch in epochs), "mib": epochs[-1]["mib"]}
        for name, epochs in results.items()
    }
    for index, (name, epochs) in enumerate(results.items()):
        times, median = [epoch["ms"] for epoch in epochs], figures[name]["ms"]
        ratio = f"{median / figures['mxtrain']['ms']:.2f}" if "mxtrain" in figures else ""
        cells = f"{median:.3g}", f"{min(times):.3g}–{max(times):.3g}", ratio, f"{figures[name]['mib']:.0f}"
        row("" if index else CASES[case].title, CONTESTANTS[name].title, *cells)
    return figures


def summarise(heading, columns, figures):
    def ratio(found, key, names, base):
        values = [found[name][key] for name in names if name in found]
        return f"{min(values) / found[base][key]:.2f}" if values and base in found else ""

    table = {title: [ratio(found, *column) for found in figures.values()] for title, column in columns.items()}
    table = {title: cells for title, cells in table.items() if any(cells)}
    if table:
        print(f"\n{heading}\n")
        row("Net", *table)
        print("|---|" + "--:|" * len(table))
        for case, *cells in zip(figures, *table.values()):
            row(CASES[case].title, *cells)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="fewer nets, contestants and repeats: about 3 minutes")
    parser.add_argument("--cases", nargs="+", choices=CASES)
    parser.add_argument("--contestants", nargs="+", choices=CONTESTANTS, help="run just these beside mxtrain")
    parser.add_argument("--repeats", type=int, help="timed epochs for each contestant: 5, or 3 with --quick")
    parser.add_argument("--threads", type=int, help="for every contestant, in place of the defaults")
    parser.add_argument("--checkout", type=Path, help="the root of another checkout of mxtrain, to compare with")
    args = parser.parse_args()
    if args.checkout and not (args.checkout / "mxtrain" / "__init__.py").is_file():
        parser.error(f"{args.checkout} is not a checkout of mxtrain.")
    if "checkout" in (args.contestants or ()) and not args.checkout:
        parser.error("The contestant `checkout` needs --checkout.")
    if any(count is not None and count < 1 for count in (args.repeats, args.threads)):
        parser.error("--repeats and --threads must be 1 or more.")
    args.cases = args.cases or ([*MODERN, "lstm"] if args.quick else list(CASES))
    args.repeats = args.repeats or (3 if args.quick else 5)
    return args


def main():
    args = parse_arguments()
    print(f"{args.threads or usable_cores()} threads, median of {args.repeats} epochs\n")
    print("| Net | Contestant | ms a step | Range | Time over mxtrain's | Peak MiB |\n|---|---|--:|--:|--:|--:|")
    figures = {case: report(case, race(case, args)) for case in args.cases}
    summarise("How many times as fast mxtrain is:", SPEEDUPS, figures)
    summarise("Other ways to run mxtrain:", VARIANTS, figures)
    if any(len(figures[case]) < len(lineup(case, args)) for case in figures):
        sys.exit("Some contestants failed, so the tables are incomplete.")


if __name__ == "__main__":
    main()
