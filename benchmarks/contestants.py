"""One timed run of one contestant on one net. `compare.py` starts this in a process of its own and reads the JSON.

Every contestant shuffles, batches, updates and scores accuracy. The clock runs from the end of a warm-up epoch to
the end of the next one.
"""

import json
import resource
import sys
import time

import numpy as np

# name: (shape of a batch, optimizer, batches in an epoch)
CASES = {
    "mlp-adam": ((32, 784), "adam", 600),
    "mlp-momentum": ((32, 784), "sgd", 600),
    "lenet": ((128, 1, 28, 28), "adam", 30),
    "lenet-predict": ((128, 1, 28, 28), None, 60),
    "resnet18": ((32, 3, 64, 64), "sgd", 6),
    "lstm": ((32, 35, 64), "adam", 30),
}
SETTINGS = {"adam": {"learning_rate": 0.002}, "sgd": {"learning_rate": 0.01, "momentum": 0.9}}


def make_data(shape, batches):
    rng = np.random.default_rng(0)
    rows = shape[0] * batches
    return rng.random((rows, *shape[1:]), np.float32), rng.integers(10, size=rows).astype(np.float32)


def gluon_net(case):
    from mxnet.gluon import model_zoo, nn, rnn

    if case == "resnet18":
        return model_zoo.vision.resnet18_v1(classes=10)
    net = nn.HybridSequential()
    if case == "lstm":
        net.add(rnn.LSTM(128, layout="NTC", input_size=64), nn.HybridLambda(lambda F, h: F.mean(h, axis=1)))
    elif case.startswith("mlp"):
        net.add(nn.Dense(128, activation="relu"))
    else:
        for filters in (20, 50):
            net.add(nn.Conv2D(filters, 5, activation="tanh"), nn.MaxPool2D(2))
        net.add(nn.Dense(500, activation="tanh"))
    net.add(nn.Dense(10))
    return net


def symbol(case):
    import mxnet as mx

    return mx.sym.SoftmaxOutput(gluon_net(case)(mx.sym.var("data")), name="softmax")


def mxtrain_epoch(case, shape, optimizer, x, y, optimize=True):
    import mxnet as mx

    import mxtrain as mt

    rule = {"adam": mt.Adam(0.002), "sgd": mt.SGD(0.01, 0.9), None: None}[optimizer]
    session = mt.Session(symbol(case), {"data": shape}, optimizer=rule, optimize=optimize)
    data = mt.Dataset.from_arrays(x, y)

    def epoch():
        if optimizer is None:
            np.concatenate([session.predict(batch)[0] for batch in data.batch(shape[0])])
        else:
            mt.fit(session, data.shuffle(0).batch(shape[0]), epochs=1, metrics=[mt.Accuracy()], progress=False)
        mx.nd.waitall()

    return epoch


def module_epoch(case, shape, optimizer, x, y):
    import mxnet as mx

    module, data = mx.mod.Module(symbol(case)), mx.io.NDArrayIter(x, y, shape[0], shuffle=optimizer is not None)
    module.bind(data.provide_data, data.provide_label, for_training=optimizer is not None)
    module.init_params(mx.init.Xavier())

    def epoch():
        if optimizer is None:
            module.predict(data).asnumpy()
        else:
            module.fit(data, num_epoch=1, optimizer=optimizer, optimizer_params=SETTINGS[optimizer])
        mx.nd.waitall()

    return epoch


def shuffled(rows, size):
    return np.random.permutation(rows).reshape(-1, size)


def gluon_epoch(case, shape, optimizer, x, y):
    import mxnet as mx

    net, loss, accuracy = gluon_net(case), mx.gluon.loss.SoftmaxCrossEntropyLoss(), mx.metric.Accuracy()
    net.initialize(mx.init.Xavier())
    for block in (net, loss):
        block.hybridize(static_alloc=True, static_shape=True)
    trainer = optimizer and mx.gluon.Trainer(net.collect_params(), optimizer, SETTINGS[optimizer])

    def epoch():
        for rows in shuffled(len(x), shape[0]):
            images, labels = mx.nd.array(x[rows]), mx.nd.array(y[rows])
            if optimizer is None:
                net(images).softmax().asnumpy()
                continue
            with mx.autograd.record():
                logits = net(images)
                losses = loss(logits, labels)
            losses.backward()
            trainer.step(len(rows))
            accuracy.update([labels], [logits])
        mx.nd.waitall()

    return epoch


def torch_net(case):
    from torch import nn

    class Residual(nn.Module):
        def __init__(self, inputs, outputs, stride):
            super().__init__()
            self.body = nn.Sequential(
                *normed(inputs, outputs, 3, stride), nn.ReLU(True), *normed(outputs, outputs, 3, 1)
            )
            self.skip = nn.Sequential(*normed(inputs, outputs, 1, stride)) if stride > 1 else nn.Identity()

        def forward(self, x):
            return (self.body(x) + self.skip(x)).relu_()

    class MeanLSTM(nn.LSTM):
        def forward(self, x):
            return super().forward(x)[0].mean(1)

    def normed(inputs, outputs, kernel, stride):
        return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs)

    if case == "resnet18":
        widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
        blocks = [Residual(a, b, b // a) for a, b in zip(widths, widths[1:])]
        stem = *normed(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)
        return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10))
    if case == "lstm":
        return nn.Sequential(MeanLSTM(64, 128, batch_first=True), nn.Linear(128, 10))
    if case.startswith("mlp"):
        return nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    features = nn.Conv2d(1, 20, 5), nn.Tanh(), nn.MaxPool2d(2), nn.Conv2d(20, 50, 5), nn.Tanh(), nn.MaxPool2d(2)
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(800, 500), nn.Tanh(), nn.Linear(500, 10))


def torch_epoch(case, shape, optimizer, x, y, channels_last=False):
    import torch

    layout = torch.channels_last if channels_last else torch.contiguous_format
    net, x, y = torch_net(case).to(memory_format=layout), torch.from_numpy(x), torch.from_numpy(y).long()
    rule = (
        torch.optim.Adam(net.parameters(), 0.002)
        if optimizer == "adam"
        else torch.optim.SGD(net.parameters(), 0.01, 0.9)
    )

    def epoch():
        correct = 0
        for rows in torch.from_numpy(shuffled(len(x), shape[0])):
            images = x[rows].contiguous(memory_format=layout)
            if optimizer is None:
                with torch.inference_mode():
                    net(images).softmax(1).numpy()
                continue
            rule.zero_grad()
            logits = net(images)
            torch.nn.functional.cross_entropy(logits, y[rows]).backward()
            rule.step()
            correct += (logits.argmax(1) == y[rows]).sum().item()

    return epoch


CONTESTANTS = {
    "mxtrain": mxtrain_epoch,
    "mxtrain-plain": lambda *arguments: mxtrain_epoch(*arguments, optimize=False),
    "module": module_epoch,
    "gluon": gluon_epoch,
    "torch": torch_epoch,
    "torch-channels-last": lambda *arguments: torch_epoch(*arguments, channels_last=True),
}


def main(contestant, case):
    if "bool" not in vars(np):
        np.bool = bool  # With mxtrain's hook off, this is what MXNet needs on Python 3.11 with NumPy 1.26.
    shape, optimizer, batches = CASES[case]
    epoch = CONTESTANTS[contestant](case, shape, optimizer, *make_data(shape, batches))
    epoch()
    start = time.perf_counter()
    epoch()
    milliseconds = (time.perf_counter() - start) / batches * 1000
    print(json.dumps({"ms": milliseconds, "mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}))


if __name__ == "__main__":
    main(*sys.argv[1:])
