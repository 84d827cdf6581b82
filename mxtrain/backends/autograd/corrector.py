"""Applying the corrections to imperative code: a block under autograd, or a whole script under `mxtrain run`.

Each call of an operator, or of a hybridized block, is a small graph. If a correction matches it, the corrected graph
runs in its place.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import mxnet as mx
from mxnet.ndarray import NDArray

from mxtrain.backends.autograd import functions, history, operators, patches
from mxtrain.backends.autograd.higher_order import HigherOrder
from mxtrain.backends.autograd.history import Origin, Stock
from mxtrain.backends.autograd.plans import Plan, Source
from mxtrain.backends.autograd.tangents import has_derivative
from mxtrain.backends.mxnet import corrections, executors
from mxtrain.errors import MXTrainError
from mxtrain.graph import traits
from mxtrain.graph.indices import alignment_checks
from mxtrain.graph.kinds import fixed_gammas
from mxtrain.graph.nodes import Graph
from mxtrain.graph.rules import Facts, Setting
from mxtrain.runtime import private, taps
from mxtrain.runtime.contexts import computed_by_torch

_MOST_SOURCES = 4096
_COPIES = ("_copyto", "_npi_copyto")
_serial_numbers = itertools.count()


class _Kind(NamedTuple):
    """What a plan depends on in one array. It is text, since Python keeps the hash of that."""

    without_shape: str
    with_shape: str
    is_left_alone: bool  # PyTorch computes on it, or it is empty.
    is_dense: bool


def _kind(array: NDArray) -> _Kind:
    kind = getattr(array.handle, "kind", None)
    if kind is None:
        context = array.ctx
        if computed_by_torch(context):
            kind = _Kind("", "", True, True)
        else:
            shape, storage = array.shape or (), array.stype
            text = f"{array.dtype} {context.device_typeid} {storage} {len(shape)} {history.is_view(array.handle)}"
            kind = _Kind(text, f"{text} {shape}", 0 in shape, storage == "default")
        array.handle.kind = kind
    return kind


class Corrector:
    """`parameters` are the arrays that the `blocks` hold during a pass. Those named in `trained` get gradients.

    Without them, the calls are trials on made-up data, whose labels are not checked. Without `blocks`, the Corrector
    is for a whole script, and sees each `attach_grad`.
    """

    def __init__(
        self,
        blocks: Sequence[mx.gluon.Block] | None = None,
        parameters: Mapping[str, NDArray] | None = None,
        trained: Collection[str] = (),
    ) -> None:
        parameters = parameters or {}
        self._names = {id(array): name for name, array in parameters.items()}
        self._is_idle = any(computed_by_torch(array.ctx) for array in parameters.values())
        for name in trained:
            history.mark(parameters[name], "write")
        self._find = history.origin if blocks is None else history.find_earlier_mark
        shapes = [parameter.shape or () for block in blocks or () for parameter in block.params.values()]
        self._has_convolutions = any(len(shape) > 2 for shape in shapes)
        self._serial_number = next(_serial_numbers)
        self._sources: dict[Hashable, Source] = {}  # Of single calls
        self._thread = threading.local()
        self.fixed_gammas: set[str] = set()  # The parameters that a BatchNorm's `fix_gamma` defines as 1
        higher_order = HigherOrder(self._find, self._run)
        self.hooks: patches.Hooks = {
            **history.HOOKS,
            **history.view_hooks(self._find),
            "attach_grad": self._attach_grad,
            "mark_variables": self._mark_variables,
            "operator": self._operator,
            "tensordot": self._tensordot,
            "pad": operators.pad,
            "compile": self._compile,
            "compiled_call": self._compiled_call,
            "block_call": self._block_call,
            "new_convolution": self._new_convolution,
            "logistic_loss": self._logistic_loss,
            "function_call": self._function_call,
            "function_backward": functions.backward_callback,
            "grad": higher_order.grad,
            "backward": higher_order.backward,
            "array_backward": higher_order.array_backward,
            "bind": executors.bind_corrected,
        }

    def installed(self) -> contextlib.AbstractContextManager[None]:
        """Correct this thread's calls. Each goes by autograd's mode at the time."""
        return contextlib.nullcontext() if self._is_idle else patches.installed(self.hooks)

    def _attach_grad(self, stock: Stock, array: NDArray, grad_req: str = "write", *args: Any, **kwargs: Any) -> None:
        stock(array, grad_req, *args, **kwargs)
        self._mark(array, grad_req)

    def _mark_variables(self, stock: Stock, variables: Any, gradients: Any, grad_reqs: Any = "write") -> None:
        stock(variables, gradients, grad_reqs)
        arrays = history.listed(variables)
        for array, request in zip(arrays, [grad_reqs] * len(arrays) if isinstance(grad_reqs, str) else grad_reqs):
            self._mark(array, request)

    def _mark(self, array: NDArray, request: str) -> None:
        history.mark(array, request)
        self._has_convolutions |= array.ndim > 2  # It may be the weight of one that is yet to be called.

    def _origins(self, arrays: Sequence[Any]) -> list[Origin | None] | None:
        """Where each array comes from, or None if autograd records no call on them."""
        if not history.is_recording():
            return None
        origins = [self._find(array.handle) if isinstance(array, NDArray) else None for array in arrays]
        return origins if any(origins) else None

    def _operator(self, stock: Stock, handle: int, inputs: list[NDArray], *rest: Any) -> Any:
        name, origins = private.operator_name(handle), self._origins(inputs)
        if origins is None and name not in corrections.SINGLE_OPERATORS:
            return stock(handle, inputs, *rest)
        keys, values, out, is_numpy, gives_list = rest
        if name in traits.RELU and getattr(self._thread, "in_logistic_loss", False):
            return (inputs[0] + abs(inputs[0])) / 2  # Half a slope at 0. One call doesn't show that it is in a loss.
        self._has_convolutions |= name in traits.CONVOLUTION or name == "LRN"

        outputs = None
        if name in corrections.SINGLE_OPERATORS or any(item and item.record.accumulates for item in origins or ()):
            outputs = self._single(name, inputs, origins, keys, values, is_numpy)
        if outputs is None and origins and name == "Dropout" and out is None:
            return operators.dropout_with_mask(stock, handle, inputs[0], origins[0], rest)
        if outputs is None:
            result = stock(handle, inputs, *rest)
        elif out is None:
            result = outputs if gives_list or len(outputs) > 1 else outputs[0]
        else:
            for output, target in zip(outputs, history.listed(out)):
                stock(operators.COPY, [output], [], [], target, is_numpy, False)
            result = out
        if name in _COPIES and origins and origins[0]:
            operators.record_copy(inputs[0], origins[0], result)
        elif origins and name not in traits.NO_GRADIENT:
            options = list(zip(keys, values))
            is_repeatable = out is None and has_derivative(name)
            history.add(name, options, history.sources(origins, inputs), history.listed(result), keep=not is_repeatable)
        return result

    def _single(
        self,
        name: str,
        inputs: list[NDArray],
        origins: Sequence[Origin | None] | None,
        keys: list[str],
        values: list[object],
        is_numpy: bool,
    ) -> list[NDArray] | None:
        if not inputs or any(kind.is_left_alone or not kind.is_dense for kind in map(_kind, inputs)):
            return None
        key = (name, len(inputs), *keys, *map(str, values))
        source = self._sources.get(key)
        if source is None:
            if len(self._sources) >= _MOST_SOURCES:
                self._sources.clear()
            symbol = operators.as_symbol(name, dict(zip(keys, map(str, values))), len(inputs))
            source = self._sources[key] = Source(symbol, is_single=True)
        if len(source.names) != len(inputs):  # MXNet refuses the call.
            return None
        return self._corrected(source, inputs, origins, is_numpy)

    def _compile(self, stock: Stock, compiled: mx.nd.CachedOp, sym: mx.sym.Symbol, flags: Any = ()) -> None:
        stock(compiled, sym, flags)
        compiled.handle.source = Source(sym, dict(flags))

    def _block_call(self, stock: Stock, block: mx.gluon.HybridBlock, *args: object) -> object:
        if block._cached_op is None:
            block._build_cache(*args)
        handle = block._cached_op.handle
        if not hasattr(handle, "source"):  # It was compiled before the patches were installed.
            positions = [index for index, (is_data, _) in enumerate(block._cached_op_args) if not is_data]
            handle.source = Source(block._cached_graph[1], dict(block._flags, param_indices=positions))
        handle.source.monitor = block._callback and (block._callback, block._monitor_all)
        return stock(block, *args)

    def _compiled_call(self, stock: Stock, compiled: mx.nd.CachedOp, *arrays: NDArray, **options: Any) -> Any:
        source = getattr(compiled.handle, "source", None)
        if source is None or len(arrays) != len(source.names) or not arrays or _kind(arrays[0]).with_shape == "":
            return stock(compiled, *arrays, **options)
        origins, out = self._origins(arrays), options.get("out")
        outputs = self._corrected(source, arrays, origins, compiled.is_np_sym)
        if outputs is None:
            result = stock(compiled, *arrays, **options)
        elif out is None:
            result = outputs if len(outputs) > 1 else outputs[0]
        else:
            for output, target in zip(outputs, history.listed(out)):
                output.copyto(target)
            result = out
        if origins:
            history.add(
                history.GRAPH, source.symbol, history.sources(origins, arrays), history.listed(result), keep=True
            )
        return result

    def _run(
        self, source: Source, arrays: Sequence[NDArray], origins: Sequence[Origin | None] | None, is_numpy: bool
    ) -> list[NDArray]:
        """Compute a graph that has no CachedOp of its own."""
        outputs = self._corrected(source, arrays, origins, is_numpy, always=True)
        assert outputs is not None
        return outputs

    def _corrected(
        self,
        source: Source,
        arrays: Sequence[NDArray],
        origins: Sequence[Origin | None] | None,
        is_numpy: bool,
        always: bool = False,
    ) -> list[NDArray] | None:
        """The outputs of the corrected graph, or None if the call needs no correction."""
        requests = [item and (item.record.accumulates or "write") for item in origins or ()]
        names = [self._names.get(id(array)) for array in arrays] if self._names else ()
        state = (self._serial_number, history.is_training(), mx.util.is_np_shape(), self._has_convolutions)
        kinds = [_kind(array) for array in arrays]
        key = (*state, *requests, *names, *[kind.without_shape for kind in kinds])
        plan = source.plans.get(key)
        if plan is None:
            shaped = (key, *[kind.with_shape for kind in kinds])
            plan = source.plans.get(shaped)
        if plan is None:
            plan, for_any_shape = self._plan(source, arrays, origins or (), always)
            source.remember(key if for_any_shape else shaped, plan)

        for check in plan.checks:
            check.check(dict(zip(source.names, arrays, strict=True)))
        if plan.stages:
            outputs = self._in_stages(plan.stages, dict(zip(source.names, arrays, strict=True)), source)
            return [output.as_np_ndarray() for output in outputs] if is_numpy else outputs
        if plan.compiled is None:
            return None
        compiled = taps.tapped_copy(plan.symbol) or plan.compiled
        vars(compiled.handle).pop("source", None)
        if source.monitor:
            compiled._register_op_hook(executors.without_added_tensors(source.monitor[0]), source.monitor[1])
        compiled.is_np_sym = is_numpy
        return list(history.listed(compiled(*[arrays[index] for index in plan.order]))[: source.output_count])

    def _in_stages(self, stages: Sequence[Source], named: dict[str, NDArray], whole: Source) -> list[NDArray]:
        for stage in stages:
            arrays, stage.monitor = [named[name] for name in stage.names], whole.monitor
            origins = self._origins(arrays)
            outputs = self._run(stage, arrays, origins, False)
            if origins:
                history.add(history.GRAPH, stage.symbol, history.sources(origins, arrays), outputs, keep=True)
            named.update(zip(stage.handed_on, outputs))
        return outputs

    def _plan(
        self, source: Source, arrays: Sequence[NDArray], origins: Sequence[Origin | None], always: bool
    ) -> tuple[Plan, bool]:
        named = dict(zip(source.names, arrays, strict=True))
        records = {name: item.record for name, item in zip(source.names, origins) if item}
        own = {name: self._names[id(array)] for name, array in named.items() if id(array) in self._names}
        has_images = not source.is_single or any(array.ndim > 2 for array in arrays)
        setting = Setting(
            {name: array.shape for name, array in named.items()},
            {name: array.dtype for name, array in named.items()},
            own,
            records,
            history.is_training(),
            on_cpu=not arrays or arrays[0].ctx.device_type != "gpu",
            is_call=True,
            static_memory=str(source.flags.get("static_alloc")) in ("True", "true", "1"),
            among_convolutions=self._has_convolutions and has_images,
            views=[name for name, array in named.items() if history.is_view(array.handle)],
            accumulated=[
                name for name, record in records.items() if record.accumulates and _kind(named[name]).is_dense
            ],
        )
        try:
            plan, for_any_shape = source.plan(setting, always)
        except MXTrainError:
            if not always and not _can_infer(source.symbol, setting):  # The call will fail, with MXNet's message.
                return Plan(), False
            raise
        if self._names and not plan.stages:
            facts = Facts(Graph.parse(source.symbol), setting)
            self.fixed_gammas |= {own[name] for name in fixed_gammas(facts.graph) if name in own}
            if any(node.op == "CTCLoss" for node in facts.operators):
                return attrs.evolve(plan, checks=alignment_checks(facts.graph, facts.shapes, named.keys() - own)), False
        return plan, for_any_shape

    def _new_convolution(self, stock: Stock, *args: object, **kwargs: object) -> None:
        """A layer ahead of the first convolution must know, at its first call, that its gradient may be blocked."""
        self._has_convolutions = True
        stock(*args, **kwargs)

    def _logistic_loss(self, stock: Stock, *args: object, **kwargs: object) -> object:
        self._thread.in_logistic_loss = True
        try:
            return stock(*args, **kwargs)
        finally:
            self._thread.in_logistic_loss = False

    def _function_call(self, stock: Stock, function: mx.autograd.Function, *inputs: Any) -> Any:
        return self._opaque(type(function).__name__, inputs, stock(function, *inputs))

    def _tensordot(self, stock: Stock, a: NDArray, b: NDArray, axes: object) -> NDArray:
        """MXNet calls this operator through another interface. Its backward pass can't add to a gradient."""
        origins = self._origins([a, b]) or [None, None]
        inputs = [x * 1 if item and item.record.accumulates else x for item, x in zip(origins, [a, b])]
        return self._opaque("tensordot", inputs, stock(*inputs, axes))

    def _opaque(self, name: str, inputs: Sequence[NDArray], result: Any) -> Any:
        if origins := self._origins(inputs):
            history.add(name, None, history.sources(origins, inputs), history.listed(result), keep=True)
        return result


def _can_infer(symbol: mx.sym.Symbol, setting: Setting) -> bool:
    try:
        symbol.infer_shape_partial(**setting.shapes)
        symbol.infer_type_partial(**setting.dtypes)
    except mx.MXNetError:
        return False
    return True
