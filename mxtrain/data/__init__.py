"""Datasets, batching and the MNIST family of files."""

from mxtrain.data.dataset import Dataset

__all__ = ["Dataset"]
