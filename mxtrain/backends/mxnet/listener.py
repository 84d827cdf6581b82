"""Giving the tensors that an executor's callback delivers their names in the user's graph."""

from __future__ import annotations

import re
from collections import Counter, deque
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING

import attrs
import mxnet as mx
from mxnet.executor import Executor

from mxtrain.graph import traits
from mxtrain.graph.anatomy import Anatomy, Entry, Origin
from mxtrain.graph.nodes import Tensor
from mxtrain.runtime import taps

if TYPE_CHECKING:
    from mxtrain.model.protocol import Observer


@attrs.frozen
class Naming:
    """How one executor's tensors are named. It holds no reference to the executor."""

    shown: Anatomy  # The user's graph
    running: Anatomy  # The graph that the executor runs
    gradients: Mapping[Entry, list[str]]

    @classmethod
    def of(cls, executor: Executor, shown: Anatomy | None = None) -> Naming:
        running = Anatomy(executor.get_optimized_symbol())
        return cls(shown or running, running, running.gradient_entries(executor.debug_str()))


class Listener:
    """Shows an Observer the tensors of one executor, until it is closed."""

    def __init__(
        self, observer: Observer, executor: Executor, naming: Naming, lane: Hashable = 0, lanes: int = 1
    ) -> None:
        self.observer, self.naming, self.lane, self.lanes = observer, naming, lane, lanes
        self._calls: Counter[str] = Counter()
        self._awaited: Counter[str] = Counter()  # The forward pass's outputs that are still to come
        self._expected: deque[tuple[str, str, int]] = deque()
        self.tap = taps.Tap(executor, self._receive)

    def close(self) -> None:
        self.tap.close()

    def reraise(self) -> None:
        self.tap.reraise()

    def __enter__(self) -> Listener:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.tap.close()
        if kind is None:
            self.tap.reraise()

    def begin_forward(self) -> None:
        self._calls.clear()
        self._expected.clear()
        running = self.naming.running
        self._awaited = Counter(running.outputs)
        # MXNet fails when asked for the inputs of control flow.
        plain = running.nodes and not any(node.op in traits.CONTROL_FLOW for node in running.nodes)
        if self.observer.operator_inputs and plain:
            for node in running.nodes:
                for slot, tensor in enumerate(node.inputs):
                    if tensor.node.is_variable:  # MXNet announces a variable, and then the input that it is.
                        self._expected.append((tensor.node.name, "", 0))
                    self._expected.append((f"{node.name}_", node.name, slot))
            self.tap.show_inputs(until=running.name(Tensor(running.nodes[-1])))

    def begin_backward(self) -> None:
        """For a backward pass whose forward pass the Listener may not have seen."""
        self._calls.clear()
        self._awaited.clear()
        self.tap.show_inputs(None)

    def add(self, origin: Origin, array: mx.nd.NDArray) -> None:
        self.observer.add(origin, array, self.lane, self.lanes)

    def _receive(self, name: str, array: mx.nd.NDArray) -> None:
        shown = self.naming.shown
        if self._awaited[name]:
            self._awaited[name] -= 1
            if name in shown.origins:
                self.add(shown.origins[name], array)
        elif self._expected and name.startswith(self._expected[0][0]):
            _, layer, slot = self._expected.popleft()
            # A correction may have given the layer's name to another operator, with other inputs.
            is_same = layer in shown.by_name and shown.by_name[layer].op == self.naming.running.by_name[layer].op
            if is_same and name not in shown.origins and slot < len(shown.by_name[layer].inputs):
                source = shown.origins[shown.name(shown.by_name[layer].inputs[slot])]
                array = self.tap.executor.arg_dict.get(source.name, array)  # A rewrite may have rearranged a variable.
                self.add(Origin(name, source.kind, source.layer, source=source.name), array)
        else:
            for tensor in self.naming.gradients.get(self._entry(name), ()):
                if tensor in shown.gradients and self.observer.wants(f"{tensor}_backward"):
                    self.add(shown.gradients[tensor], array)

    def _entry(self, name: str) -> Entry:
        """Older operators name a backward node's outputs after their inputs, so their calls are counted."""
        node = "sum_grad" if name == "sum_grad_output" else re.sub(r"(.*_backward)_.*", r"\1", name)
        count = self._calls[node]
        self._calls[node] += 1
        if node == "sum_grad":
            return node, count, 0
        if numbered := re.fullmatch(r"(.*)_output(\d*)", name):
            custom = numbered[1] in self.naming.running.custom
            return numbered[1] + "_backward" * custom, 0, int(numbered[2] or 0)
        return node, 0, count
