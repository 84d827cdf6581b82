"""Which slots of a class differ between its instances, and how each follows from the class's arguments."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import attrs

from mxtrain.exporters.torch.bodies import RESERVED, Module
from mxtrain.exporters.torch.text import Slot, blanked, filled, identifier, slots

_SIZES = re.compile(r"(in_|out_)?(channels|features)\d*|(input_|hidden_)?size\d*")


@attrs.define(eq=False)
class Instance:
    """A module's class as it would be if that were its only instance."""

    module: Module
    members: dict[str, str]  # By name, the statement of `__init__` that makes each. "" stands for its base class's.
    forward: list[str]
    optional: tuple[str, ...] = ()  # The members that only some instances have
    lacks: bool = False

    def outline(self, without: Collection[str] = ()) -> tuple[object, ...]:
        members = sorted(blanked(text) for name, text in self.members.items() if name not in without)
        return self.module.kind, self.module.layer and self.module.layer.kind, *members


class _Column(NamedTuple):
    """One slot in all the instances."""

    slot: Slot
    values: list[str]  # Empty in an instance that lacks the member

    @property
    def is_size(self) -> bool:
        return bool(_SIZES.fullmatch(self.slot.name))

    @property
    def varies(self) -> bool:
        return len(set(self.values) - {""}) > 1

    def ratio(self, base: _Column) -> Fraction | None:
        """The factor that turns `base` into this column, if it is a whole number or one over that."""
        pairs = [(one, other) for one, other in zip(base.values, self.values) if other]
        if all(one == other for one, other in pairs):
            return Fraction(1)
        if not (self.is_size and base.is_size and all(a.isdigit() and b.isdigit() and int(a) for a, b in pairs)):
            return None
        first, *others = {Fraction(int(other), int(one)) for one, other in pairs}
        return first if not others and 1 in first.as_integer_ratio() else None


def _type_of(text: str) -> str:
    return "torch.dtype" if "torch." in text else type(ast.literal_eval(re.sub(r"float\(.*?\)", "0.0", text))).__name__


class Arguments:
    def __init__(self, group: Sequence[Instance], reserved: Collection[str]) -> None:
        self._group, self._first = group, group[0]
        self._declared: list[_Column] = []
        self._taken = {*reserved, "self", *self._first.optional}
        columns = {key: self._columns(key) for key in [*self._first.members, None]}
        self._declare_bases([column for found in columns.values() for column in found if all(column.values)])
        self._texts = {key: list(map(self._text, found)) for key, found in columns.items()}

        self._attributes: dict[str, str] = {}  # The values that `forward` needs, with their names
        for index, (text, column) in enumerate(zip(self._texts[None], columns[None])):
            if column.varies:
                name = identifier(
                    re.sub(r"^\d+ \* | // \d+$", "", text),
                    {*RESERVED, *self._first.members, *self._attributes.values()},
                )
                self._texts[None][index] = f"self.{self._attributes.setdefault(text, name)}"
        for name in self._first.optional[:1]:
            self._declared.append(_Column(Slot(name, "=", "", "False"), [str(not each.lacks) for each in group]))

    def _columns(self, member: str | None) -> list[_Column]:
        """Those of a member or, for None, of `forward`."""
        rows = [slots("\n".join(each.forward) if member is None else each.members[member]) for each in self._group]
        absent = [each.lacks and member in each.optional for each in self._group]
        return [
            _Column(found[0], ["" if gone else one.value for one, gone in zip(found, absent)]) for found in zip(*rows)
        ]

    def _declare_bases(self, columns: list[_Column]) -> None:
        """An argument for each column that varies, except for the multiples of another."""
        bases: list[_Column] = []
        for column in columns:
            if column.varies and not any(map(column.ratio, bases)):
                bases.append(column)
        for base in bases:
            names = {column.slot.name for column in columns if column.values == base.values}
            name = base.slot.name
            if stem := next((stem for stem in ("channels", "features") if name.endswith(stem)), ""):
                is_first = next(other for other in bases if other.slot.name.endswith(stem)) is base
                is_only = sum(other.slot.name.endswith(stem) for other in bases) == 1
                if f"in_{stem}" in names:
                    name = f"in_{stem}" if is_first and not (is_only and f"out_{stem}" in names) else stem
                elif f"out_{stem}" in names:
                    name = f"out_{stem}"
            self._declare(base, self._attribute_name(base) if name == "scalar" else name)

    def _attribute_name(self, column: _Column) -> str:
        """A block has most likely got a scalar from an attribute."""
        candidates = []
        for instance, text in zip(self._group, column.values):
            numbers = {
                key: value
                for key, value in vars(instance.module.block or object).items()
                if type(value) in (int, float)
            }
            candidates.append({key for key, value in numbers.items() if text in (str(value), f"{value:g}")})
        return min(set.intersection(*candidates), default="scalar").strip("_")

    def _declare(self, column: _Column, wanted: str) -> str:
        name, usual = identifier(wanted, self._taken), max(column.values)
        self._taken.add(name)
        slot = column.slot._replace(name=name, equals="" if column.is_size else "=")
        self._declared.append(_Column(slot, [value or usual for value in column.values]))
        return name

    def _text(self, column: _Column) -> str:
        found = [(ratio, argument.slot.name) for argument in self._declared if (ratio := column.ratio(argument))]
        for ratio, name in sorted(found, key=lambda pair: (pair[0] != 1, pair[1] != column.slot.name)):
            # A member that few instances have may seem constant, and still follow an argument.
            if column.varies or name == column.slot.name or (column.is_size and ratio == 1):
                return name if ratio == 1 else f"{ratio} * {name}" if ratio > 1 else f"{name} // {1 / ratio}"
        return self._declare(column, column.slot.name) if column.varies else max(column.values)

    def _ordered(self) -> list[_Column]:
        return sorted(self._declared, key=lambda column: (bool(column.slot.default), column.slot.equals))

    def parameters(self) -> Iterator[str]:
        for slot, values in self._ordered():
            kinds = " | ".join(sorted(set(map(_type_of, values))))
            yield f"{slot.name}: {kinds} = {slot.default}" if slot.default else f"{slot.name}: {kinds}"

    def given(self, index: int) -> str:
        """An instance's arguments, as slots of its parent."""
        return ", ".join(str(slot._replace(value=values[index])) for slot, values in self._ordered())

    def initializer(self) -> Iterator[str]:
        lines = {key: filled(text, self._texts[key]) for key, text in self._first.members.items()}
        optional = self._first.optional
        yield from (line for key, line in lines.items() if key not in optional)
        if optional:
            yield " = ".join([*(f"self.{key}" for key in optional), "None"])
            yield from (f"if {optional[0]}:", *(f"    {lines[key]}" for key in optional))
        for text, name in self._attributes.items():
            yield f"self.{name} = {text}"

    def forward(self) -> list[str]:
        return filled("\n".join(self._first.forward), self._texts[None]).splitlines()
