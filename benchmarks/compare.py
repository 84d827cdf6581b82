"""mxtrain's `fit` beside Module.fit, Gluon and, if it is installed, PyTorch. Run it on an idle machine.

Every run is a process of its own. The contestants take turns, so that drift hits them all alike.
"""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

from contestants import CASES

from mxtrain.runtime.threads import usable_cores


def lineup(case, threads):
    """Title: (contestant, environment). mxtrain runs at its defaults, and the peers get as many threads."""
    equal = {"OMP_NUM_THREADS": str(threads)}
    entries = {"mxtrain": ("mxtrain", {}), "Module": ("module", equal), "Gluon": ("gluon", equal)}
    entries["Module at MXNet's defaults"] = "module", {"MXTRAIN_NO_HOOK": "1"}
    if case.startswith("mlp"):
        entries["Module, 1 thread"] = "module", {"OMP_NUM_THREADS": "1"}
    if case.startswith("lenet"):
        entries["mxtrain, optimize=False"] = "mxtrain-plain", {}
    if importlib.util.find_spec("torch"):
        entries["PyTorch"] = "torch", equal
        if len(CASES[case][0]) == 4:
            entries["PyTorch, channels_last"] = "torch-channels-last", equal
    return entries


def run(contestant, case, variables):
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"} | variables
    command = [sys.executable, str(Path(__file__).with_name("contestants.py")), contestant, case]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{contestant} failed on {case}:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    threads = usable_cores()
    print(f"{threads} threads, median of {args.repeats} runs\n")
    print("| Net | Contestant | ms a step | Range | Time over mxtrain's | Peak MiB |\n|---|---|--:|--:|--:|--:|")
    for case in args.cases:
        entries = lineup(case, threads)
        rounds = [
            {title: run(name, case, variables) for title, (name, variables) in entries.items()}
            for _ in range(args.repeats)
        ]
        ours = statistics.median(results["mxtrain"]["ms"] for results in rounds)
        for title in entries:
            times = [results[title]["ms"] for results in rounds]
            middle, memory = statistics.median(times), statistics.median(results[title]["mib"] for results in rounds)
            cells = f"{middle:.3g}", f"{min(times):.3g}–{max(times):.3g}", f"{middle / ours:.2f}", f"{memory:.0f}"
            print("|", " | ".join([case, title, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
