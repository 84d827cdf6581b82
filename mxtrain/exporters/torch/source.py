"""A net as the text of a Python file that needs only PyTorch."""

from __future__ import annotations

import ast
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import attrs
import numpy as np

from mxtrain.exporters.torch.bodies import Module
from mxtrain.exporters.torch.classes import Classes, is_sequential
from mxtrain.exporters.torch.groups import group_symbols
from mxtrain.exporters.torch.helpers import Helpers
from mxtrain.exporters.torch.steps import flow_of
from mxtrain.exporters.torch.text import filled, literal, slot, wrapped
from mxtrain.exporters.torch.tree import Tree
from mxtrain.exporters.tracing import Trace
from mxtrain.graph.nodes import variable_names
from mxtrain.graph.shapes import Spec

_NAMES = ("Net", "WEIGHTS", "CONSTANTS", "OPTIMIZER", "load_optimizer", "annotations")
_MOST_VALUES = 12  # Of a constant that is written into the source
_KEEP_STATISTICS = '''
def train(self, mode: bool = True) -> Net:
    """A BatchNorm with a momentum of 0 uses its running statistics in training too."""
    super().train(mode)
    for module in self.modules():
        if getattr(module, "momentum", None) == 0:
            module.eval()
    return self'''
_SLICE = """
def __getitem__(self, index: int | slice) -> nn.Module:
    return nn.Sequential(*self)[index]  # A slice is no Net."""


@attrs.frozen
class Parameters:
    """A Session's parameters, and what each is to it."""

    values: Mapping[str, np.ndarray]
    trainable: Collection[str]
    statistics: Collection[str]
    constants: Collection[str]

    def is_buffer(self, name: str) -> bool:
        return name in self.statistics or name in self.constants or self.values[name].dtype.kind != "f"


class Source:
    """The source for a prediction's trace and, if the net branches, that of training.

    `untrainable` says why there is no trace of training. `in_memory` admits layers that have no source.
    """

    def __init__(
        self,
        traces: Sequence[Trace],
        specs: Mapping[str, Spec],
        params: Parameters,
        in_memory: bool,
        untrainable: str | None = None,
    ) -> None:
        used = {name for trace in traces for name in variable_names(trace.graph.outputs)}
        self.inputs = {name: spec for name, spec in specs.items() if name in used}
        self.params, self.helpers = params, Helpers()
        flows = [flow_of(trace, self.inputs, params.values, self.helpers, in_memory) for trace in traces]
        for flow in flows:
            group_symbols(flow)
        self.tree = Tree(flows, list(self.inputs))
        # The keys of the values that a new net can neither draw nor learn, and that are too many for the source
        self.constants = [key for key, weight in self.tree.weights.items() if weight.name in params.constants]
        self._classes = Classes(self.tree.root, {*self.helpers.names, *_NAMES}, self._tensor)
        refusal = untrainable and f"raise NotImplementedError({literal(untrainable)})"
        self._net = self._classes.instance(self.tree.root, refusal)

    def _tensor(self, holder: Module) -> str:
        """The statement that makes a parameter or a buffer outside a layer."""
        name, params = holder.parameter, self.params
        values = params.values[name]
        sizes = ", ".join(slot("size", size) for size in values.shape)
        dtype = "" if values.dtype == np.float32 else f", dtype=torch.{values.dtype}"
        text = f"torch.{'ones' if name.endswith(('gamma', 'var', 'scale')) else 'zeros'}({sizes}{dtype})"
        if name not in params.trainable and name not in params.statistics:
            self.constants = [key for key in self.constants if key != holder.key]
            if values.size <= _MOST_VALUES:
                numbers = [float(str(value)) if values.dtype.kind == "f" else value.item() for value in values.flat]
                text = f"torch.tensor({slot(holder.name, numbers)}{dtype})" + f".reshape({sizes})" * (values.ndim != 1)
            else:
                self.constants.append(holder.key)
        elif name in params.trainable and not name.endswith(("gamma", "scale", "beta", "bias")):
            drawn = f"nn.init.xavier_uniform_(torch.empty({sizes}{dtype}))"
            text = drawn if values.ndim > 1 else f"0.1 * torch.randn({sizes}{dtype})"
        if params.is_buffer(name):
            return f"self.register_buffer({literal(holder.name)}, {text})"
        return f"self.{holder.name} = nn.Parameter({text})"

    def _learnable(self, module: Module) -> dict[str, str]:
        """MXNet's names of the nn.Parameters in a module, by the text that refers to each."""
        found: dict[str, str] = {}
        for part in module.walk():
            weights = part.layer.weights if part.layer else {}
            found |= {f"{part.text()}.{key}": weight.name for key, weight in weights.items() if not weight.fixed}
            if part.parameter and not self.params.is_buffer(part.parameter):
                found[part.text()] = part.parameter
        return {text: name for text, name in found.items() if name not in self.params.statistics}

    def _frozen(self, module: Module) -> Iterator[str]:
        """The largest parts of a module in which no parameter is trained."""
        held = self._learnable(module)
        frozen = [text for text, name in held.items() if name not in self.params.trainable]
        if frozen and len(frozen) == len(held):
            yield module.text()
        elif frozen and module.layer:
            yield from frozen
        elif frozen:
            for child in module.children.values():
                yield from self._frozen(child)

    def _root(self, files: Mapping[str, str]) -> list[str]:
        root, net = self.tree.root, self._net
        lines = [*map(filled, net.members.values())]
        lines += [f"{attribute} = {original}" for attribute, original in self.tree.ties]
        lines += [f"{part}.requires_grad_(False)" for part in self._frozen(root)]
        lines += ["if weights is not None:", "    self.load_state_dict(torch.load(weights, weights_only=True))"]
        if "CONSTANTS" in files:
            lines += ["else:", "    self.load_state_dict(torch.load(CONSTANTS, weights_only=True), strict=False)"]
        methods = [
            f"def __init__(self, weights: str | Path | None = {'WEIGHTS' if files else None}) -> None:",
            '    """With weights it starts in evaluation mode. With None it is a new net, in training mode."""',
            *(f"    {line}" for line in [*lines, "self.train(weights is None)"]),
            *([""] if net.forward else []),
            *map(filled, net.forward),
        ]
        if is_sequential(root):
            methods += _SLICE.splitlines()
        if any(module.layer and module.layer.keeps_statistics for module in root.walk()):
            methods += _KEEP_STATISTICS.splitlines()
        inputs = [f"{literal(name)}: {spec.dtype}, such as {spec.shape}" for name, spec in self.inputs.items()]
        comments = [f"# Input {text}" for text in inputs]
        return [f"class Net({self._classes.base(root)}):", *(line and f"    {line}" for line in comments + methods)]

    def text(self, files: Mapping[str, str], ending: Sequence[str] = ()) -> str:
        """The file. `files` has the names of those beside it, by the constants that are to hold their paths."""
        paths = [f"{constant} = Path(__file__).with_name({literal(name)})" for constant, name in files.items()]
        parts = [paths, *self._classes.definitions, self._root(files), ending]
        texts = ["\n".join(row for line in part for row in wrapped(line)).rstrip() for part in parts if part]
        tree = ast.parse("\n".join(texts))
        helpers = []
        for name, definition in reversed(self.helpers.definitions.items()):  # Each comes before those that it calls.
            if name in _names_in(tree):
                helpers.append("@torch.fx.wrap\n" * (name in self.helpers.called) + definition.rstrip())
                tree.body += ast.parse(helpers[-1]).body
        constants = [text for text in helpers if not text.startswith(("def ", "@"))]
        code = "\n\n\n".join([*constants, *texts, *(text for text in helpers if text not in constants)])
        imports = _imports(line for name, line in self.helpers.imports.items() if name in _names_in(tree))
        gap = "\n\n\n" if code.startswith(("class ", "def ")) else "\n\n"
        return f'"""A net converted from MXNet."""\n\nfrom __future__ import annotations\n\n{imports}{gap}{code}\n'


def _names_in(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _imports(lines: Iterable[str]) -> str:
    """The standard library's first, in each group `import` before `from`, and one line for each module."""
    taken: dict[str, list[str]] = defaultdict(list)
    for line in sorted(lines, key=lambda line: (line.startswith("from"), line)):
        start, found, name = line.partition(" import ")
        taken[start + found].append(name)
    groups: dict[bool, list[str]] = {True: [], False: []}
    for start, names in taken.items():
        groups[re.split(r"[ .]", start)[1] in sys.stdlib_module_names].append(start + ", ".join(names))
    return "\n\n".join("\n".join(group) for group in groups.values() if group)
