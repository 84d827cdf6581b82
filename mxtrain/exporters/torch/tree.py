"""The tree of modules: where each layer and each parameter lives."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence

import mxnet as mx

from mxtrain.exporters.torch.bodies import RESERVED, Body, Module, Statement, Writer
from mxtrain.exporters.torch.forms import PLAIN, Layer, Weight
from mxtrain.exporters.torch.steps import Flow, Step
from mxtrain.exporters.torch.text import identifier
from mxtrain.exporters.tracing import Path, children
from mxtrain.graph.nodes import Node

_SEQUENTIAL = mx.gluon.nn.HybridSequential, mx.gluon.nn.Sequential


def _common_start(paths: Sequence[Path]) -> Path:
    columns = itertools.takewhile(lambda keys: len(set(keys)) == 1, zip(*paths))
    return tuple(keys[0] for keys in columns)


class Tree:
    """The modules for a prediction's Flow and, if there is a second, for that of training."""

    def __init__(self, flows: Sequence[Flow], inputs: Sequence[str]) -> None:
        self.root, self._flows, self._inputs = Module("Net", block=flows[0].calls[0].block), flows, inputs
        self.weights: dict[str, Weight] = {}  # By key in the state_dict, without the second keys of what is shared
        self.ties: list[tuple[str, str]] = []  # Attributes that are to be the same objects as others
        self._uses: dict[Node, Module] = {}  # The layer that a step calls, or the module that holds a variable
        self._homes: dict[str, tuple[Module, str]] = {}  # For each parameter, a module and the text after its own
        self._inlined: set[Path] = set()
        self._statements: dict[object, Statement] = {}
        self._place_blocks_that_are_layers()
        self._place_layers()
        self._place_parameters()
        while not self._write_bodies():
            pass
        self._complete_blocks()

    def _steps(self) -> list[Step]:
        return [step for flow in self._flows for step in flow.steps]

    def _at(self, path: Path) -> Module:
        module = self.root
        for key in path:
            blocks = children(module.block) if module.block is not None else {}
            module = module.children.get(key) or self._add(module, key, key, blocks.get(key))
        return module

    def _add(self, parent: Module, key: str, name: str, block: mx.gluon.Block | None = None) -> Module:
        taken = {*RESERVED, *(child.name for child in parent.children.values())}
        if block is None and parent.block is not None:
            taken |= set(children(parent.block))
        is_index = block is not None and re.fullmatch(r"0|[1-9][0-9]{0,3}", key)
        parent.children[key] = Module(key if is_index else identifier(name, taken), parent, block)
        return parent.children[key]

    def _hold(self, module: Module, layer: Layer) -> None:
        module.layer = layer
        for attribute, weight in layer.weights.items():
            if weight.name in self._homes:
                home, rest = self._homes[weight.name]
                self.ties.append((f"{module.text()}.{attribute}", home.text() + rest))
                continue
            self.weights[f"{module.key}.{attribute}"] = weight
            if weight.convert is None:
                self._homes[weight.name] = module, f".{attribute}"

    def _place_blocks_that_are_layers(self) -> None:
        """A Dense becomes an nn.Linear. What it does besides goes into its caller or, failing that, a subclass."""
        by_path: dict[Path, list[Step]] = defaultdict(list)
        for step in self._steps():
            parent = step.call.parent
            if parent and step.call.path[-1] == "act" and type(parent.block).__module__.startswith("mxnet.gluon.nn"):
                step.call = parent
            if not step.is_variable:
                by_path[step.call.path].append(step)
        parents = {path[:depth] for path in by_path for depth in range(len(path))}
        for path, steps in by_path.items():
            block, calls = steps[0].call.block, {step.call for step in steps}
            if not path or block is None or path in parents:
                continue
            if len(steps) == len(calls) and all(step.lone and step.lone == steps[0].lone for step in steps):
                for step in steps:
                    step.layer, step.template = step.lone, PLAIN
            layers = [step.layer for step in steps if step.layer]
            plain = len(steps) == len(calls) and all(step.template == PLAIN and not step.targets for step in steps)
            if len(set(layers)) != 1 or not (plain or layers[0].weights):
                continue
            layer = layers[0]
            if {weight.name for weight in layer.weights.values()} != set(block.collect_params()):
                continue
            in_list = isinstance(steps[0].call.lineage()[-2].block, _SEQUENTIAL)
            if plain or layer.kind.endswith("Cell") or (not in_list and type(block).__module__.startswith("mxnet.")):
                self._inlined.add(path)
            elif layer.kind.startswith("BatchNorm"):  # convert_sync_batchnorm would drop a subclass's `forward`.
                continue
            self._hold(self._at(path), layer)
            self._uses |= {step: self._at(path) for step in steps if step.layer}

    def _place_layers(self) -> None:
        placed: dict[object, Module] = {}
        for step in self._steps():
            if step.layer is None or step in self._uses:
                continue
            owner = self._at(step.call.path)
            key = (step.layer, *step.layer.weights.values())
            if not step.has_weights:  # Each call of a block makes up new names for the same layers.
                key += (owner, "" if step.automatic else step.label)
            if key not in placed:
                is_named = step.label not in ("", "fwd") and (step.has_weights or not step.automatic)
                name = step.label if is_named else re.sub(r"\dd$", "", step.layer.kind).lower()
                placed[key] = self._add(owner, f"\0{len(placed)}", name)
                self._hold(placed[key], step.layer)
            self._uses[step] = placed[key]

    def _place_parameters(self) -> None:
        """Those that no layer holds: in the block that has them, or else in the innermost group that reads them."""
        read_in: dict[str, list[Path]] = defaultdict(list)
        for flow in self._flows:
            readings = [(tensor.node, step.call.path) for step in flow.steps for tensor in step.inputs]
            for node, path in readings + [(tensor.node, ()) for tensor in flow.outputs]:
                if node.is_variable and node.name not in (*self._inputs, *self._homes):
                    read_in[node.name].append(path)
        owners = {
            value.name: (call.path, key)
            for flow in self._flows
            for call in reversed(flow.calls)
            for key, value in vars(call.block or object).items()
            if isinstance(value, mx.gluon.Parameter)
        }
        for name, paths in read_in.items():
            path = _common_start(paths)
            label = re.sub(rf"^.*{re.escape(path[-1])}[_.]+(?=.)", "", name) if path else name
            path, label = owners.get(name, (path, label))
            while self._at(path).layer:
                path = path[:-1]
            holder = self._add(self._at(path), f"\0{name}", label)
            holder.parameter, self._homes[name], self.weights[holder.key] = name, (holder, ""), Weight(name)

    def _write_bodies(self) -> bool:
        """Returns False after marking a module whose calls can't be one `forward`. Its callers then do its work."""
        bodies: dict[Path, dict[bool, Body]] = defaultdict(dict)
        for training, flow in enumerate(self._flows):
            writer = Writer(flow, self._inputs, self._at, self._uses, self._homes, self._statements)
            for call, body in writer.bodies(self._inlined):
                others = bodies[call.path]
                if (
                    others.setdefault(bool(training), body) != body
                    or others.get(False, body).arguments != body.arguments
                ):
                    self._inlined.add(call.path)
                    return False
        for path, found in bodies.items():
            self._at(path).bodies = found
        return True

    def _complete_blocks(self) -> None:
        """Order each block's children. One that computes nothing keeps its index, and a shared one is tied."""
        modules = {module.block: module for module in self.root.walk() if module.block is not None}
        for module in list(modules.values()):
            blocks = {} if module.layer else children(module.block)
            for key, block in blocks.items():
                if key in module.children:
                    continue
                if key.isdigit() or block in modules:
                    self._add(module, key, key, block).layer = Layer("Identity")
                if block in modules and not (key.isdigit() and module.bodies):
                    self.ties.append((module.children[key].text(), modules[block].text()))
            module.children = {key: module.children[key] for key in blocks if key in module.children} | module.children
