"""A loop of your own, over a plain MXNet executor: `bind`, `Updater` and `CrossEntropy`, each working alone."""

import argparse

import mxtrain as mt
from mxtrain import layers as L

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--context", default="auto")
parser.add_argument("--epochs", type=int, default=5)
args = parser.parse_args()

hidden = L.activation("relu1", L.fully_connected("fc1", L.variable("x"), 128), "relu")
net = L.softmax_output("softmax", L.fully_connected("fc2", hidden, 10), L.variable("y"))
train, test = mt.load_mnist("fashion-sample")

# An executor has one shape, and 50 divides the 3,000 training images. A Session takes batches of any size.
executor = mt.bind(net, {"x": (50, 1, 28, 28)}, context=args.context)
updater = mt.Updater(mt.Adam(0.002))
metric = mt.CrossEntropy()
batches = train.shuffle(seed=0).batch(50)

for epoch in range(args.epochs):
    metric.reset()
    for images, labels in batches.epoch(epoch):
        executor.forward(is_train=True, x=images, y=labels)
        executor.backward()
        updater.update(executor.arg_dict, executor.grad_dict, batch_size=len(images))
        metric.update([labels], executor.outputs)
    print(f"Epoch {epoch + 1}: {metric.format()}")

images, labels = test.batch(len(test))[0]
scorer = mt.bind(net, {"x": images.shape}, context=args.context, training=False, params=executor)
predicted = scorer.forward(x=images)[0].asnumpy().argmax(axis=1)
print(f"Accuracy: {(predicted == labels).sum()}/{len(labels)}")
