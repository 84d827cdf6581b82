"""What a Monitor costs on LeNet, as four ratios. Run it on an idle machine.

The variants take turns, one step each and in a new order every round, so that drift hits them all alike.
Times are medians. A step ends when MXNet has finished all its work.
"""

import argparse
import random
import resource
import statistics
import time
from collections.abc import Callable

import mxnet as mx

import mxtrain as mt
from mxtrain import layers as L


def lenet() -> mx.sym.Symbol:
    net = L.variable("data")
    for index, filters in (1, 20), (2, 50):
        net = mx.sym.Convolution(net, kernel=(5, 5), num_filter=filters, name=f"conv{index}")
        net = mx.sym.Pooling(L.activation(f"tanh{index}", net, "tanh"), kernel=(2, 2), stride=(2, 2), pool_type="max")
    net = L.activation("tanh3", L.fully_connected("fc1", net, 500), "tanh")
    return L.softmax_output("softmax", L.fully_connected("fc2", net, 10), L.variable("softmax_label"))


def watched(step: Callable[[], object], monitor) -> Callable[[], None]:
    def run() -> None:
        if monitor:
            monitor.tic()
        step()
        if monitor:
            monitor.toc()
        mx.nd.waitall()

    return run


def session_step(batch, monitor=None) -> Callable[[], None]:
    session = mt.Session(
        lenet(), {"data": batch[0].shape}, optimizer=mt.Adam(0.002), default_initializer=mx.init.Normal(0.1)
    )
    if monitor:
        monitor.install(session)
    return watched(lambda: session.step(batch), monitor)


def module_step(batch, monitor=None) -> Callable[[], None]:
    module, data = mx.mod.Module(lenet()), mx.io.DataBatch([mx.nd.array(batch[0])], [mx.nd.array(batch[1])])
    module.bind([("data", batch[0].shape)], [("softmax_label", batch[1].shape)])
    module.init_params(mx.init.Normal(0.1))
    module.init_optimizer(optimizer="adam", optimizer_params={"learning_rate": 0.002})
    if monitor:
        module.install_monitor(monitor)
    return watched(lambda: (module.forward_backward(data), module.update()), monitor)


def medians(variants: dict[str, Callable[[], None]], rounds: int) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in variants}
    for _ in range(rounds + 3):
        for name in random.sample(list(variants), len(variants)):
            start = time.perf_counter()
            variants[name]()
            times[name].append(time.perf_counter() - start)
    return {name: 1000 * statistics.median(taken[3:]) for name, taken in times.items()}


def memory_growth(batch, steps: int) -> float:
    """Peak memory after all the steps, over that after the first fifth. Every step is sampled."""
    step, peaks = session_step(batch, mt.Monitor(1, check_finite=True, checks=())), []
    for count in steps // 5, steps - steps // 5:
        for _ in range(count):
            step()
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    return peaks[1] / peaks[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=60, help="timed steps of each variant, at batch 128")
    parser.add_argument("--steps", type=int, default=5000, help="steps of the memory run, at batch 8")
    options = parser.parse_args()
    train = mt.load_mnist("fashion-sample")[0]
    growth = memory_growth(next(iter(train.batch(8))), options.steps)  # First, while nothing has set a higher peak

    batch, never = next(iter(train.batch(128))), 10**9
    variants = {
        "Session": session_step(batch),
        "Session, unsampled": session_step(batch, mt.Monitor(never, checks=())),
        "Session, sampled": session_step(batch, mt.Monitor(1)),
        "Session, check_finite": session_step(batch, mt.Monitor(never, check_finite=True, checks=())),
        "Module": module_step(batch),
        "Module, unsampled": module_step(batch, mt.Monitor(never, checks=())),
        "Module, sampled": module_step(batch, mt.Monitor(1)),
        "Module, mx.mon.Monitor": module_step(batch, mx.mon.Monitor(1)),
    }
    ms = medians(variants, options.rounds)
    for name, taken in ms.items():
        print(f"{name:26}{taken:7.1f} ms")
    stock = ms["Module, mx.mon.Monitor"] - ms["Module"]
    unsampled, sampled = ({}, {})
    for host in "Session", "Module":
        unsampled[host] = ms[f"{host}, unsampled"] / ms[host]
        sampled[host] = (ms[f"{host}, sampled"] - ms[host]) / stock
    rows = [
        ("Unsampled step / step with no monitor", unsampled, 1.02),
        ("Time that sampling adds / mx.mon.Monitor's", sampled, 0.33),
        ("Step with check_finite / step without", {"Session": ms["Session, check_finite"] / ms["Session"]}, 1.05),
        (f"Peak memory at step {options.steps} / at step {options.steps // 5}", {"Session": growth}, 1.02),
    ]
    print()
    for title, ratios, target in rows:
        print(f"{title:44}target {target:.2f}   " + "   ".join(f"{host} {r:.3f}" for host, r in ratios.items()))


if __name__ == "__main__":
    main()
