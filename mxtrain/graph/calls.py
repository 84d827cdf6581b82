"""How a block and its loss are called, on Symbols or on arrays."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import mxnet as mx

from mxtrain.errors import InputError

Nested: TypeAlias = Any  # A leaf, or lists and tuples of Nested
LossFunction: TypeAlias = Callable[..., Nested]  # A Gluon loss, or a function of the outputs and then the labels


def flattened(value: Nested) -> list[Nested]:
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in flattened(item)]
    return [] if value is None else [value]


def mapped(function: Callable[[Nested], Nested], value: Nested) -> Nested:
    """Apply `function` to each leaf, and keep the nesting."""
    if type(value) in (list, tuple):
        return type(value)(mapped(function, item) for item in value)
    return None if value is None else function(value)


def arguments(names: Sequence[Nested], values: Mapping[str, object]) -> list[Nested]:
    """The values in the nesting of `names`, up to the first argument that has none."""
    found = []
    for name in names:
        if not all(leaf in values for leaf in flattened(name)):
            break
        found.append(mapped(values.__getitem__, name))
    return found


def positional(function: Callable[..., object]) -> tuple[int, bool]:
    """How many arguments a function or a block must be given, and whether it has `*args`."""
    hybrid = isinstance(function, mx.gluon.HybridBlock) and type(function).forward is mx.gluon.HybridBlock.forward
    target = function
    if isinstance(function, mx.gluon.Block):
        target = function.hybrid_forward if hybrid else function.forward
    own = vars(function) if hybrid else {}  # A HybridBlock's own Parameters arrive as arguments too.
    required, variadic = 0, False
    for parameter in list(inspect.signature(target).parameters.values())[hybrid:]:
        if parameter.kind is parameter.VAR_POSITIONAL:
            variadic = True
        elif parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD:
            required += not isinstance(own.get(parameter.name), mx.gluon.Parameter)
    return required, variadic


def call(block: mx.gluon.Block, given: Sequence[Nested]) -> Nested:
    """Call a block. Outside training some, such as GluonCV's YOLO, refuse the targets that they take as `*args`."""
    try:
        return block(*given)
    except (TypeError, ValueError):
        required, variadic = positional(block)
        if not variadic or not 0 < required < len(given) or mx.autograd.is_training():
            raise
    return block(*given[:required])


class LossCall:
    """A loss gets the block's outputs and then the labels. One that needs fewer does without the last outputs."""

    def __init__(self, loss: LossFunction, labels: Sequence[Nested]) -> None:
        if not callable(loss):
            raise InputError(f"loss must be a Gluon loss or a function of the outputs and the labels; got {loss!r}.")
        if isinstance(loss, type):
            raise InputError(f"loss is the class {loss.__name__}. Pass an instance, as in {loss.__name__}().")
        self.loss, self.labels = loss, list(labels)
        required, variadic = positional(loss)
        self._room = None if variadic else required - len(labels)  # How many outputs it takes
        self._refused: set[int] = set()  # The groupings that it has turned down

    def __call__(self, result: Nested, labels: Mapping[str, object]) -> list[Nested]:
        """The loss's values for what the block returned."""
        given = arguments(self.labels, labels)
        outputs = flattened(result)
        if self._room is not None and self._room < 1 < len(outputs):
            raise InputError(
                f"The loss would get only the first of the block's {len(outputs)} outputs, and its second label as a "
                "sample weight. Pass a function of all of them, as in loss=lambda a, b, y, z: l2(a, y) + l2(b, z)."
            )
        refused: set[int] = set()
        for index, grouped in enumerate(self._groupings(result)):
            if index not in self._refused:
                with contextlib.suppress(TypeError, AttributeError, AssertionError):  # It takes single arrays.
                    return self._called(grouped, given, refused)
                refused.add(index)
        return self._called(outputs if self._room is None else outputs[: max(1, self._room)], given, refused)

    def _called(self, outputs: Sequence[Nested], labels: Sequence[Nested], refused: set[int]) -> list[Nested]:
        values = flattened(self.loss(*outputs, *labels))
        self._refused |= refused  # Only now is it sure that the grouping was at fault.
        return values

    def _groupings(self, result: Nested) -> Iterator[Sequence[Nested]]:
        """Ways to pass lists of outputs whole, as `loss(net(x), y)` and `loss(*net(x), y)` do."""
        if not isinstance(result, list | tuple) or self._room is None or not 0 < self._room < len(flattened(result)):
            return
        if self._room == 1:
            yield [result]
        if any(isinstance(item, list | tuple) for item in result[: self._room]):
            yield result[: self._room]
