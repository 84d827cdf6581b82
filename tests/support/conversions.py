"""What the tests of the conversion to PyTorch share."""

import importlib.util
import sys

import numpy as np
import torch
from both_backends import assert_close

import mxtrain as mt


def session_of(net, inputs, **options):
    """Every parameter and running statistic has random values."""
    session, random = mt.Session(net, inputs, **options), np.random.default_rng(0)
    session.set_params({name: random.uniform(0.1, 0.6, array.shape) for name, array in session.params.items()})
    for name in [name for name in session.params if not name.endswith("_var")]:
        session.params[name] = session.params[name].asnumpy() - 0.35
    return session


def batch_of(**shapes):
    return {name: np.random.default_rng(1).normal(size=shape).astype("float32") for name, shape in shapes.items()}


def assert_predicts(module, session, batch):
    with torch.no_grad():
        found = module(*map(torch.tensor, batch.values()))
    for output, expected in zip(found if isinstance(found, tuple) else [found], session.predict(batch), strict=True):
        assert_close(output.numpy(), expected)


def imported(path):
    spec = importlib.util.spec_from_file_location(path.parent.name, path)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)  # torch.compile looks it up there.
    spec.loader.exec_module(module)
    return module


def from_source(session, folder, **options):
    return imported(mt.export_torch(session, folder, **options)[0]).Net()
