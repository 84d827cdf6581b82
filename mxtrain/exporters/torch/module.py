"""A translated net as a torch.nn.Module."""

from __future__ import annotations

import inspect
import keyword
import re
from collections.abc import Callable, Collection, Iterable

import torch
from torch import Tensor, nn

from mxtrain.errors import InputError, listed
from mxtrain.exporters.torch.model import TorchModel


def argument_names(inputs: Iterable[str], reserved: Collection[str] = ()) -> list[str]:
    """The inputs' names, changed as little as Python allows."""
    names: list[str] = []
    for given in inputs:
        name = re.sub(r"^(?=\d|__|$)", "input", re.sub(r"\W", "_", given, flags=re.ASCII))
        while keyword.iskeyword(name) or name in ("self", *names) or name in reserved:
            name += "_"
        names.append(name)
    return names


class TranslatedNet(nn.Module):
    """Takes the net's inputs in order, and returns its output, or a tuple of several."""

    def __init__(self, model: TorchModel) -> None:
        super().__init__()
        self.translation = model.translation
        self.input_names = list(model.inputs)
        self.paths = {name: weight.path.split(".") for name, weight in model.weights.items()}
        for name, weight in model.weights.items():
            *parents, last = self.paths[name]
            owner = self
            for parent in parents:
                if getattr(owner, parent, None) is None:
                    owner.add_module(parent, nn.Module())
                owner = getattr(owner, parent)
            if weight.is_buffer:
                owner.register_buffer(last, torch.tensor(weight.values))
            else:
                owner.register_parameter(last, nn.Parameter(torch.tensor(weight.values), weight.trainable))

    def compute(self, inputs: list[Tensor]) -> Tensor | tuple[Tensor, ...]:
        variables = dict(zip(self.input_names, inputs))
        for name, path in self.paths.items():  # Looked up each time, since .to() and wrappers replace them.
            value = self
            for part in path:
                value = getattr(value, part)
            variables[name] = value
        outputs = self.translation(variables, self.training)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def __reduce__(self) -> tuple[Callable[..., TranslatedNet], tuple[list[str]], object]:
        return _blank, (self.input_names,), self.__getstate__()


def _class_for(inputs: Iterable[str]) -> type[TranslatedNet]:
    """A subclass whose `forward` names its arguments: torch.export matches `dynamic_shapes` against them."""
    names = argument_names(inputs)

    def forward(self: TranslatedNet, *given: Tensor, **named: Tensor) -> Tensor | tuple[Tensor, ...]:
        tensors = [*given, *[named[name] for name in names[len(given) :] if name in named]]
        if not len(tensors) == len(given) + len(named) == len(names) or not all(map(torch.is_tensor, tensors)):
            found = listed([*(type(value).__name__ for value in given), *(f"{name}=" for name in named)])
            raise InputError(f"The net takes a torch.Tensor for each of {listed(names)}, but got {found}.")
        return self.compute(tensors)

    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in ["self", *names]]
    forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return type(TranslatedNet.__name__, (TranslatedNet,), {"forward": forward, "__module__": __name__})


def _blank(inputs: Iterable[str]) -> TranslatedNet:
    return object.__new__(_class_for(inputs))


def as_module(model: TorchModel) -> TranslatedNet:
    return _class_for(model.inputs)(model).eval()
