"""A translated net as the text of a Python file that needs only PyTorch and NumPy."""

from __future__ import annotations

import ast
import itertools
import keyword
import re
import sys
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from mxtrain.backends.torch.operators.host import OnHost
from mxtrain.backends.torch.translation import Step
from mxtrain.errors import InputError, listed
from mxtrain.exporters.torch.expressions import Helpers, called, inlined, literal
from mxtrain.exporters.torch.model import TorchModel
from mxtrain.exporters.torch.module import argument_names
from mxtrain.exporters.verify import Arrays, Predict
from mxtrain.graph.nodes import PREFIX, Node

_TEMPLATE = '''"""A net converted from MXNet. `Net()` has the trained weights, and starts in evaluation mode."""

from __future__ import annotations

{imports}

WEIGHTS = Path(__file__).with_name({weights})


class Net(nn.Module):
    def __init__(self, weights: str | Path | None = WEIGHTS) -> None:
        """With `weights=None` the parameters are zeros, for you to fill."""
        super().__init__()
{members}
        if weights is not None:
            with np.load(weights) as arrays:
                self.load_state_dict({{name: torch.from_numpy(arrays[name + ".npy"]) for name in self.state_dict()}})
        self.eval()

    def forward(self{arguments}) -> {result}:
{body}
'''
_IMPORTS = ("from pathlib import Path", "import numpy as np", "from torch import nn")
_WIDTH = 112  # Of a line of `forward`, without its indentation
_NAMES = ("Net", "WEIGHTS", "Path", "np", "nn")


def _is_plain(name: str) -> bool:
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name) and not name.startswith("__")


def _member(parts: list[str]) -> str:
    text = "self"
    for part in parts:
        text = f"{text}.{part}" if _is_plain(part) else f"getattr({text}, {literal(part)})"
    return text


def _members(model: TorchModel) -> Iterator[str]:
    """The lines that make the parameters and buffers, and the submodules that their names call for."""

    def assign(parts: list[str], value: str, method: str) -> str:
        if _is_plain(parts[-1]) and method != "register_buffer":
            return f"{_member(parts)} = {value}"
        return f"{_member(parts[:-1])}.{method}({literal(parts[-1])}, {value})"

    modules = []
    for weight in model.weights.values():
        parts = weight.path.split(".")
        for depth in range(1, len(parts)):
            if parts[:depth] not in modules:
                modules.append(parts[:depth])
                yield assign(parts[:depth], "nn.Module()", "add_module")
        dtype = "" if weight.values.dtype == "float32" else f", dtype=torch.{weight.values.dtype}"
        zeros = f"torch.zeros({', '.join(map(str, weight.values.shape))}{dtype})"
        if weight.is_buffer:
            yield assign(parts, zeros, "register_buffer")
        else:
            frozen = "" if weight.trainable else ", requires_grad=False"
            yield assign(parts, f"nn.Parameter({zeros}{frozen})", "register_parameter")


def _examples(model: TorchModel) -> dict[Node, list[Tensor]]:
    """Each node's outputs, without their data."""
    variables = {name: torch.from_numpy(weight.values) for name, weight in model.weights.items()}
    variables |= {name: torch.from_numpy(np.zeros(spec.shape, spec.dtype)) for name, spec in model.inputs.items()}
    found = {}

    def keep(node: Node, outputs: tuple[Tensor, ...]) -> None:
        found[node] = [output.to("meta") for output in outputs]
        for source in node.inputs:
            if source.node.is_variable:
                found[source.node] = [variables[source.node.name]]

    with torch.no_grad():
        model.translation(variables, watch=keep)
    return found


def _expression(step: Step, texts: list[str], examples: list[Tensor], helpers: Helpers, device: str) -> str:
    if expression := inlined(step, texts, examples):
        return expression
    try:
        helpers.add(step.function.__name__, step.function)
    except (InputError, AttributeError) as error:
        raise InputError(f"Layer {step.node.name!r} ({step.node.op}) can't be written as source: {error}.") from None
    return called(step, texts, device)


def _assignment(targets: str, expression: str, comment: str) -> list[str]:
    """One line, or several for a call that is too long."""
    line, call = f"{targets} = {expression}", ast.parse(expression, mode="eval").body
    if len(line) <= _WIDTH or not isinstance(call, ast.Call):
        return [line + comment]
    rows = ["   "]
    for argument in [*call.args, *call.keywords]:
        text = f" {ast.get_source_segment(expression, argument)},"
        if len(rows[-1] + text) > _WIDTH and rows[-1].strip():
            rows.append("   ")
        rows[-1] += text
    return [f"{targets} = {ast.get_source_segment(expression, call.func)}({comment}", *rows, ")"]


def _body(
    model: TorchModel, examples: Mapping[Node, list[Tensor]], arguments: Mapping[str, str], helpers: Helpers
) -> Iterator[str]:
    """The lines of `forward`. A local name is used again once its tensor is not needed, which frees that tensor."""
    translation = model.translation
    members = {name: _member(weight.path.split(".")) for name, weight in model.weights.items()}
    texts = {position: {**members, **arguments}[name] for name, position in translation.variables.items()}
    device = f"{next(iter(texts.values()))}.device" if texts else "None"
    in_use: set[str] = set()
    for step in translation.steps:
        operands = [texts[position] for position in step.inputs]
        inputs = [examples[node][index] for node, index in step.node.inputs]
        expression = _expression(step, operands, inputs, helpers, device)
        in_use -= {texts[position] for position in step.last_reads}
        targets = ["_"] * len(examples[step.node])
        for index, position in step.outputs:
            candidates = (f"x{number or ''}" for number in itertools.count())
            targets[index] = texts[position] = next(name for name in candidates if name not in in_use)
            in_use.add(targets[index])
        name = step.node.name
        has_weights = any(node.name in members for node, _ in step.node.inputs if node.is_variable)
        comment = "" if has_weights or name.startswith(PREFIX) else f"  # {literal(name)[1:-1]}"
        if step.node.op in ("SliceChannel", "_split_v2", "amp_multicast") and len(targets) == 1:
            expression += "[0]"
        if targets != [expression]:
            yield from _assignment(", ".join(targets), expression, comment)
    yield f"return {', '.join(texts[position] for position in translation.outputs)}"


def _imports(lines: set[str]) -> str:
    """The standard library's first, and in each group `import` before `from`."""
    groups: dict[bool, list[str]] = {True: [], False: []}
    for line in sorted(lines, key=lambda line: (line.startswith("from"), line)):
        groups[re.split(r"[ .]", line)[1] in sys.stdlib_module_names].append(line)
    return "\n\n".join("\n".join(group) for group in groups.values())


def write_source(model: TorchModel, weights: str) -> str:
    """The file's text. `weights` names the .npz file beside it."""
    if hosted := [step.node for step in model.translation.steps if isinstance(step.function, OnHost)]:
        layers = listed(f"{node.name!r} ({node.options.get('op_type', node.op)})" for node in hosted)
        raise InputError(
            f"These layers run only in MXNet: {layers}. Give each a translation with mt.register_torch_operator, "
            "or use mt.to_torch, which can call MXNet."
        )
    helpers, examples = Helpers(), _examples(model)
    list(_body(model, examples, dict.fromkeys(model.inputs, "x"), helpers))  # The arguments must not hide the helpers.
    local = [name for name in argument_names(model.inputs) if re.fullmatch(r"x\d*|_", name)]
    arguments = dict(zip(model.inputs, argument_names(model.inputs, {*helpers.names, *_NAMES, *local})))
    shapes = [f"# {arguments[name]}: {spec.dtype}, such as {spec.shape}" for name, spec in model.inputs.items()]
    text = _TEMPLATE.format(
        imports=_imports({*helpers.imports, *_IMPORTS}),
        weights=literal(weights),
        members="\n".join(" " * 8 + line for line in _members(model)),
        arguments="".join(f", {name}: Tensor" for name in arguments.values()),
        result="Tensor" if len(model.translation.outputs) == 1 else "tuple[Tensor, ...]",
        body="\n".join(" " * 8 + line for line in [*shapes, *_body(model, examples, arguments, helpers)]),
    )
    return "\n\n".join([text, *helpers.definitions.values()])


def run_source(text: str, model: TorchModel) -> Predict:
    """Run the text as its user will, except that the weights come from memory."""
    namespace: dict[str, Callable[..., torch.nn.Module] | str] = {"__name__": "model", "__file__": "model.py"}
    exec(compile(text, "model.py", "exec"), namespace)
    net_class = namespace["Net"]
    assert callable(net_class)
    net = net_class(weights=None)
    net.load_state_dict({weight.path: torch.from_numpy(weight.values) for weight in model.weights.values()})

    def predict(batch: Arrays) -> list[np.ndarray]:
        try:
            with torch.no_grad():
                outputs = net(*[torch.tensor(batch[name]) for name in model.inputs])
        except Exception as error:
            raise InputError(f"The source for PyTorch fails when it runs: {str(error)[:400]}") from error
        return [output.numpy() for output in (outputs if isinstance(outputs, tuple) else [outputs])]

    return predict
