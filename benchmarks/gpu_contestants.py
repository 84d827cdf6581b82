"""The ways to train that `gpu.py` times. Each gives a loop of `case.steps` steps, or None if it can't run the case."""

import functools
import logging
import warnings

import gluon_nets
import mxnet as mx
import numpy as np
import torch
import torch_nets

import mxtrain as mt

STOCK = {"Adam": {"learning_rate": 0.002}, "SGD": {"learning_rate": 0.01, "momentum": 0.9}}


def make_session(case, **options):
    return mt.Session(
        getattr(gluon_nets, case.net)(),
        {"data": case.shape},
        loss=mx.gluon.loss.SoftmaxCrossEntropyLoss(),
        optimizer=mt.Adam(0.002) if case.optimizer == "Adam" else mt.SGD(0.01, 0.9),
        default_initializer=mx.init.Xavier(),
        **options,
    )


def repeated(step, case):
    def loop(batch):
        for _ in range(case.steps):
            step(batch)

    return loop


def session(case, context, device, **options):
    return repeated(
        make_session(case, context=context, backend="torch", precision=case.precision, **options).step, case
    )


def gluon(case, context, device):
    """An unchanged Gluon loop, with the net and the loss hybridized."""
    if case.precision or context.device_type != "gpu":
        return None
    net, loss = getattr(gluon_nets, case.net)(), mx.gluon.loss.SoftmaxCrossEntropyLoss()
    net.initialize(mx.init.Xavier(), context)
    net.hybridize()
    loss.hybridize()
    trainer = mx.gluon.Trainer(net.collect_params(), case.optimizer, STOCK[case.optimizer])

    def step(batch):
        images, labels = (mx.nd.array(array, context) for array in batch)
        with mx.autograd.record():
            losses = loss(net(images), labels)
        losses.backward()
        trainer.step(case.shape[0])
        return losses.mean().asscalar()

    return repeated(step, case)


class Repeating(mx.io.DataIter):
    """One batch many times, from arrays on the host, so that the timing has no slicing of a data set in it."""

    def __init__(self, batch, steps):
        super().__init__(len(batch[0]))
        self.batch, self.steps, self.left = mx.io.DataBatch(*([mx.nd.array(array)] for array in batch)), steps, steps
        self.provide_data, self.provide_label = [("data", batch[0].shape)], [("softmax_label", batch[1].shape)]

    def reset(self):
        self.left = self.steps

    def next(self):
        if not self.left:
            raise StopIteration
        self.left -= 1
        return self.batch


def module(case, context, device):
    """`Module.fit` with its accuracy. Each epoch ends with a copy of the parameters to the host."""
    if case.precision or context.device_type != "gpu":
        return None
    net = mx.sym.SoftmaxOutput(getattr(gluon_nets, case.net)()(mx.sym.var("data")), name="softmax")
    quiet = logging.getLogger("module")
    quiet.setLevel(logging.ERROR)
    trained = mx.mod.Module(net, context=context, logger=quiet)
    batches = Repeating((np.zeros(case.shape), np.zeros(case.shape[0])), case.steps)
    options = {"optimizer": case.optimizer, "optimizer_params": STOCK[case.optimizer], "initializer": mx.init.Xavier()}

    warnings.filterwarnings("ignore", "Parameters already initialized")

    def loop(batch):
        if not trained.binded:
            batches.batch = Repeating(batch, 1).batch
        trained.fit(batches, num_epoch=1, **options)

    return loop


def by_hand(case, context, device, compiled=False):
    net = getattr(torch_nets, case.net)().to(device)
    weights = list(net.parameters())
    optimizer = torch.optim.Adam(weights, 0.002) if case.optimizer == "Adam" else torch.optim.SGD(weights, 0.01, 0.9)

    def loss_of(images, labels):
        with torch.autocast(device.type, torch.bfloat16, enabled=case.precision == "bfloat16"):
            return torch.nn.functional.cross_entropy(net(images), labels)

    if compiled:
        loss_of = torch.compile(loss_of, mode="reduce-overhead" if device.type == "cuda" else None, dynamic=False)

    def step(batch):
        optimizer.zero_grad()
        loss = loss_of(*(torch.from_numpy(array).to(device) for array in batch))
        loss.backward()
        optimizer.step()
        return loss.item()

    return repeated(step, case)


CONTESTANTS = {
    "session": session,
    "compiled-session": functools.partial(session, compile=True),
    "gluon": gluon,
    "module": module,
    "eager": by_hand,
    "compiled": functools.partial(by_hand, compiled=True),
}
