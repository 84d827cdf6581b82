"""One command for a card: check a step against MXNet on the CPU, train LeNet, and time six ways to train.

    python benchmarks/gpu.py [--context gpu:1] [--only check train time] [--nets lenet] [--contestants session]

With `--context cpu` it times smaller nets on the torch backend, in the process's CPU time. The exit code is 1 if a
check fails. Every contestant takes each batch from the host, updates with the same optimizer, and reads a result.
"""

import argparse
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import mxnet as mx
import numpy as np
import torch
from gpu_contestants import CONTESTANTS, make_session

import mxtrain as mt

LEAST_ACCURACY = 0.8
LOSS_TOLERANCE = 1e-4
# Of the length of the whole gradient. Rounding tips some ReLUs and maxima, and BatchNorm magnifies that.
GRADIENT_TOLERANCE = {"lenet": 2e-3, "resnet18": 3e-2}


class Case(NamedTuple):
    net: str
    shape: tuple
    optimizer: str
    steps: int = 1  # In one round of timing
    precision: str | None = None

    def __str__(self):
        return f"{self.net}, {'×'.join(map(str, self.shape))}, {self.optimizer}, {self.precision or 'float32'}"


CHECKED = [Case("lenet", (32, 1, 28, 28), "Adam"), Case("resnet18", (8, 3, 64, 64), "SGD")]
TIMED_ON_CPU = [
    Case("lenet", (128, 1, 28, 28), "Adam", 4),
    Case("resnet18", (16, 3, 64, 64), "SGD", 1),
    Case("transformer", (32, 64, 32), "Adam", 4),
]
TIMED_ON_GPU = [
    Case("lenet", (128, 1, 28, 28), "Adam", 100),
    Case("resnet50", (32, 3, 224, 224), "SGD", 10),
    Case("resnet50", (32, 3, 224, 224), "SGD", 10, "bfloat16"),
    Case("transformer", (32, 64, 32), "Adam", 100),
]


def make_batch(case):
    rng = np.random.default_rng(0)
    return rng.random(case.shape, np.float32), rng.integers(10, size=case.shape[0])


def check(case, context, backend):
    reference = make_session(case, context="cpu", backend="mxnet")
    session = make_session(case, context=context, backend=backend, precision="float32", params=reference)
    losses = [each.step(make_batch(case)).loss for each in (reference, session)]
    expected, found = (
        np.concatenate([grad.asnumpy().ravel() for grad in each.grads.values()]) for each in (reference, session)
    )
    losses_after = [each.step(make_batch(case), update=False).loss for each in (reference, session)]
    loss, after = (abs(ours - right) / losses[0] for right, ours in (losses, losses_after))
    gradient = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    passed = loss <= LOSS_TOLERANCE and max(gradient, after) <= GRADIENT_TOLERANCE[case.net]
    print(
        f"{'ok' if passed else 'FAILED'}: {case}: the loss differs by {loss:.0e}, the gradient by {gradient:.0e}, "
        f"and the loss after the update by {after:.0e}"
    )
    return passed


def train(context, backend):
    script = Path(__file__).parents[1] / "examples" / "lenet.py"
    start = time.perf_counter()
    command = [sys.executable, script, "--context", context, "--backend", backend]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        print(f"FAILED: examples/lenet.py:\n{done.stderr}")
        return False
    correct, total = map(int, re.search(r"Accuracy: (\d+)/(\d+)", done.stdout).groups())
    passed, seconds = correct / total > LEAST_ACCURACY, time.perf_counter() - start
    print(f"{'ok' if passed else 'FAILED'}: examples/lenet.py scores {correct / total:.3f}, in {seconds:.0f} s")
    return passed


def compare_speed(case, context, device, rounds, names):
    """Each round times every contestant once, so that a drift of the machine affects them alike."""
    batch, clock = make_batch(case), time.perf_counter if device.type == "cuda" else time.process_time
    made = {name: CONTESTANTS[name](case, context, device) for name in names}
    loops = {name: loop for name, loop in made.items() if loop}

    def milliseconds(loop):
        start = clock()
        loop(batch)
        mx.nd.waitall()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return (clock() - start) * 1000 / case.steps

    for loop in [*loops.values()] * 2:
        milliseconds(loop)
    timings = [{name: milliseconds(loop) for name, loop in loops.items()} for _ in range(rounds)]
    print(case)
    for name in loops:
        ratios = [timing["eager"] / timing[name] for timing in timings]
        print(
            f"  {name:16}{statistics.median(timing[name] for timing in timings):8.2f} ms a step, "
            f"{statistics.median(ratios):.2f} times eager PyTorch's speed ({min(ratios):.2f} to {max(ratios):.2f})"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--context", default="gpu")
    parser.add_argument("--backend", default="torch", choices=["auto", "mxnet", "torch"])
    parser.add_argument("--only", nargs="+", choices=["check", "train", "time"], default=["check", "train", "time"])
    parser.add_argument("--nets", nargs="+", help="to time; by default all")
    parser.add_argument("--contestants", nargs="+", choices=CONTESTANTS, default=list(CONTESTANTS))
    parser.add_argument("--rounds", type=int, default=9, help="of each timing; the median counts")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be 1 or more")
    sys.stdout.reconfigure(line_buffering=True)

    trial = make_session(CHECKED[0], context=args.context, backend=args.backend)
    [place], backend = trial.contexts, trial.backend
    device = torch.device("cuda", place.device_id) if place.device_type == "gpu" else torch.device("cpu")
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    print(f"{name}; the {backend} backend; MXNet {mx.__version__}, PyTorch {torch.__version__}, NumPy {np.__version__}")

    results = [check(case, place, backend) for case in CHECKED if "check" in args.only]
    if "train" in args.only:
        results.append(train(args.context, backend))
    for case in TIMED_ON_GPU if device.type == "cuda" else TIMED_ON_CPU:
        if "time" in args.only and case.net in (args.nets or [case.net]):
            compare_speed(case, place, device, args.rounds, dict.fromkeys([*args.contestants, "eager"]))
    return 0 if all(results) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except mt.MXTrainError as error:
        sys.exit(f"error: {error}")
