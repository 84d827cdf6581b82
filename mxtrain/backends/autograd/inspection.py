"""Looking at the calls of a block that runs under autograd, for what a graph would show before the pass."""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from mxtrain.arrays import Array, to_numpy
from mxtrain.backends.autograd.calling import as_node
from mxtrain.errors import InputError, ShapeError
from mxtrain.graph import heads, indices, kinds, traits
from mxtrain.graph.calls import flattened, mapped
from mxtrain.graph.indices import IndexCheck
from mxtrain.graph.nodes import Graph, Tensor, variable
from mxtrain.graph.shapes import Shape, tensor_shapes
from mxtrain.runtime import eager, hybridized
from mxtrain.runtime.modes import CLASSIC, Seed, classic
from mxtrain.runtime.places import ArrayPlace

_MOST_KNOWN = 512


class Journal:
    """The values that some arrays had before a pass wrote into them."""

    def __init__(self, watched: Callable[[int], NDArray | None]) -> None:
        """`watched` finds such an array by its `eager.key_of`."""
        self._watched = watched
        self.written: dict[int, tuple[ArrayPlace, Array]] = {}

    def note(self, key: int) -> None:
        if key not in self.written and (array := self._watched(key)) is not None and array.stype == "default":
            place = ArrayPlace(array, "")
            self.written[key] = place, place.read()

    def undo(self) -> None:
        for place, saved in self.written.values():
            place.write(saved)


class _SuspectLabels(NamedTuple):
    """Labels of `pick` that are out of range. They are allowed where the loss's gradient shows that they are masked."""

    probe: NDArray  # A zero that was added to the picked values
    bad: np.ndarray
    refusal: Callable[[np.ndarray], InputError]


@attrs.define
class Notes:
    """What one pass has called."""

    seed: Seed | None = None
    first_row: int = 0  # Of this device's part
    recorded: bool = False  # By autograd
    inputs: dict[int, tuple[str, NDArray, Array]] = attrs.field(factory=dict)  # Name, argument and source
    custom: bool = False  # A CustomOp
    has_heads: bool = False  # An operator that defines its own gradient, such as make_loss
    normalised: list[NDArray] = attrs.field(factory=list)  # The outputs of heads that divide their own gradient
    suspects: list[_SuspectLabels] = attrs.field(factory=list)
    needs_recording: bool = False  # There were suspect labels, but no gradient to check them by.

    def check_suspects(self, ends: Sequence[NDArray]) -> None:
        """Refuse a label out of range that has a part in the `ends` of the pass."""
        ends = [end for end in ends if self.suspects and eager.is_recorded(end)]
        for probe, bad, refusal in self.suspects if ends else ():
            try:
                gradient = classic(mx.autograd.grad(ends, [probe], retain_graph=True)[0]).asnumpy()
            except mx.MXNetError as error:
                if "unreachable" in str(error):
                    continue
                raise refusal(bad) from None
            counted = bad.reshape(gradient.size, -1) & (gradient.reshape(-1, 1) != 0)
            if counted.any():
                raise refusal(counted.reshape(bad.shape))


class _Facts(NamedTuple):
    """Of one kind of call."""

    source: object  # Holding a Symbol keeps its id from reuse.
    random: bool
    custom: bool
    has_heads: bool
    normalised: Sequence[bool]  # For each output
    checks: Sequence[indices.Check] | None  # None if they depend on the shapes


class Inspector:
    """Seeds the random operators, checks labels and ids, and takes `notes`. `others` are further hooks."""

    def __init__(self, others: Mapping[str, eager.Hook], before_write: Callable[[int], None]) -> None:
        names = traits.HEAD | traits.CHECKED | traits.SAMPLER | traits.MAY_DRAW
        self._hooks = eager.OperatorHooks(dict.fromkeys(names, self._operator) | dict(others), self._before_write)
        self._passed_on = before_write
        self._known: dict[Hashable, _Facts] = {}
        self.notes = Notes()

    def install(self, stack: contextlib.ExitStack, notes: Notes, graphs: bool = True, writes: bool = True) -> None:
        """Each patch costs time, so the caller says whether there may be calls of `graphs`, and any `writes`."""
        self.notes = notes
        stack.enter_context(self._hooks.installed())
        if writes:
            stack.enter_context(eager.host_writes_noted(self._before_write))
        if graphs:
            stack.enter_context(hybridized.graph_calls(self._graph))

    @contextlib.contextmanager
    def installed(self, notes: Notes) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            self.install(stack, notes)
            yield

    def _before_write(self, key: int) -> None:
        self.notes.inputs.pop(key, None)
        self._passed_on(key)

    def _operator(self, call: eager.Call) -> object:
        arrays = {f"input{slot}": array for slot, array in enumerate(call.inputs)}
        shapes = {name: array.shape for name, array in arrays.items()} if call.op in traits.CHECKED else {}
        key = call.op, str(call.options), *shapes.values()
        if (facts := self._known.get(key)) is None:
            node = attrs.evolve(as_node(call), inputs=[variable(name) for name in arrays])
            known = {tensor: shapes[tensor.node.name] for tensor in node.inputs if shapes}
            facts = self._learn(key, None, Graph([Tensor(node)]), known, arrays)
        if facts.random and call.op == "Dropout" and self.notes.seed:
            call.options["cudnn_off"] = True  # cuDNN's keeps a generator of its own, which is seeded once.
        return self._run(facts, arrays, call.run, call.op)

    def _graph(self, call: hybridized.GraphCall) -> object:
        if (facts := self._known.get(id(call.symbol))) is None:
            facts = self._learn(id(call.symbol), call.symbol, Graph.parse(call.symbol), None, {})
        if facts.checks is not None:
            return self._run(facts, {}, call.run, call.block.name)
        arguments, params = call.arrays()
        key = id(call.symbol), *(array.shape for array in arguments.values())
        if (facts := self._known.get(key)) is None:
            graph, shapes = Graph.parse(call.symbol), dict[Tensor, Shape]()
            with contextlib.suppress(ShapeError):  # The call is about to fail, and say why.
                shapes = tensor_shapes(graph, {name: array.shape for name, array in (arguments | params).items()})
            facts = self._learn(key, call.symbol, graph, shapes, arguments)
        return self._run(facts, arguments, call.run, call.block.name)

    def _learn(
        self,
        key: Hashable,
        source: object,
        graph: Graph,
        shapes: Mapping[Tensor, Shape] | None,
        inputs: Mapping[str, NDArray],
    ) -> _Facts:
        nodes = graph.nodes()
        checks: list[indices.Check] | None = None if any(node.op in traits.CHECKED for node in nodes) else []
        if shapes is not None:
            checks = indices.batch_checks(graph, shapes, inputs)
        if len(self._known) >= _MOST_KNOWN:
            self._known.clear()
        facts = self._known[key] = _Facts(
            source,
            any(map(kinds.is_random, nodes)),
            any(node.op == "Custom" for node in nodes),
            any(node.op in traits.HEAD for node in nodes),
            [heads.is_normalised(heads.origin(tensor)) for tensor in graph.outputs],
            checks,
        )
        return facts

    def _run(self, facts: _Facts, arrays: Mapping[str, NDArray], run: Callable[[], Any], layer: str) -> object:
        notes = self.notes
        notes.custom |= facts.custom
        notes.has_heads |= facts.has_heads
        if facts.random and notes.seed:
            notes.seed.apply()
        suspects = [found for check in facts.checks or () if (found := self._check(check, arrays, layer))]
        result = run()
        for bad, refusal in suspects:
            result = self._probed(result, bad, refusal)
        if facts.has_heads:
            notes.normalised += [output for output, own in zip(flattened(result), facts.normalised) if own]
        return result

    def _check(
        self, check: indices.Check, arrays: Mapping[str, NDArray], layer: str
    ) -> tuple[np.ndarray, Callable[[np.ndarray], InputError]] | None:
        """Raise for bad values or, if they may be masked, return them. The batch's own are not read from the device."""
        if not isinstance(check, IndexCheck):
            with CLASSIC.entered():
                check.check(arrays)
            return None
        array = arrays[check.name]
        name, _, source = self.notes.inputs.get(eager.key_of(array), ("An array", array, array))
        data = to_numpy(source)
        if (bad := check.violations(data)) is None:
            return None
        named = attrs.evolve(check, name=name, layer=check.layer or _calling_block() or layer)
        first_row = self.notes.first_row
        if not check.maskable:
            raise named.refusal(data, bad, first_row)
        return bad, lambda counted: named.refusal(data, counted, first_row)

    def _probed(self, result: Any, bad: np.ndarray, refusal: Callable[[np.ndarray], InputError]) -> object:
        output = flattened(result)[0]
        if bad.size % output.size or (output.size > 1 and output.shape[0] != len(bad)):
            raise refusal(bad)
        if not self.notes.recorded:
            self.notes.needs_recording = True
            return result
        with mx.autograd.pause():
            probe = mx.np.zeros_like(output) if isinstance(output, mx.np.ndarray) else mx.nd.zeros_like(output)
            probe.attach_grad()
        self.notes.suspects.append(_SuspectLabels(probe, bad, refusal))
        return mapped(lambda array: array + probe if array is output else array, result)


def _calling_block() -> str:
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((owner.name for owner in owners if isinstance(owner, mx.gluon.Block)), "")
