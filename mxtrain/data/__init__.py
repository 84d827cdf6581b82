"""Datasets, batching and the MNIST family of files."""

from mxtrain.data.dataset import Dataset
from mxtrain.data.idx import read_idx
from mxtrain.data.mnist import load_mnist

__all__ = ["Dataset", "load_mnist", "read_idx"]
