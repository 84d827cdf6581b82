"""Applying the corrections to a block that runs under autograd.

Each call of an operator, or of a hybridized block, is a small graph. If a correction matches it, the corrected graph
runs in its place.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence

import attrs
import mxnet as mx
from mxnet.ndarray import NDArray

from mxtrain.backends.mxnet import corrections
from mxtrain.errors import ShapeError, listed
from mxtrain.graph.indices import AlignmentRule, alignment_rules
from mxtrain.graph.kinds import BATCH_NORMS, fixed_gammas
from mxtrain.graph.nodes import PREFIX, Graph, Node, Tensor, op, variable
from mxtrain.graph.rules import Facts, Rule, Setting, apply
from mxtrain.runtime import eager, taps

logger = logging.getLogger(__name__)

_ANCHOR = f"{PREFIX}anchor"  # Gets a gradient where nothing else does, so that BatchNorm has a backward pass.
_MOST_PLANS = 512
_LOGISTIC_LOSSES = (mx.gluon.loss.SigmoidBinaryCrossEntropyLoss, mx.gluon.loss.LogisticLoss)


@attrs.frozen
class _Plan:
    """What to do at one kind of call. Without a `symbol`, the call goes ahead as it is."""

    symbol: mx.sym.Symbol | None = None
    compiled: mx.nd.CachedOp | None = None
    variables: Sequence[str] = ()
    checks: Sequence[AlignmentRule] = ()


def _graph_of(call: eager.Call) -> mx.sym.Symbol:
    inputs = [variable(f"input{index}") for index in range(len(call.inputs))]
    options = {key: str(value) for key, value in call.options.items()}
    if call.op == "Concat":
        options["num_args"] = str(len(inputs))
    everything = Graph([Tensor(Node(call.op, call.op, options, inputs))]).symbol().get_internals()
    return mx.sym.Group(list(everything)[len(inputs) :])


def _with_half_a_slope_at_zero(loss: mx.gluon.Block, forward: Callable[..., NDArray], *args: object) -> NDArray:
    """The correction of `relu` in a logistic loss. A single call doesn't show that it is part of one."""
    hooks = dict.fromkeys(["relu", "_npx_relu"], lambda call: (call.inputs[0] + abs(call.inputs[0])) / 2)
    with eager.OperatorHooks(hooks).installed():
        return forward(*args)


class Corrector:
    """`parameters` are the arrays that the `blocks` hold during a pass. Those named in `trained` get gradients.

    Without them, the calls are trials on made-up data, which are neither checked nor warned of.
    """

    def __init__(
        self,
        blocks: Sequence[mx.gluon.Block],
        parameters: Mapping[str, NDArray] | None = None,
        trained: Collection[str] = (),
        statistics: Collection[str] = (),
    ) -> None:
        self._blocks, parameters = blocks, parameters or {}
        self._names = {id(array): name for name, array in parameters.items()}
        self._trained = {key for key, name in self._names.items() if name in trained}
        self._frozen = {key for key, name in self._names.items() if name not in trained and name not in statistics}
        self._logistic = [block for block in blocks if isinstance(block, _LOGISTIC_LOSSES)]
        self._hooks = eager.OperatorHooks(dict.fromkeys(corrections.SINGLE_OPERATORS, self._operator))
        self._plans: dict[Hashable, _Plan] = {}
        self._symbols: dict[int, mx.sym.Symbol] = {}
        self._warned: set[str] = set()
        self._views, self._training = eager.Views(), False
        self.fixed_gammas: set[str] = set()  # The parameters that a BatchNorm's `fix_gamma` defines as 1

    @contextlib.contextmanager
    def installed(self, training: bool) -> Iterator[None]:
        self._training = training
        with self._hooks.installed(), eager.graph_hook(self._blocks, self._hybridized), self._views.noted():
            for loss in self._logistic:
                taps.intercept(loss, "forward", _with_half_a_slope_at_zero)
            try:
                yield
            finally:
                for loss in self._logistic:
                    taps.release(loss, "forward", _with_half_a_slope_at_zero)

    def _operator(self, call: eager.Call) -> NDArray | list[NDArray] | None:
        if call.has_out:
            return None
        if call.op in BATCH_NORMS and self._trained.isdisjoint(map(id, call.inputs)):
            doubtful: Collection[int] = range(len(call.inputs))
        else:
            doubtful = (1,) if call.op == "FullyConnected" else ()
        return self._run((call.op, str(call.options)), call, call.inputs, doubtful)

    def _hybridized(self, symbol: mx.sym.Symbol, arrays: Sequence[NDArray]) -> NDArray | list[NDArray] | None:
        doubtful = () if self._frozen.isdisjoint(map(id, arrays)) else range(len(arrays))
        self._symbols[id(symbol)] = symbol  # Holding it keeps its id from reuse.
        return self._run(id(symbol), symbol, arrays, doubtful)

    def _run(
        self, key: Hashable, source: eager.Call | mx.sym.Symbol, arrays: Sequence[NDArray], doubtful: Collection[int]
    ) -> NDArray | list[NDArray] | None:
        """Asking autograd is slow, so it is asked only about the `doubtful` inputs. Others count as differentiated."""
        needs_gradient = [
            self._training and self._needs_gradient(array, slot in doubtful) for slot, array in enumerate(arrays)
        ]
        kinds = [id(array) if id(array) in self._names else (array.dtype, array in self._views) for array in arrays]
        key = (key, self._training, *needs_gradient, *kinds)
        plan = self._plans.get(key)
        if plan is None:
            shaped = (key, *(array.shape for array in arrays if id(array) not in self._names))
            plan = self._plans.get(shaped)
        if plan is None:
            symbol = _graph_of(source) if isinstance(source, eager.Call) else source
            rules = corrections.SINGLE if isinstance(source, eager.Call) else corrections.ALL
            plan, for_any_shape = self._plan(symbol, rules, arrays, needs_gradient)
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
                self._symbols = {id(symbol): symbol}
            self._plans[key if for_any_shape else shaped] = plan
        if plan.symbol is None and not plan.checks:
            return None
        named = dict(zip(plan.variables, arrays, strict=True))
        for check in plan.checks:
            check.check(named)
        return None if plan.symbol is None else self._corrected(plan, named)

    def _needs_gradient(self, array: NDArray, ask: bool) -> bool:
        if id(array) in self._names:
            return id(array) in self._trained
        return not ask or eager.is_recorded(array)

    def _plan(
        self, symbol: mx.sym.Symbol, rules: Sequence[Rule], arrays: Sequence[NDArray], needs_gradient: Sequence[bool]
    ) -> tuple[_Plan, bool]:
        """The plan for a call, and whether it holds for other shapes too."""
        graph, names = Graph.parse(symbol), symbol.list_inputs()
        named = dict(zip(names, arrays, strict=True))
        own = {name: self._names[id(array)] for name, array in named.items() if id(array) in self._names}
        self.fixed_gammas |= {own[name] for name in fixed_gammas(graph) if name in own}
        differentiated = [name for name, needed in zip(names, needs_gradient, strict=True) if needed]
        if self._training and not differentiated:
            differentiated = [_ANCHOR]
            graph.outputs.append(op("BlockGrad", variable(_ANCHOR)))
        setting = Setting(
            {name: array.shape for name, array in named.items()} | {_ANCHOR: (1,)},
            {name: array.dtype for name, array in named.items()},
            own,
            differentiated,
            self._training,
            on_cpu=arrays[0].ctx.device_type != "gpu",
            views=[name for name, array in named.items() if array in self._views],
            is_call=True,
            among_convolutions=any(len(p.shape or ()) > 2 for block in self._blocks for p in block.params.values()),
        )
        facts = Facts(graph, setting)
        try:
            checks_data = bool(self._names) and any(node.op == "CTCLoss" for node in facts.operators)
            checks = alignment_rules(graph, facts.shapes, named.keys() - own) if checks_data else []
            is_faulty = any(rule.matches(facts) for rule in rules) and apply(rules, graph, setting)
        except (KeyError, ShapeError, mx.MXNetError):  # A shape depends on values, or the call itself is about to fail.
            self._warn(Graph.parse(symbol))
            return _Plan(), False
        if not is_faulty:
            return _Plan(variables=names, checks=checks), not facts.has_shapes
        corrected = Graph(graph.outputs[: len(symbol.list_outputs())]).symbol()
        return _Plan(corrected, mx.nd.CachedOp(corrected), names, checks), False

    def _warn(self, graph: Graph) -> None:
        operators = [node for node in graph.nodes() if not node.is_variable]
        names = {node.name for node in operators if node.op in corrections.SINGLE_OPERATORS} - self._warned
        if names and len(operators) > 1 and self._names:  # A single call's shapes are known, so it is about to fail.
            self._warned |= names
            logger.warning(
                "The shapes in a hybridized block can't be inferred, so MXNet's kernels for %s run uncorrected. "
                "Call hybridize(False) on the block to have them corrected.",
                listed(sorted(names), 6),
            )

    def _corrected(self, plan: _Plan, named: dict[str, NDArray]) -> NDArray | list[NDArray]:
        assert plan.symbol is not None and plan.compiled is not None
        first, wanted = next(iter(named.values())), plan.symbol.list_inputs()
        if _ANCHOR in wanted:
            with mx.autograd.pause():
                named[_ANCHOR] = mx.nd.zeros(1, first.ctx)
                named[_ANCHOR].attach_grad()
        compiled = taps.tapped_copy(plan.symbol) or plan.compiled
        result = compiled(*(named[name] for name in wanted))
        outputs = result if isinstance(result, list) else [result]
        if _ANCHOR in wanted:  # Nothing else would take the backward pass through these outputs.
            mx.autograd.backward(outputs)
            outputs = [output.detach() for output in outputs]
        if isinstance(first, mx.np.ndarray):
            outputs = [output.as_np_ndarray() for output in outputs]
        return outputs if isinstance(result, list) else outputs[0]
