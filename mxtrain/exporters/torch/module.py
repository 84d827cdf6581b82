"""Running a net's source, and giving the module the Session's parameters."""

from __future__ import annotations

import hashlib
import linecache
import sys
import types
import uuid
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import nn

from mxtrain.errors import InputError
from mxtrain.exporters.torch.source import Source
from mxtrain.exporters.verify import Arrays, Predict

_FOLLOWING_THE_MODE = ("Dropout", "BatchNorm", "LSTM", "GRU", "RNN")


def _blank(name: str, text: str, objects: Mapping[str, object], kind: str) -> nn.Module:
    return object.__new__(getattr(_executed(name, text, objects), kind))


def _executed(name: str, text: str, objects: Mapping[str, object]) -> types.ModuleType:
    """The source as a Python module. torch.compile looks it up by name, and tracebacks show its lines."""
    if name in sys.modules:
        return sys.modules[name]
    module, filename = types.ModuleType(name), f"<{name}>.py"
    vars(module).update(objects, __file__=filename)
    linecache.cache[filename] = len(text), None, text.splitlines(keepends=True), filename
    exec(compile(text, filename, "exec"), vars(module))

    def reduce(self: nn.Module, protocol: int) -> tuple[Callable[..., nn.Module], tuple[object, ...], object]:
        """A pickle, as for another process, carries the source with it."""
        return _blank, (name, text, dict(objects), type(self).__name__), self.__getstate__()

    for value in vars(module).values():
        if isinstance(value, type) and value.__module__ == name:
            value.__reduce_ex__ = reduce  # type: ignore[assignment]
    return sys.modules.setdefault(name, module)


def run_source(source: Source, text: str) -> types.ModuleType:
    objects = source.helpers.objects
    suffix = uuid.uuid4().hex if objects else hashlib.sha256(text.encode()).hexdigest()
    return _executed(f"mxtrain_net_{suffix[:16]}", text, objects)


def new_module(source: Source, text: str | None = None) -> nn.Module:
    """The net with a copy of its parameters, in evaluation mode."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        net = run_source(source, text or source.text({})).Net(None)
    state = net.state_dict()
    for key, weight in source.tree.weights.items():
        values = torch.from_numpy(np.ascontiguousarray(weight.taken_from(source.params.values[weight.name])))
        state[key].copy_(values.reshape(state[key].shape))
    return net.eval()


def predictor(source: Source, net: nn.Module) -> Predict:
    def predict(batch: Arrays) -> list[np.ndarray]:
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                outputs = net(*[torch.tensor(batch[name]) if name in batch else None for name in source.inputs])
        except Exception as error:
            raise InputError(f"The source for PyTorch fails when it runs: {str(error)[:400]}") from error
        return [output.detach().numpy() for output in (outputs if isinstance(outputs, tuple) else [outputs])]

    return predict


def training_predictor(source: Source) -> Predict:
    """Takes the branches of training, with no dropout and with the running statistics, so that it can be compared."""
    net = new_module(source, source.text({}).replace("training=self.training", "training=False"))
    for module in net.modules():
        bases = [base.__name__ for base in type(module).__mro__ if base.__module__.startswith("torch.")]
        module.training = not bases[0].startswith(_FOLLOWING_THE_MODE)
    return predictor(source, net)
