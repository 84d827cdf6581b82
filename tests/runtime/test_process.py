"""Forks, frees and exits that abort or hang stock MXNet. They run in a child process."""

ENDINGS = """
import io, os, signal, time
import mxtrain
import mxnet as mx
import numpy as np
import PIL.Image

signal.alarm(60)
noise = np.random.default_rng(0).integers(0, 255, (128, 128, 3), "uint8")
PIL.Image.fromarray(noise).save(picture := io.BytesIO(), "png")
writer = mx.recordio.MXIndexedRecordIO("images.idx", "images.rec", "w")
for row in range(100):
    writer.write_idx(row, mx.recordio.pack((0, row, row, 0), b"damaged" if row == 99 else picture.getvalue()))
writer.close()

def images():
    files = {"path_imgrec": "images.rec", "path_imgidx": "images.idx"}
    return mx.io.ImageRecordIter(**files, data_shape=(3, 128, 128), batch_size=50, verbose=False)

for _ in range(5):
    reading = images()
    time.sleep(0.002)
    del reading  # Its thread is on the way to the damaged record.
print("freed")

inherited = images()
if not os.fork():
    signal.alarm(20)
    del inherited
    os._exit(0)
print("forked", os.wait()[1])

class Slow(mx.autograd.Function):
    def forward(self, x):
        return x * 2

    def backward(self, gradient):
        time.sleep(0.1)
        return gradient * 2

x = mx.nd.ones(1)
x.attach_grad()
with mx.autograd.record():
    y = Slow()(Slow()(x))
left_reading = images()
y.backward()  # Still queued at exit
"""


def test_iterators_can_be_freed_and_python_can_exit_at_any_moment(python):
    done = python("-c", ENDINGS)
    assert (done.returncode, done.stdout) == (0, "freed\nforked 0\n"), done.stderr
