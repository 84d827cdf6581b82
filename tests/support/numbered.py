"""Sources whose rows are numbered: a row's label is its number."""

import io
import struct

import mxnet as mx
import numpy as np
import PIL.Image
from nets import S

import mxtrain as mt


class Files:
    """Makes iterators over `rows` numbered rows. A file is written once: earlier iterators may still be reading it."""

    def __init__(self, folder):
        self.folder = folder

    def file(self, name, content):
        if not (path := self.folder / name).exists():
            path.write_bytes(content)
        return path

    def csv(self, rows, size, **options):
        path = self.file(f"{rows}.csv", "".join(f"{row}\n" for row in range(rows)).encode())
        return mx.io.CSVIter(data_csv=str(path), data_shape=(1,), label_csv=str(path), batch_size=size, **options)

    def libsvm(self, rows, size, **options):
        lines = [f"{row} 1:{row}\n" if row % 5 else f"{row} 0:0\n" for row in range(rows)]
        path = self.file(f"{rows}.svm", "".join(lines).encode())
        return mx.io.LibSVMIter(data_libsvm=str(path), data_shape=(3,), batch_size=size, **options)

    def mnist(self, rows, size, shuffle=False, **options):
        images = self.file(f"{rows}.images", struct.pack(">iiii", 2051, rows, 1, 1) + bytes(range(rows)))
        labels = self.file(f"{rows}.labels", struct.pack(">ii", 2049, rows) + bytes(range(rows)))
        paths = {"image": str(images), "label": str(labels)}
        return mx.io.MNISTIter(**paths, batch_size=size, shuffle=shuffle, silent=True, **options)

    def records(self, rows, boxes=False):
        path, index = (self.folder / f"{rows}{'boxes' * boxes}.{suffix}" for suffix in ("rec", "idx"))
        if not path.exists():
            writer = mx.recordio.MXIndexedRecordIO(str(index), str(path), "w")
            for row in range(rows):
                PIL.Image.new("RGB", (2, 2), (row,) * 3).save(picture := io.BytesIO(), "png")
                label = [2, 5, row, 0.1, 0.1, 0.9, 0.9] if boxes else row
                writer.write_idx(row, mx.recordio.pack(mx.recordio.IRHeader(0, label, row, 0), picture.getvalue()))
            writer.close()
        return {"path_imgrec": str(path), "path_imgidx": str(index), "data_shape": (3, 2, 2)}

    def images(self, rows, size, indexed=True, **options):
        files = self.records(rows) | ({} if indexed else {"path_imgidx": "", "shuffle_chunk_size": 4})
        return mx.io.ImageRecordIter(**files, batch_size=size, verbose=False, **options)

    def boxes(self, rows, size, **options):
        files = self.records(rows, boxes=True)
        return mx.io.ImageDetRecordIter(**files, batch_size=size, verbose=False, shuffle_chunk_size=4, **options)

    def python_images(self, rows, size, indexed=True, **options):
        files = self.records(rows) | ({} if indexed else {"path_imgidx": None})
        return mx.image.ImageIter(size, **files, aug_list=[mx.image.CastAug()], **options)

    def arrays(self, rows, size, **options):
        return mx.io.NDArrayIter(np.arange(rows)[:, None], np.arange(rows), size, **options)

    def loader(self, rows, size, **options):
        numbers = np.arange(rows, dtype="float32")
        return mx.gluon.data.DataLoader(mx.gluon.data.ArrayDataset(numbers[:, None], numbers), size, **options)


def regression(source):
    shape = source.provide_data[0][1] if isinstance(source, mx.io.DataIter) else (4, 1)
    net = S.LinearRegressionOutput(S.FullyConnected(S.var("data") / 99, num_hidden=1, name="fc"), name="softmax")
    return mt.Session(net, {"data": shape}, optimizer=mt.SGD(1e-3, momentum=0.5))
