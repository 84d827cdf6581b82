"""Pieces of Python source.

Until the file is written, text may hold two kinds of mark. `$0` stands for an operand. A slot, `«name|value»`, is a
size or a setting that becomes an argument if it differs between the instances of a class. Neither mark can come from a
user's text, which enters only through `literal` and `identifier`.
"""

from __future__ import annotations

import ast
import itertools
import keyword
import math
import re
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import torch

WIDTH = 120
_SLOT = re.compile(r"«(\w+)(=?)\|([^|»]*)\|([^»]*)»")
_CONTAINERS = ("nn.Sequential", "OrderedDict", "nn.ModuleList", "super().__init__")
_FEWEST_REPEATS = 3


def literal(value: object) -> str:
    """Source for a plain value."""
    if isinstance(value, tuple | list):
        items = ", ".join(map(literal, value))
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, str):
        text = ascii(value).replace("$", r"\x24").replace("|", r"\x7c")
        return text if '"' in value or "'" in value else f'"{text[1:-1]}"'
    if value is None or isinstance(value, int | float | torch.dtype):
        return repr(value).replace("e+", "e")
    raise ValueError(f"a {type(value).__name__} can't be written as source")


def identifier(name: str, taken: Collection[str] = (), fallback: str = "layer") -> str:
    """The name, changed as little as Python and the `taken` names allow."""
    plain = re.sub(r"^__+", "", re.sub(r"\W+", "_", name, flags=re.ASCII))
    plain = re.sub(r"^(?=\d)|^_*$", fallback, plain)
    numbered = (f"{plain}{'_' * plain[-1].isdigit()}{number}" for number in itertools.count(2))
    return next(
        text for text in itertools.chain([plain], numbered) if text not in taken and not keyword.iskeyword(text)
    )


class Slot(NamedTuple):
    name: str
    equals: str  # "=" for a keyword argument, and else empty
    value: str
    default: str  # If it is not empty, an argument of this value is left out.

    def __str__(self) -> str:
        return f"«{self.name}{self.equals}|{self.value}|{self.default}»"


def slot(name: str, value: object) -> str:
    return str(Slot(name, "", literal(value), ""))


def option(name: str, value: object, *default: object) -> str:
    """A slot for a keyword argument."""
    return str(Slot(name, "=", literal(value), literal(*default) if default else ""))


def slots(text: str) -> list[Slot]:
    return [Slot(*parts) for parts in _SLOT.findall(text)]


def blanked(text: str) -> str:
    """The text without its slots' values, which is the same for all instances of a class."""
    return _SLOT.sub(lambda found: f"«{found[1] if found[2] else ''}»", text)


def filled(text: str, values: Iterable[str] | None = None) -> str:
    """The text with `values` in its slots, or else with their own."""
    given = iter([found.value for found in slots(text)] if values is None else values)

    def argument(found: re.Match[str]) -> str:
        value = next(given)
        return "\0" if value == found[4] else f"{found[1]}={value}" if found[2] else value

    return re.sub(r"(, \0)+|\0(, \0)*(, )?", "", _SLOT.sub(argument, text))


def wrapped(line: str) -> list[str]:
    """A statement or a signature as lines that fit. A container of layers gets a line for each."""
    code = line.lstrip()
    indent = line[: len(line) - len(code)]
    if len(line) <= WIDTH and not any(f"{name}(" in code for name in _CONTAINERS):
        return [line]
    if signature := re.fullmatch(r"(def \w+\()(.*)(\) -> .*:)", code):
        parameters = re.split(r", (?=\w+[:=])", signature[2])
        return [indent + signature[1], *(f"{indent}    {text}," for text in parameters), indent + signature[3]]
    value = None if code.endswith(":") else getattr(ast.parse(code).body[0], "value", None)
    return [line] if value is None else list(_broken(code, value, indent, code[: value.col_offset], ""))


def _broken(code: str, node: ast.expr, indent: str, before: str, after: str) -> Iterator[str]:
    def source(part: ast.expr | ast.keyword) -> str:
        return code[part.col_offset : part.end_col_offset]

    whole = f"{indent}{before}{source(node)}{after}"
    items: list[ast.expr | ast.keyword] = []
    if isinstance(node, ast.Call):
        opening, closing, items = f"{source(node.func)}(", ")", [*node.args, *node.keywords]
    elif isinstance(node, ast.List | ast.Tuple):
        opening, closing = ("[", "]") if isinstance(node, ast.List) else ("(", ")")
        items = list(node.elts)
    else:
        opening = closing = ""
    holds_layers = opening[:-1] in _CONTAINERS or code[: node.col_offset].endswith("nn.ModuleList(")
    if not items or (len(whole) <= WIDTH and not holds_layers):
        yield whole
        return
    yield f"{indent}{before}{opening}"
    for text, run in itertools.groupby(items, source):
        repeats = list(run)
        line = f"{indent}    *[{text} for _ in range({len(repeats)})],"
        if holds_layers and len(repeats) >= _FEWEST_REPEATS and len(line) <= WIDTH:
            yield line
            continue
        for item in repeats:
            name, value = (f"{item.arg}=", item.value) if isinstance(item, ast.keyword) else ("", item)
            yield from _broken(code, value, indent + "    ", name, ",")
    yield f"{indent}{closing}{after}"
