"""A Symbol has no tree of blocks, so its steps are grouped by their names: `stage1_unit2_conv1` is in two groups."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from mxtrain.exporters.torch.steps import Flow, Step
from mxtrain.exporters.tracing import Call
from mxtrain.graph.nodes import Node, Tensor

_FEWEST_LAYERS = 2  # With weights, in a group
_MANY_LAYERS = 16
_MOST_INPUTS = 3
_WORD = re.compile(r"[_./-]*([^_./]+(?:[_.]\d+(?![^_./]))*)(?:[_./]+(.*))?", re.DOTALL)  # Takes "conv1_2" as one.


def group_symbols(flow: Flow) -> None:
    """Give the steps of a Symbol, and of each SymbolBlock, calls for their groups."""
    for call in list(flow.calls):
        if call.is_symbol:
            _Grouper(flow).split([step for step in flow.steps if step.call is call and not step.is_variable], call)


def _first_word(step: Step) -> tuple[str, str]:
    """The first word of a step's label, and the rest."""
    found = _WORD.fullmatch(step.label)
    return (found[1], found[2] or "") if found else ("", "")


def _number(word: str) -> str:
    return re.sub(r"^[A-Za-z]*", "", word)


def _has_number_of(word: str, step: Step) -> bool:
    """In a net from Caffe, `bn2a_branch1` belongs to `res2a`."""
    return bool(_number(word)) and _first_word(step)[0].endswith(_number(word))


def _count_layers(steps: Collection[Step]) -> int:
    return len({step.label for step in steps if step.has_weights})


class _Grouper:
    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._readers: dict[Node, list[Step]] = defaultdict(list)
        for step in flow.steps:
            for tensor in step.inputs:
                self._readers[tensor.node].append(step)

    def split(self, steps: list[Step], call: Call) -> None:
        """Move some of a call's steps into groups below it."""
        by_word: dict[str, list[Step]] = defaultdict(list)
        for step in steps:
            by_word[_first_word(step)[0]].append(step)
        for word, named in by_word.items():
            # A word that all layers have makes no group. At the top it is kept, unless it is Gluon's prefix.
            count = _count_layers([step for step in named if _first_word(step)[1]])
            is_common = count == _count_layers(steps) >= _FEWEST_LAYERS and (word[-1].isdigit() or call.parent)
            # Nor does that of a backbone whose last stage lies behind other layers, but its stages may.
            if is_common or (count >= _MANY_LAYERS and not self._completed(word, named, steps, {})):
                self._relabel(named, word)
                return self.split(steps, call)
        groups: dict[Node, list[Step]] = {}
        for word, named in by_word.items():
            named = [step for step in named if step not in groups]
            if _count_layers([step for step in named if _first_word(step)[1]]) < _FEWEST_LAYERS:
                continue
            if members := self._completed(word, named, steps, groups):
                groups |= dict.fromkeys(members, members)
                self._relabel(members, word)
                self.split(members, self._move(members, call, word))
        units = [] if groups else list(self._units(steps))
        for number, members in enumerate(units if len(units) > 1 else (), 1):
            counters: Mapping[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))
            for step in members:
                stem = step.label.rstrip("0123456789")
                step.label = f"{stem}{next(counters[stem])}"
            self._move(members, call, f"unit{number}")

    def _move(self, members: list[Step], parent: Call, name: str) -> Call:
        group = Call((*parent.path, name), parent)
        self._flow.calls.append(group)
        for step in members:
            step.call = group
        return group

    @staticmethod
    def _relabel(members: list[Step], word: str) -> None:
        """Take the group's name, or just its number, off its steps."""
        for step in members:
            first, rest = _first_word(step)
            if first == word:
                step.label, step.automatic = rest, step.automatic or not rest
            elif rest and _has_number_of(word, step):
                step.label = f"{first.removesuffix(_number(word))}_{rest}"

    def _completed(
        self, word: str, named: list[Step], steps: list[Step], groups: Mapping[Node, list[Step]]
    ) -> list[Step]:
        """The named steps with all that lie between them, and a last join. None, if that makes no module of them."""

        def reached(forwards: bool) -> set[Node]:
            found: set[Node] = set()
            pending: list[Node] = list(named)
            while pending:
                node = pending.pop()
                if node not in found and node in available:
                    found.add(node)
                    pending += self._readers[node] if forwards else [tensor.node for tensor in node.inputs]
                    pending += groups.get(node, [])
            return found

        available = set(steps)
        members = reached(forwards=True) & reached(forwards=False)
        for step in steps:  # What is computed from parameters alone, or from nothing, goes with its readers.
            if step not in groups and not step.inputs and members.issuperset(self._readers[step] or [None]):
                members.add(step)
        inputs = {tensor for node in members for tensor in node.inputs if tensor.node not in members}
        for step in steps:
            own = [tensor.node in members or tensor in inputs for tensor in step.inputs]
            is_join = len(own) > 1 and all(own) and not step.layer and not inputs.issuperset(step.inputs)
            if step.automatic and step not in groups and is_join and self._is_last(step, members):
                members.add(step)
        found = [step for step in steps if step in members]
        layers = [step for step in found if step.has_weights and step not in named]
        tangled = members & groups.keys() or not all(_has_number_of(word, step) for step in layers)
        tangled = tangled or not self._is_connected(found)
        return [] if tangled or len([t for t in inputs if not t.node.is_variable]) > _MOST_INPUTS else found

    def _is_connected(self, members: list[Step]) -> bool:
        """Layers that merely lie side by side are no module."""
        apart, pending = set[Node](members), [next(step for step in members if step.has_weights)]
        while pending:
            if (step := pending.pop()) in apart:
                apart.remove(step)
                pending += self._readers[step] + [t.node for t in step.inputs if isinstance(t.node, Step)]
        return not any(step.has_weights for step in members if step in apart)

    def _is_last(self, join: Step, members: Collection[Node]) -> bool:
        """Whether a join is all that reads one of a group's results, as the sum of a residual unit is."""
        return any(tensor.node in members and self._readers[tensor.node] == [join] for tensor in join.inputs)

    def _units(self, steps: Sequence[Step]) -> Iterator[list[Step]]:
        """Where the layers are merely numbered, the stretches in which the graph forks and joins again."""
        inside = set(steps)
        outputs = {tensor.node for tensor in self._flow.outputs}
        last_read: dict[Tensor, int] = {}
        for index, step in enumerate(steps):
            is_result = step in outputs or not inside.issuperset(self._readers[step])
            last_read |= {tensor: max(index, last_read.get(tensor, 0)) for tensor in step.inputs}
            last_read |= {Tensor(step): len(steps)} if is_result else {}
        stretch: list[Step] = []
        needed_until = 0
        for index, step in enumerate(steps):
            earlier = step.inputs + [Tensor(other) for other in stretch[-1:]]
            needed_until = max([needed_until, *(last_read.get(tensor, 0) for tensor in earlier)])
            stretch.append(step)
            following = steps[index + 1] if index + 1 < len(steps) else None
            if needed_until <= index and not (len(stretch) > 1 and following and following.op == "Activation"):
                numbered = all(each.automatic or each.name.endswith("_fwd") for each in stretch)
                if numbered and _count_layers(stretch) >= _FEWEST_LAYERS:
                    yield stretch
                stretch = []
