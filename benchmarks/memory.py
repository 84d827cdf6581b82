"""Whether memory stays flat: over many steps, over many shapes, and with more data. Each run has its own process."""

import resource
import subprocess
import sys

import contestants
import numpy as np

import mxtrain as mt


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def lenet_epoch(batches):
    shape = (8, 1, 28, 28)
    data = contestants.make_data(shape, batches)
    return contestants.mxtrain_epoch("lenet", shape, "adam", *data), sum(array.nbytes for array in data) / 2**20


def steps():
    epoch, peaks = lenet_epoch(500)[0], []
    for _ in range(10):
        epoch()
        peaks.append(peak())
    print(f"LeNet, peak after 5,000 steps over that after 500: {peaks[-1] / peaks[0]:.3f} ({peaks[-1]:.0f} MiB)")


def data():
    peaks, sizes = [], []
    for batches in (300, 3000):
        epoch, size = lenet_epoch(batches)
        epoch()
        del epoch
        peaks.append(peak())
        sizes.append(size)
    print(f"Ten times the data, growth of the peak over the data's own: {np.diff(peaks)[0] / np.diff(sizes)[0]:.2f}")


def shapes(case):
    def shape(index):
        return (8, 10 + index, 64) if case == "lstm" else (1 + index, 1, 28, 28)

    session = mt.Session(contestants.symbol(case), {"data": shape(0)}, optimizer=mt.Adam())
    peaks = []
    # The largest comes first, so that what grows afterwards is due to the number of shapes alone.
    for count, index in enumerate([499, *np.random.default_rng(0).permutation(499)], 1):
        session.step(contestants.make_data(shape(index), 1))
        if count % 100 == 0:
            peaks.append(peak())
    print(f"{case}, peak after 500 shapes over that after 100: {peaks[-1] / peaks[0]:.3f}", np.round(peaks), "MiB")


RUNS = {"steps": steps, "data": data, "lstm-shapes": lambda: shapes("lstm"), "lenet-shapes": lambda: shapes("lenet")}

if __name__ == "__main__":
    if sys.argv[1:]:
        RUNS[sys.argv[1]]()
    else:
        for name in RUNS:
            subprocess.run([sys.executable, __file__, name], check=True)
