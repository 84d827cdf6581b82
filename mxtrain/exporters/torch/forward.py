"""The text of a `forward` method."""

from __future__ import annotations

import ast
import re
from collections import Counter
from collections.abc import Collection, Sequence

from mxtrain.exporters.torch.bodies import Body, Statement, Value
from mxtrain.exporters.torch.text import filled, identifier

_LONGEST_NESTING = 80  # Characters, in an expression that takes in those of its operands
_MOST_CALLS = 3
_MOST_UNPACKED = 8  # A longer tuple is indexed.
_OPERAND = re.compile(r"\$(\d+)")


def _precedence(text: str) -> int:
    """Of an expression's outermost operation: 0 for the loosest, and 3 for a name, a call or a subscript."""
    node = ast.parse(filled(text).replace("$", "_"), mode="eval").body
    if isinstance(node, ast.BinOp):
        return {ast.Add: 1, ast.Sub: 1, ast.Mult: 2, ast.Div: 2}.get(type(node.op), 0)
    return 0 if isinstance(node, ast.Compare | ast.UnaryOp) else 3


def _substituted(template: str, operands: Sequence[str]) -> str:
    def operand(found: re.Match[str]) -> str:
        text, before, after = operands[int(found[1])], template[: found.start()], template[found.end() :]
        is_argument = before.endswith(("(", "[", ", ")) and after.startswith((")", "]", ","))
        is_term = re.fullmatch(r"(\$\d+|«[^»]*») [-+*/] (\$\d+|«[^»]*»)", template)
        binds = is_term and _precedence(text) >= _precedence(template) + bool(before)
        return text if is_argument or binds or _precedence(text) == 3 else f"({text})"

    return _OPERAND.sub(operand, template)


class _Method:
    """Lines for one body or, for a module that branches, for what two bodies share and then for the rest of each."""

    def __init__(self, bodies: Sequence[Body], reserved: Collection[str]) -> None:
        shared = [statement for statement in bodies[0].statements if all(statement in b.statements for b in bodies)]
        rests = [[statement for statement in body.statements if statement not in shared] for body in bodies]
        self.shared, self.branches = (shared, rests) if len(bodies) > 1 else ([], [shared])
        readings = [value for part in (self.shared, *self.branches) for statement in part for value in statement.inputs]
        self._unread = Counter(readings + [value for body in bodies for value in body.results])
        self._calls = Counter(re.findall(r"self\S*?\(", " ".join(s.template for s in bodies[0].statements)))
        self._reserved, self._texts = reserved, dict[Value, str]()
        self.arguments: list[str] = []
        for index, name in enumerate(bodies[0].arguments):
            self.arguments.append(identifier(name, {*reserved, *self.arguments}, "x"))
            self._texts[Value(index)] = self.arguments[-1]
        read = [self._texts[value] for value in bodies[-1].results + tuple(readings) if value in self._texts]
        self._device = f"{min(read, key=self.arguments.index)}.device" if read else "None"
        self._held: dict[str, list[Value]] = {}  # The values that each local variable holds

    def _text(self, value: Value) -> str:
        self._unread[value] -= 1
        return value.source if isinstance(value.source, str) else self._texts[value]

    def _name(self, wanted: str, values: list[Value]) -> str:
        """A variable is used again once its value is not needed, which frees that tensor."""
        busy = [name for name, held in self._held.items() if any(self._unread[value] for value in held)]
        name = identifier(wanted.strip("_").lower(), {*self._reserved, *self.arguments, *busy}, "x")
        self._held[name] = values
        return name

    def _nests(self, statement: Statement, reader: Statement) -> bool:
        """Whether a statement's expression may stand in its reader's. A module's calls keep their order."""
        value = Value(statement)
        if not statement.automatic and not re.match(r"F\.|.*(self|super)", statement.template):
            return False  # The user has named it.
        if statement.targets or self._unread[value] != 1 or value not in reader.inputs:
            return False
        once = _OPERAND.findall(reader.template).count(str(reader.inputs.index(value))) == 1
        return once and all(self._calls[call] <= 1 for call in re.findall(r"self\S*?\(", statement.template))

    def lines(self, statements: Sequence[Statement], results: Sequence[Value] = ()) -> list[str]:
        """Each statement is written within the next, if only that reads it and the line stays short."""
        operands = ", ".join(f"${index}" for index in range(len(results)))
        ending = [Statement(operands, tuple(results), "", (), True)] if results else []
        lines: list[str] = []
        pending, inherited = [*statements, *ending], ""
        for statement, following in zip(pending, [*pending[1:], None]):
            operands_now = [self._text(value) for value in statement.inputs]
            if statement in ending:
                return [*lines, f"return {', '.join(operands_now)}"]
            text = _substituted(statement.template, operands_now).replace("$device", self._device)
            if (
                statement.automatic
                and not inherited
                and len(statement.inputs) == 1
                and not self._unread[statement.inputs[0]]
            ):
                inherited = operands_now[0] if operands_now[0] in self._held else ""
            name, inherited = inherited if statement.automatic and inherited else statement.names[0], ""
            if following and following in ending and following.inputs == (Value(statement),) and not statement.targets:
                self._texts[Value(statement)] = text
                continue
            if following and self._nests(statement, following):
                length = len(filled(text)) + len(filled(following.template)) + 8 * len(following.inputs)
                if length <= _LONGEST_NESTING and text.count("self.") + text.count("F.") < _MOST_CALLS:
                    self._texts[Value(statement)] = text
                    inherited = (
                        name
                        if not statement.automatic or (name != statement.names[0] and len(following.inputs) == 1)
                        else ""
                    )
                    continue
            lines.append(self._assignment(statement, name, text))
        return lines

    def _assignment(self, statement: Statement, name: str, text: str) -> str:
        values = [Value(statement, index) for index in range(statement.targets.count("$") or 1)]
        if not statement.targets or len(values) > _MOST_UNPACKED:
            name = self._name(name.removesuffix("0") if statement.targets else name, values)
            self._texts |= {value: f"{name}[{value.output}]" if statement.targets else name for value in values}
            return f"{name} = {text}"
        for value, wanted in zip(values, statement.names):
            self._texts[value] = self._name(wanted, [value]) if self._unread[value] else "_"
        targets = _OPERAND.sub(lambda found: self._texts[values[int(found[1])]], statement.targets)
        return f"{f'({targets})' if targets.endswith(',') else targets.replace('(_, _)', '_')} = {text}"


def write_forward(
    body: Body, reserved: Collection[str], other: Body | str | None = None, condition: str = "self.training"
) -> list[str]:
    """The method's lines. Under the `condition` it runs the `other` body or, if that is text, that statement."""
    bodies = [other, body] if isinstance(other, Body) and other != body else [body]
    method = _Method(bodies, {*reserved, "self", "l", "O", "I"})
    lines = [f"if {condition}:", f"    {other}"] if isinstance(other, str) else []
    lines += method.lines(method.shared)
    if len(bodies) > 1:
        lines += [f"if {condition}:", *(f"    {line}" for line in method.lines(method.branches[0], bodies[0].results))]
    lines += method.lines(method.branches[-1], body.results)

    needed = [value.source for value in body.results + tuple(v for s in body.statements for v in s.inputs)]
    last = max((source for source in needed if isinstance(source, int)), default=0)
    parameters = [
        f", {name}: Tensor" + " | None = None" * (index > last) for index, name in enumerate(method.arguments)
    ]
    kinds = dict.fromkeys("Tensor" if len(each.results) == 1 else "tuple[Tensor, ...]" for each in reversed(bodies))
    return [f"def forward(self{''.join(parameters)}) -> {' | '.join(kinds)}:", *(f"    {line}" for line in lines)]
