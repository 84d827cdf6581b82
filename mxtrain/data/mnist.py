"""MNIST and Fashion-MNIST: from the shipped sample, a download or a folder."""

from __future__ import annotations

import logging
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mxtrain.data.dataset import Dataset
from mxtrain.data.idx import read_idx
from mxtrain.errors import FormatError, InputError, listed

logger = logging.getLogger(__name__)

_FILES = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")
_MIRRORS = {
    "mnist": ("https://ossci-datasets.s3.amazonaws.com/mnist/", "https://storage.googleapis.com/cvdf-datasets/mnist/"),
    "fashion-mnist": (
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
    ),
}
_MD5 = {  # of each of _FILES, gzipped
    "mnist": (
        "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "d53e105ee54ea40749a09fcbcd1e9432",
        "9fb629c4189551a2d022fa330f9573f3",
        "ec29112dd5afa0611ce80d1b7f02629c",
    ),
    "fashion-mnist": (
        "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "25c81989df183df01b3e8a0aad5dffbe",
        "bef4ecab320f06d8554ea6380940ec79",
        "bb300cfdad3c16e7a12a480ee83cd310",
    ),
}


def load_mnist(
    source: str | os.PathLike[str] = "fashion-sample",
    *,
    cache: str | os.PathLike[str] | None = None,
    mirrors: str | Sequence[str] | None = None,
) -> tuple[Dataset, Dataset]:
    """The training and test sets of `(image, label)`: float32 from 0 to 1 of shape (1, 28, 28), and int32.

    `source` is "fashion-sample" (in the package), "mnist" or "fashion-mnist" (downloaded once into `cache`, from the
    first of the `mirrors` that works), or a folder with the four IDX files.
    """
    if source == "fashion-sample":
        folder = Path(__file__).with_name("fashion_sample")
    elif isinstance(source, str) and source in _MIRRORS:
        folder = _download(source, cache, [mirrors] if isinstance(mirrors, str) else mirrors)
    elif not isinstance(source, str | os.PathLike) or not (folder := Path(source).expanduser()).is_dir():
        raise InputError(f"{source!r} is neither a folder nor one of {listed(['fashion-sample', *_MIRRORS])}.")
    found = {name: _find(folder, name) for name in _FILES}
    paths = [path for path in found.values() if path]
    if len(paths) < len(_FILES):
        missing = listed(name for name, path in found.items() if not path)
        raise InputError(
            f"{folder} lacks {missing} (plain or gzipped). It holds: {listed(sorted(os.listdir(folder)))}."
        )
    return _dataset(*paths[:2]), _dataset(*paths[2:])


def _find(folder: Path, name: str) -> Path | None:
    """Find a file under the names that browsers and unpackers give it, preferring the least changed one."""
    pattern = re.compile(name.replace("-", "[-._]") + r"( ?\(\d+\)|\.gz|\.zip)*", re.IGNORECASE)
    matches = [path for path in folder.iterdir() if pattern.fullmatch(path.name)]
    return min(matches, key=lambda path: (not path.is_file(), len(path.name), path.name), default=None)


def _dataset(image_file: Path, label_file: Path) -> Dataset:
    images, labels = read_idx(image_file), read_idx(label_file)
    for file, array, what, ndim in ((image_file, images, "images", 3), (label_file, labels, "labels", 1)):
        if array.ndim != ndim or array.dtype.kind == "f" or (ndim == 3 and array.dtype != np.uint8):
            raise FormatError(f"{file} should hold {what}, as bytes with {ndim} axes, not {array.dtype} {array.shape}.")
    if len(images) != len(labels):
        raise FormatError(f"{image_file} has {len(images)} images, but {label_file} has {len(labels)} labels.")
    return Dataset.from_arrays(np.divide(images[:, None], 255, dtype=np.float32), labels.astype(np.int32))


def _download(source: str, cache: str | os.PathLike[str] | None, mirrors: Sequence[str] | None) -> Path:
    import pooch  # slow to import, and only downloads need it

    folder = Path(cache or os.environ.get("MXTRAIN_DATA") or pooch.os_cache("mxtrain")).expanduser() / source
    bases = [base.rstrip("/") for base in (_MIRRORS[source] if mirrors is None else mirrors)]
    wanted = [(name, md5) for name, md5 in zip(_FILES, _MD5[source]) if not (folder.is_dir() and _find(folder, name))]
    quiet, level = pooch.get_logger(), pooch.get_logger().level
    quiet.setLevel(logging.WARNING)  # pooch's logger writes to the terminal by itself
    try:
        for done, (name, md5) in enumerate(wanted):
            failures = []
            for base in bases:
                logger.info("Downloading %s/%s.gz to %s", base, name, folder)
                downloader = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), timeout=20, chunk_size=1 << 16)
                try:
                    pooch.retrieve(f"{base}/{name}.gz", f"md5:{md5}", f"{name}.gz", folder, downloader=downloader)
                    break
                except (OSError, ValueError) as error:  # the network or the disk; a wrong checksum
                    failures.append(f"\n  {base}/{name}.gz: {error}")
            else:
                tried = "".join(failures) or " nothing"
                raise InputError(
                    f"{source} can't be downloaded. Put {listed(f'{name}.gz' for name, _ in wanted[done:])} in "
                    f"{folder}, or use 'fashion-sample', which needs no download. Tried:{tried}"
                )
    finally:
        quiet.setLevel(level)
    return folder
