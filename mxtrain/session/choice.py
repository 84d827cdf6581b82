"""Choosing the backend, the devices and the runner for a model. PyTorch is imported only if it is a candidate."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from typing import Literal, TypeAlias

import attrs
import mxnet as mx

from mxtrain.backends.device import DeviceRunner
from mxtrain.backends.mxnet.runner import ExecutorRunner
from mxtrain.backends.replicas import Replicas
from mxtrain.errors import ContextError, InputError, listed
from mxtrain.graph.nodes import Graph
from mxtrain.model.model import Model
from mxtrain.model.protocol import Runner
from mxtrain.runtime import cuda, pytorch
from mxtrain.runtime.contexts import is_cuda_build, parse_context, resolve_context

logger = logging.getLogger(__name__)

Contexts: TypeAlias = mx.Context | str | Sequence[mx.Context | str]
Backend: TypeAlias = Literal["auto", "mxnet", "torch"]
Precision: TypeAlias = Literal["float32", "bfloat16"] | None


@attrs.frozen
class Placement:
    """Where a Session computes."""

    backend: Literal["mxnet", "torch"]
    contexts: Sequence[mx.Context]
    precision: Precision = None
    stand_in: bool = False  # PyTorch was chosen only because MXNet can't use the GPU.
    optional: bool = False  # The context was "auto", so MXNet on the CPU can take over.

    @property
    def home(self) -> mx.Context:
        """The context of the MXNet arrays."""
        return mx.cpu() if self.backend == "torch" and self.contexts[0].device_type == "gpu" else self.contexts[0]

    def suited_to(self, model: Model) -> Placement:
        """This placement, if it can run the model."""
        if self.backend == "mxnet":
            model.check_dtypes(self.home)
            return self
        try:
            _check_for_torch(model)
        except InputError as error:
            if self.optional:
                logger.warning("The context 'auto' passes over %s, which needs PyTorch. %s", self.contexts[0], error)
                return Placement("mxnet", [mx.cpu()], self.precision)
            if self.stand_in:
                raise InputError(f"{error} MXNet can't use this card, so that takes the context 'cpu'.") from None
            raise
        if self.stand_in:
            logger.info("MXNet can't use %s, so PyTorch computes on it.", self.contexts[0])
        return self


def place(context: Contexts, backend: Backend, precision: Precision, distributed: bool) -> Placement:
    """MXNet computes wherever it can, unless PyTorch is asked for or needed."""
    if backend not in ("auto", "mxnet", "torch"):
        raise InputError(f"backend is 'auto', 'mxnet' or 'torch'; got {backend!r}.")
    if precision not in (None, "float32", "bfloat16"):
        raise InputError(f"precision is None, 'float32' or 'bfloat16'; got {precision!r}.")
    if precision == "bfloat16" and backend == "mxnet":
        raise InputError('precision="bfloat16" needs backend="torch".')
    specs = list(context) if isinstance(context, list | tuple) else [context]
    asked = [parse_context(spec) for spec in specs]
    if not asked or len(set(asked)) < len(asked):
        raise ContextError(f"A Session needs at least one context, and each only once; got {context!r}.")
    if backend == "torch" or precision == "bfloat16":
        return Placement("torch", [_torch_context(specs, distributed)], precision)

    try:
        contexts = [resolve_context(spec) for spec in specs]
    except ContextError as error:
        if backend == "mxnet":
            raise
        return Placement("torch", [_stand_in(specs, distributed, error)], precision, stand_in=True)
    if len(set(contexts)) < len(contexts):
        raise ContextError(f"A Session takes each context only once, but {context!r} means {listed(contexts)}.")
    found_no_card = asked == [None] and contexts[0].device_type != "gpu"
    if backend == "auto" and found_no_card and (card := _first_card(distributed)):
        return Placement("torch", [card], precision, stand_in=True, optional=True)
    return Placement("mxnet", contexts, precision)


def _own_card(distributed: bool) -> int:
    """The workers on one machine take its cards in turn."""
    rank = os.environ.get("LOCAL_RANK", "")
    return int(rank) % max(1, len(cuda.driver().cards)) if distributed and rank.isdecimal() else 0


def _first_card(distributed: bool) -> mx.Context | None:
    """The card for the context "auto", if PyTorch can use one."""
    count = len(cuda.driver().cards)
    if not count:
        return None
    for index in [_own_card(distributed)] if distributed else range(count):
        if not (reason := pytorch.obstacle(index)):
            return mx.gpu(index)
    logger.warning("The context 'auto' means the CPU, since gpu:%d can't be used: %s", index, reason)
    return None


def _torch_context(specs: Sequence[mx.Context | str], distributed: bool) -> mx.Context:
    pytorch.require()
    if len(specs) > 1:
        raise ContextError(
            f"On the torch backend a Session has one context; got {listed(specs)}. For several cards, pass "
            f'context="gpu" and kvstore="dist_sync", and run `mxtrain launch -n {len(specs)} script.py`.'
        )
    context = parse_context(specs[0])
    if context is None:
        return _first_card(distributed) or mx.cpu()
    if context.device_type != "gpu":
        return context
    if isinstance(specs[0], str) and specs[0].strip().lower() == "gpu":
        context = mx.gpu(_own_card(distributed))
    if reason := pytorch.obstacle(context.device_id):
        raise ContextError(f"gpu:{context.device_id} can't be used: {reason} `mxtrain doctor` checks the set-up.")
    return context


def _stand_in(specs: Sequence[mx.Context | str], distributed: bool, refusal: ContextError) -> mx.Context:
    """PyTorch's context for a card that MXNet has refused."""
    cards = [context.device_id for context in map(parse_context, specs) if context and context.device_type == "gpu"]
    for index in cards:
        if not (reason := pytorch.obstacle(index)):
            continue
        if is_cuda_build() and not cuda.obstacles(index, True, cuda.driver()):
            raise refusal  # MXNet ought to run on this card, and its own trial tells why it doesn't.
        build = "this build of MXNet" if is_cuda_build() else "this MXNet, a CPU-only build,"
        raise ContextError(
            f"gpu:{index} can't be used by {build} or by PyTorch: {reason} `mxtrain doctor` checks the set-up."
        ) from None
    return _torch_context(specs, distributed)


def _check_for_torch(model: Model) -> None:
    from mxtrain.backends.torch.translation import check_operators

    if model.training_graph is None:
        raise InputError(
            f"PyTorch computes graphs, but the block is not traced into one. {model.untraced_because} "
            'Mend it, or run the block with backend="mxnet".'
        )
    nodes = Graph.parse(model.training_graph).nodes() + Graph.parse(model.symbol).nodes()
    check_operators(nodes)
    sparse = [name for name, array in model.params.items() if array.stype != "default"]
    sparse += [node.inputs[1].node.name for node in nodes if node.option("sparse_grad")]
    if sparse:
        raise InputError(
            f"The torch backend has no sparse parameters or gradients, and so can't run {listed(sorted(set(sparse)))}. "
            'Leave out stype= and sparse_grad=, or run the net with backend="mxnet".'
        )


def runner_for(model: Model, placement: Placement, optimize: bool) -> Runner:
    """The model's parameters must be at the placement's `home`."""
    contexts = placement.contexts
    if placement.backend == "torch":
        from mxtrain.backends.torch.runner import TorchRunner

        return TorchRunner(model, contexts[0], placement.precision)
    copies = [{name: array.copyto(context) for name, array in model.params.items()} for context in contexts[1:]]
    others = list(zip(contexts[1:], copies, strict=True))
    devices: list[DeviceRunner]
    if not model.traced:
        from mxtrain.backends.autograd.runner import AutogradRunner

        first = AutogradRunner(model, contexts[0], model.params)
        devices = [first, *(AutogradRunner(model, context, params, first) for context, params in others)]
    else:
        devices = [ExecutorRunner(model, *place, optimize) for place in [(contexts[0], model.params), *others]]
    return Replicas(devices) if others else devices[0]
