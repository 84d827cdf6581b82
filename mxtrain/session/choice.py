"""Choosing the backend, the devices and the runner for a model. PyTorch is imported only if it is to compute."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Literal, TypeAlias

import attrs
import mxnet as mx

from mxtrain.backends.device import DeviceRunner
from mxtrain.backends.mxnet.runner import ExecutorRunner
from mxtrain.backends.replicas import Replicas
from mxtrain.errors import ContextError, InputError, listed
from mxtrain.model.model import Model
from mxtrain.model.protocol import Runner
from mxtrain.params import Arrays
from mxtrain.runtime import builds, gpus
from mxtrain.runtime.contexts import computed_by_torch, parse_context, resolve_context

Contexts: TypeAlias = mx.Context | str | Sequence[mx.Context | str]
Backend: TypeAlias = Literal["auto", "mxnet", "torch"]
Precision: TypeAlias = Literal["float32", "bfloat16"] | None


@attrs.frozen
class Placement:
    """Where and how a Session computes."""

    backend: Literal["mxnet", "torch"]
    contexts: Sequence[mx.Context]
    precision: Precision = None
    compile: bool = False

    @property
    def home(self) -> mx.Context:
        """The context of the parameters."""
        return self.contexts[0]

    @property
    def needs_graph(self) -> bool:
        """Whether a block that is not traced can't run here. Under autograd, the context's own library computes."""
        return self.compile or (self.backend == "torch" and not computed_by_torch(self.home))

    def checked_for(self, model: Model) -> Placement:
        """This placement, if it can run the model."""
        if self.backend == "mxnet":
            model.check_dtypes(self.home)
        elif self.needs_graph and not model.traced:
            takes = "compile=True" if self.compile else f"On {self.home} the torch backend"
            remedy = "leave out compile=" if self.compile else 'run the block with backend="mxnet"'
            raise InputError(
                f"{takes} takes a graph, but the block is not traced into one. {model.untraced_because} "
                f"Mend it, or {remedy}."
            )
        return self


def place(context: Contexts, backend: Backend, precision: Precision, compile: bool, distributed: bool) -> Placement:
    """MXNet computes wherever it can, unless PyTorch is asked for or needed."""
    if backend not in ("auto", "mxnet", "torch"):
        raise InputError(f"backend is 'auto', 'mxnet' or 'torch'; got {backend!r}.")
    if precision not in (None, "float32", "bfloat16"):
        raise InputError(f"precision is None, 'float32' or 'bfloat16'; got {precision!r}.")
    if compile not in (True, False):
        raise InputError(f"compile is True or False; got {compile!r}.")
    need = "compile=True" if compile else 'precision="bfloat16"' if precision == "bfloat16" else None
    if need and backend == "mxnet":
        raise InputError(f'{need} needs backend="torch".')
    if (need or backend == "torch") and not gpus.has_torch():
        raise ContextError(f"The torch backend needs PyTorch, which is not installed. Run {builds.INSTALL_TORCH}.")

    specs = list(context) if isinstance(context, list | tuple) else [context]
    if not specs or len(set(map(parse_context, specs))) < len(specs):
        raise ContextError(f"A Session needs at least one context, and each only once; got {context!r}.")
    if backend == "mxnet" and gpus.on_torch():
        specs = [_for_mxnet(spec) for spec in specs]
    contexts = [_own_card(spec) if distributed else resolve_context(spec) for spec in specs]
    if len(set(contexts)) < len(contexts):
        raise ContextError(f"A Session takes each context only once, but {context!r} means {listed(contexts)}.")
    on_torch = need or backend == "torch" or any(map(computed_by_torch, contexts))
    return Placement("torch" if on_torch else "mxnet", contexts, precision, compile)


def _for_mxnet(spec: mx.Context | str) -> mx.Context:
    """The context for MXNet's own kernels, where its build has none for the cards."""
    context = parse_context(spec) or mx.cpu()
    if context.device_type == "gpu":
        raise ContextError(
            f'gpu:{context.device_id} can\'t be used with backend="mxnet": this build of MXNet has no kernels for it. '
            "Leave out backend=, and PyTorch computes on the card. `mxtrain doctor` checks the set-up."
        )
    return context


def _own_card(spec: mx.Context | str) -> mx.Context:
    """Where no index is given, the workers on one machine take its cards in turn."""
    rank = os.environ.get("LOCAL_RANK", "")
    unnumbered = isinstance(spec, str) and spec.strip().lower() in ("gpu", "auto")
    if unnumbered and rank.isdecimal() and gpus.on_torch() and (count := gpus.count()):
        return resolve_context(mx.gpu(int(rank) % count))
    return resolve_context(spec)


def runner_for(model: Model, placement: Placement, optimize: bool) -> Runner:
    """The model's parameters must be at the placement's `home`."""
    devices: list[DeviceRunner] = []
    for context in placement.contexts:
        params = {name: array.copyto(context) for name, array in model.params.items()} if devices else model.params
        devices.append(_device_runner(model, context, params, placement, optimize, devices[:1]))
    return Replicas(devices) if len(devices) > 1 else devices[0]


def _device_runner(
    model: Model, context: mx.Context, params: Arrays, placement: Placement, optimize: bool, first: list[DeviceRunner]
) -> DeviceRunner:
    if placement.backend == "mxnet" and model.traced:
        return ExecutorRunner(model, context, params, optimize)
    if model.traced:
        from mxtrain.backends.torch.runner import TorchRunner

        return TorchRunner(model, context, params, placement.precision, placement.compile)
    if computed_by_torch(context):
        from mxtrain.backends.torch.untraced import UntracedRunner

        runner = UntracedRunner(model, context, params, *first)  # type: ignore[arg-type]
        runner.precision = placement.precision
        return runner
    from mxtrain.backends.autograd.runner import AutogradRunner

    return AutogradRunner(model, context, params, *first)  # type: ignore[arg-type]
