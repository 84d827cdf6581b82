"""What the user has said about a net: its inputs and labels and, for a Gluon block, how to call it."""

from __future__ import annotations

from collections.abc import Mapping

import attrs
import mxnet as mx

from mxtrain.errors import InputError
from mxtrain.graph.calls import LossCall, LossFunction, Nested, flattened
from mxtrain.graph.scaling import Scaling
from mxtrain.graph.shapes import Inputs, Spec, as_specs
from mxtrain.keys import Names
from mxtrain.runtime import gluon
from mxtrain.runtime.hybridized import FirstCalls
from mxtrain.runtime.modes import NumpyMode


def nested_specs(described: Names | Inputs) -> tuple[dict[str, Spec], list[Nested]]:
    """Read `inputs` or `labels`: a Spec for each array, and the names as a block's arguments.

    A list of shapes under the name "state" is one argument, of the arrays "state.0", "state.1" and so on.
    """
    names = [described] if isinstance(described, str) else described
    if isinstance(names, list | tuple) and all(isinstance(name, str) for name in names):
        return dict.fromkeys(names, Spec(())), list(names)
    if not isinstance(described, Mapping):
        specs = as_specs(described)
        return specs, list(specs)
    flat = {}

    def walk(name: str, value: object) -> Nested:
        if isinstance(value, list | tuple) and value and isinstance(value[0], list | tuple | Spec):
            return [walk(f"{name}.{index}", item) for index, item in enumerate(value)]
        flat[name] = value
        return name

    arguments = [walk(name, value) for name, value in described.items()]
    return as_specs(flat), arguments


@attrs.frozen
class BlockSetup:
    """A block, and how the user wants it called."""

    block: mx.gluon.Block
    inputs: dict[str, Spec]  # May hold the labels' shapes too
    labels: dict[str, Spec]
    arguments: list[Nested]
    loss: LossCall | None
    numpy: NumpyMode
    trace: bool | None
    scaling: Scaling
    trains: bool  # The Session has an optimizer.
    first_calls: FirstCalls = attrs.field(factory=FirstCalls)

    @classmethod
    def read(
        cls,
        block: mx.gluon.Block,
        inputs: Inputs,
        labels: Names | Inputs | None,
        loss: LossFunction | None,
        numpy: NumpyMode,
        trace: bool | None,
        scaling: Scaling,
        trains: bool,
    ) -> BlockSetup:
        specs, arguments = nested_specs(inputs)
        if labels is None:
            labels = [name for name in specs if name.endswith("label")] or ["label"]
        label_specs, label_arguments = nested_specs(labels if loss is not None else labels or "label")
        arguments = [name for name in arguments if name not in label_arguments]
        if not any(specs[name].shape for name in flattened(arguments)):
            raise InputError("A Session needs the shape of at least one input, as in {'data': (32, 10)}.")
        modes: list[NumpyMode] = []
        block.apply(lambda _: modes.append(NumpyMode.current()))  # @use_np sets the mode in every method of a class.
        arrays = map(gluon.first_array, block.collect_params().values())
        if any(mode.arrays for mode in modes) or any(isinstance(array, mx.np.ndarray) for array in arrays):
            numpy = NumpyMode(True, True)
        call = None if loss is None else LossCall(loss, label_arguments)
        return cls(block, specs, label_specs, arguments, call, numpy, trace, scaling, trains)

    @property
    def functions(self) -> list[object]:
        """The block and its loss."""
        return [self.block, self.loss.loss] if self.loss else [self.block]

    @property
    def roots(self) -> list[mx.gluon.Block]:
        """The block and, if it is one too, the loss."""
        return [function for function in self.functions if isinstance(function, mx.gluon.Block)]

    @property
    def block_name(self) -> str:
        return type(self.block).__name__

    @property
    def loss_name(self) -> str:
        loss = self.loss and self.loss.loss
        return f"The loss {getattr(loss, '__name__', type(loss).__name__)}"

    def parameters(self) -> dict[str, mx.gluon.Parameter]:
        return {name: parameter for root in self.roots for name, parameter in root.collect_params().items()}
