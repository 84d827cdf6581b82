"""Check MXNet's operators, as mxtrain runs them, against NumPy formulas and their finite differences.

The cases cover the operators behind Gluon's layers and losses, those of common vision and language models, and random
chains of layers. Each runs in prediction and training, in float32 and float64, with and without `optimize`, and with
each subset of its variables frozen (beyond four: each one, and all but one). It also runs on views, on inputs with many
readers, between convolutions, and again after a pass on other values. Any fault is printed, and the exit code is 1.
oneDNN has other kernels for AVX2 than for AVX-512, and DNNL_MAX_CPU_ISA=AVX2 selects the former.
"""

from __future__ import annotations

import argparse
import functools
import re
import sys
from pathlib import Path

import mxtrain  # noqa: F401  It makes MXNet importable.

sys.path.insert(0, str(Path(__file__).parents[1]))

from audit.calls import CallAudit
from audit.cases import all_cases
from audit.checks import Audit
from audit.faults import not_needed
from audit.numpy_cases import numpy_cases
from audit.runners import RUNNERS
from audit.workers import results


def main() -> int:
    parser = argparse.ArgumentParser(prog="python scripts/audit", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression that picks cases by name")
    parser.add_argument("--trials", default="", help="one that picks trials, such as 'float64|shared'")
    parser.add_argument(
        "--runner",
        choices=RUNNERS,
        default="executors",
        help="block and hybridized run under autograd; run is bind under `mxtrain run`; mxnet is uncorrected",
    )
    parser.add_argument("--numpy", action="store_true", help="the functions of mx.np, as a script calls them")
    parser.add_argument("--script", action="store_true", help="the classic operators, as a script calls them")
    parser.add_argument("--needed", action="store_true", help="check that each correction's case fails without it")
    arguments = parser.parse_args()
    if arguments.needed:
        spare = list(not_needed())
        for fault in spare:
            print(f"{fault.start} passes without {fault.correction}.")
        return int(bool(spare))
    as_script = arguments.numpy or arguments.script
    cases = [
        case for case in (numpy_cases() if arguments.numpy else all_cases()) if re.search(arguments.pattern, case.name)
    ]
    cases = [case for case in cases if case.imperative or arguments.runner != "block"]
    jobs = [(functools.partial(CallAudit if as_script else Audit, case), arguments.runner) for case in cases]

    names, failed = [], set()
    for name, trial, faults in results(jobs, arguments.trials):
        names.append(name)
        if faults:
            if name not in failed:
                print(name)
            failed.add(name)
            print(f"    {trial}: {'; '.join(faults)}", flush=True)
    print(f"{len(set(names))} cases in {len(names)} trials. {len(failed)} cases have faults.")
    return int(bool(failed) or not names)


if __name__ == "__main__":
    sys.exit(main())
