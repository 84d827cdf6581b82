"""One class for all the modules that differ only in their sizes, which become its arguments."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence

from mxtrain.exporters.torch.arguments import Arguments, Instance
from mxtrain.exporters.torch.bodies import Body, Module, Value
from mxtrain.exporters.torch.forward import write_forward
from mxtrain.exporters.torch.text import blanked, filled, identifier

_FEWEST_FOR_A_FUNCTION = 3  # Sequentials of the same layers
_LONGEST_BRANCH = 4  # Statements, in what a class does only if it has an optional member


def _is_chain(module: Module) -> bool:
    """Whether a module just calls its children in their order."""
    if len(set(module.bodies.values())) != 1 or module.layer:
        return False
    (body,) = set(module.bodies.values())
    active = [child for child in module.children.values() if not (child.layer and child.layer.kind == "Identity")]
    values = [Value(0), *map(Value, body.statements)]
    found = [(statement.template, statement.inputs, statement.targets) for statement in body.statements]
    wanted = [(f"{child.text(module)}($0)", (value,), "") for child, value in zip(active, values)]
    return found == wanted and len(active) == len(found) and body.results == (values[-1],) and len(body.arguments) == 1


def _is_list(module: Module) -> bool:
    return bool(module.children) and all(child.name.isdigit() for child in module.children.values())


def is_sequential(module: Module) -> bool:
    return _is_chain(module) and (_is_list(module) or (module.block is None and module.parent is not None))


class Classes:
    """Writes the classes for the modules below a root. `tensor` gives the statement that makes a parameter."""

    def __init__(self, root: Module, reserved: Collection[str], tensor: Callable[[Module], str]) -> None:
        self.definitions: list[list[str]] = []
        self.names, self._tensor = set(reserved), tensor
        self._made: dict[Module, str] = {}
        self._functions = self._repeated_sequentials(root)
        self._variables = self.names | set(map(self._function_name, self._functions))  # No variable may hide these.

        levels: dict[int, list[Module]] = defaultdict(list)
        self._sort(root, levels)
        for _, modules in sorted(levels.items()):
            instances = [self.instance(module) for module in modules]
            self._join_variants(instances)
            alike: dict[object, list[Instance]] = defaultdict(list)
            for instance in instances:
                # A subclass of a layer has that layer's arguments, and so none for its `forward`.
                shared = filled if instance.module.layer else blanked
                alike[instance.outline(), shared("\n".join(instance.forward))].append(instance)
            for group in alike.values():
                self._define(group)

    def _repeated_sequentials(self, root: Module) -> set[Module]:
        """Those of plain layers, such as a convolution with its BatchNorm, that are best made by a function."""
        texts, counts = {}, Counter[str]()
        for module in root.walk():
            plain = all(child.layer and not child.bodies for child in module.children.values())
            if module.parent and plain and is_sequential(module):
                texts[module] = blanked(self._expression(module))
                # One that is a block's attribute is written only once, in that block's class.
                counts[texts[module]] += module.block is None or _is_list(module.parent)
        return {module for module, text in texts.items() if counts[text] >= _FEWEST_FOR_A_FUNCTION}

    def _sort(self, module: Module, levels: dict[int, list[Module]]) -> int:
        """File the modules that need a definition under how deep those nest within them, which is returned."""
        depth = max([self._sort(child, levels) for child in module.children.values()], default=0)
        is_plain = is_sequential(module) or (not module.bodies and (_is_list(module) or not module.children))
        if module.parent is None or (is_plain and module not in self._functions):
            return depth
        levels[depth].append(module)
        return depth + 1

    @staticmethod
    def _function_name(module: Module) -> str:
        kinds = [re.sub(r"\dd$", "", child.layer.kind).lower() for child in module.children.values() if child.layer]
        return "_".join(list(dict.fromkeys(kinds))[:3]).replace("batchnorm", "bn") + "_block"

    def _items(self, module: Module) -> str:
        """The children that have indices, in their places."""
        indexed = {int(child.name): child for child in module.children.values() if child.name.isdigit()}
        return ", ".join(
            self._expression(indexed[i]) if i in indexed else "nn.Identity()" for i in range(max(indexed) + 1)
        )

    def _expression(self, module: Module) -> str:
        if module in self._made:
            return self._made[module]
        if module.layer:
            return module.layer.made()
        if _is_list(module):
            return (
                f"nn.Sequential({self._items(module)})" if module.bodies else f"nn.ModuleList([{self._items(module)}])"
            )
        named = [f"{child.name}={self._expression(child)}" for child in module.children.values()]
        return f"nn.Sequential(OrderedDict({', '.join(named)}))" if named else "nn.Identity()"

    def base(self, module: Module) -> str:
        if module.layer:
            return f"nn.{module.layer.kind}"
        has_indices = any(child.name.isdigit() for child in module.children.values())
        return "nn.Sequential" if is_sequential(module) else "nn.ModuleList" if has_indices else "nn.Module"

    def instance(self, module: Module, untrainable: str | None = None) -> Instance:
        if module in self._functions:
            return Instance(module, {"": f"return {self._expression(module)}"}, [])
        base = self.base(module)
        items = {"nn.Sequential": "{}", "nn.ModuleList": "[{}]"}.get(base, "")
        members = {"": f"super().__init__({items and items.format(self._items(module))})"}
        for child in module.children.values():
            if not child.name.isdigit():
                text = self._tensor(child) if child.parameter else f"self.{child.name} = {self._expression(child)}"
                members[child.name] = text
        if not module.bodies or (base == "nn.Sequential" and not untrainable):
            return Instance(module, members, [])
        body = module.bodies.get(False) or module.bodies[True]
        return Instance(module, members, write_forward(body, self._variables, untrainable or module.bodies.get(True)))

    def _join_variants(self, instances: Sequence[Instance]) -> None:
        """Give a unit with a projection on its shortcut, and one without, the same class."""
        variants: dict[tuple[tuple[object, ...], Body], list[Instance]] = defaultdict(list)
        for instance in instances:
            if len(bodies := set(instance.module.bodies.values())) == 1 and instance.forward:
                variants[instance.outline(), bodies.pop()].append(instance)
        for (_, full), having in variants.items():
            example = having[0]
            for (outline, bare), lacking in variants.items():
                extra = tuple(name for name in example.members if name not in lacking[0].members)
                are_modules = all(example.members[name].startswith(f"self.{name} = ") for name in extra)
                is_taken = example.optional or lacking[0].optional
                if not extra or not are_modules or is_taken or example.outline(extra) != outline:
                    continue
                own = [statement for statement in full.statements if statement not in bare.statements]
                fits = full.arguments == bare.arguments and len(full.results) == len(bare.results)
                if fits and len(own) <= _LONGEST_BRANCH and extra[0] not in self._variables:
                    forward = write_forward(bare, self._variables, full, f"self.{extra[0]} is not None")
                    for instance in having + lacking:
                        instance.forward, instance.optional, instance.lacks = forward, extra, instance in lacking
                        instance.members = example.members | instance.members

    def _define(self, group: list[Instance]) -> None:
        first = group[0]
        is_function = first.module in self._functions
        wanted = self._function_name(first.module) if is_function else first.module.kind.strip("_")
        name = identifier(wanted if is_function else wanted[:1].upper() + wanted[1:], self.names, "Unit")
        self.names.add(name)
        arguments = Arguments(group, self._variables)
        lines = list(arguments.initializer())
        signature = ", ".join(arguments.parameters())
        if is_function:
            definition = [f"def {name}({signature}) -> nn.Sequential:", *_indented(lines)]
        else:
            header = f"def __init__({', '.join(['self', signature]).strip(', ')}) -> None:"
            methods = [] if lines == ["super().__init__()"] else [header, *_indented(lines), ""]
            methods += arguments.forward()
            definition = [f"class {name}({self.base(first.module)}):", *_indented(methods)]
        self.definitions.append(definition)
        for index, instance in enumerate(group):
            layer = instance.module.layer
            self._made[instance.module] = layer.made(name) if layer else f"{name}({arguments.given(index)})"


def _indented(lines: Sequence[str]) -> list[str]:
    return [line and f"    {line}" for line in lines]
