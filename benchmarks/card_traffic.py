"""What a warm step asks of a card: operators launched, waits of the host, and bytes copied down.

    python benchmarks/card_traffic.py [--only traffic operator memory]

These are counts of PyTorch's operators, not of kernels, and say nothing of time. `traffic` needs the device "cuda".
`operator` times an imperative operator beside MXNet's, and `memory` follows the memory in use over 2,000 steps.
"""

import argparse
import contextlib
import gc
import statistics
import timeit
from collections import Counter
from pathlib import Path
from unittest import mock

import gluon_nets
import mxnet as mx
import numpy as np
import torch
from gpu import Case, make_batch
from gpu_contestants import CONTESTANTS, make_session
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import mxtrain as mt

CASES = [
    Case("lenet", (128, 1, 28, 28), "Adam"),
    Case("resnet50", (8, 3, 64, 64), "SGD"),
    Case("transformer", (32, 64, 32), "Adam"),
]
NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "detach", "_pin_memory", "is_pinned", "set_", "record_stream")
READS_ON_HOST = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique")


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        options = options or {}
        result = operator(*arguments, **options)
        name = operator.overloadpacket.__name__
        if name in ("copy_", "_to_copy"):
            target, source = arguments[:2] if name == "copy_" else (result, arguments[0])
            if source.is_cuda != target.is_cuda:
                self.counts["bytes"] += target.nbytes * source.is_cuda
                self.counts["waits"] += not (options.get("non_blocking") or arguments[2:3] == (True,))
                return result
        if any(isinstance(leaf, torch.Tensor) and leaf.is_cuda for leaf in tree_leaves([arguments, result])):
            self.counts["launches"] += not (operator.is_view or name.startswith((*NO_KERNEL, *READS_ON_HOST)))
            self.counts["waits"] += name.startswith(READS_ON_HOST)
            self.counts["bytes"] += arguments[0].element_size() if name == "_local_scalar_dense" else 0
        return result


def count(label, step):
    step()
    step()
    counting = Counting()
    with contextlib.ExitStack() as stack:
        for holder in torch.cuda, torch.cuda.Event, torch.cuda.Stream:

            def synchronize(*arguments, original=holder.synchronize):
                counting.counts["waits"] += 1
                original(*arguments)

            stack.enter_context(mock.patch.object(holder, "synchronize", synchronize))
        with counting, torch.autograd.set_multithreading_enabled(False):
            step()
    print("| {} | {launches} | {waits} | {bytes:,} |".format(label, **{"bytes": 0, "waits": 0, **counting.counts}))


def monitored(target, step):
    monitor = mt.Monitor(1).install(target)

    def sampled():
        with monitor:
            step()

    return sampled


def executor_step(case):
    net = mx.sym.SoftmaxOutput(getattr(gluon_nets, case.net)()(mx.sym.var("data")), name="softmax")
    executor, updater = mt.bind(net, {"data": case.shape}, context="gpu"), mt.Updater(mt.SGD(0.01, 0.9))
    images, labels = make_batch(case)

    def step():
        executor.forward(True, data=images, softmax_label=labels)
        executor.backward()
        updater.update(executor.arg_dict, executor.grad_dict, len(images))

    return executor, step


def gluon_step(case):
    net, loss = getattr(gluon_nets, case.net)(), mx.gluon.loss.SoftmaxCrossEntropyLoss()
    net.initialize(ctx=mx.gpu())
    net.hybridize()
    trainer, batch = mx.gluon.Trainer(net.collect_params(), case.optimizer), make_batch(case)

    def step():
        images, labels = (mx.nd.array(array, mx.gpu()) for array in batch)
        with mx.autograd.record():
            losses = loss(net(images), labels)
        losses.backward()
        trainer.step(len(images))

    return step


def traffic_of(case):
    batch, session = make_batch(case), make_session(case, context="gpu")
    by_hand = CONTESTANTS["eager"](case, mx.gpu(), torch.device("cuda", 0))
    metrics = [mt.CrossEntropy(from_logits=True), mt.Accuracy()]
    count(f"{case.net}: PyTorch by hand", lambda: by_hand(batch))
    count(f"{case.net}: a Session", lambda: session.step(batch))
    count(f"{case.net}: with CrossEntropy and Accuracy", lambda: session.step(batch, metrics=metrics))
    count(f"{case.net}: and a Monitor", monitored(session, lambda: session.step(batch, metrics=metrics)))
    count(f"{case.net}: a Monitor on an executor", monitored(*executor_step(case)))
    count(f"{case.net}: a Gluon loop", gluon_step(case))


def traffic():
    print("| A warm step | Launches | Waits | Bytes down |\n|---|--:|--:|--:|")
    for case in CASES:
        traffic_of(case)
    words, shape, nn = 10_000, (20, 35), mx.gluon.nn
    net = gluon_nets.chain(nn.Embedding(words, 64), mx.gluon.rnn.LSTM(64, layout="NTC"), nn.Dense(words, flatten=False))
    options = {"loss": mx.gluon.loss.SoftmaxCrossEntropyLoss(), "optimizer": mt.SGD(1.0), "context": "gpu"}
    session, perplexity = mt.Session(net, {"data": shape}, **options), mt.Perplexity(from_logits=True)
    text = np.random.default_rng(0).integers(words, size=shape)
    count("a language model, with Perplexity", lambda: session.step((text, text), metrics=perplexity))


def operator():
    def microseconds(context):
        array = mx.nd.ones(4, context)
        return timeit.timeit(lambda: [[array + array for _ in range(1000)][-1].wait_to_read()], number=1) * 1000

    rounds = [(microseconds(mx.gpu()), microseconds(mx.cpu())) for _ in range(15)]
    ours, theirs = map(statistics.median, zip(*rounds))
    print(f"Adding tiny arrays takes {ours:.0f} µs on the card, {ours / theirs:.2f} times MXNet's time on the CPU.")


def memory():
    def in_use():
        gc.collect()
        host = int(Path("/proc/self/statm").read_text().split()[1]) * 4096
        return np.array([host, torch.cuda.memory_allocated()]) / 2**20

    case = Case("lenet", (4, 1, 28, 28), "Adam")
    batch, session = make_batch(case), make_session(case, context="gpu")
    steps = {"A Session": lambda: session.step(batch), "An executor": executor_step(case)[1], "Gluon": gluon_step(case)}
    for name, step in steps.items():
        sizes = []
        for length in 200, 2000:
            for _ in range(length):
                step()
            sizes.append(in_use())
        print("{} grows by {:.1f} MB on the host and {:.1f} MB on the card.".format(name, *(sizes[1] - sizes[0])))


def main():
    parts = {"traffic": traffic, "operator": operator, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    for name in parser.parse_args().only:
        parts[name]()


if __name__ == "__main__":
    main()
