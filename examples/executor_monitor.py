"""Train LeNet in a loop of your own, with no Session: `bind`, an Updater, a metric, and a Monitor's tic and toc."""

import argparse
import sys

import mxnet as mx
from lenet import lenet

import mxtrain as mt
from mxtrain.monitor import table

BATCH_SIZE = 100


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--context", default="auto", help="auto (default), cpu, gpu or gpu:1")
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()

    train, test = mt.load_mnist("fashion-sample")
    shapes = {"x": (BATCH_SIZE, 1, 28, 28), "y": (BATCH_SIZE,)}
    executor = mt.bind(lenet(), shapes, context=args.context, default_initializer=mx.init.Normal(0.1))
    print("Context:", executor.outputs[0].context)
    updater, loss = mt.Updater(mt.Adam(0.002)), mt.CrossEntropy()
    monitor = mt.Monitor(100, pattern=".*(weight|output)$")
    monitor.install(executor)

    for epoch in range(args.epochs):
        loss.reset()
        for images, labels in train.shuffle(seed=epoch).batch(BATCH_SIZE):
            monitor.tic()
            [probabilities] = executor.forward(is_train=True, x=images, y=labels)
            executor.backward()
            updater.update(executor.arg_dict, executor.grad_dict, batch_size=BATCH_SIZE)
            loss.update(labels, probabilities)
            if records := monitor.toc():
                print(table(records))
        print(f"Epoch {epoch + 1}: {loss}")

    correct = 0
    for images, labels in test.batch(BATCH_SIZE):
        correct += (executor.forward(x=images)[0].asnumpy().argmax(axis=1) == labels).sum()
    print(f"Accuracy: {correct}/{len(test)}")


if __name__ == "__main__":
    try:
        main()
    except mt.MXTrainError as error:
        sys.exit(f"error: {error}")
