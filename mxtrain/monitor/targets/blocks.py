"""Sampling Gluon blocks."""

from __future__ import annotations

from collections.abc import Iterable

import mxnet as mx
from mxnet.gluon import Block, Parameter

from mxtrain.backends.autograd.hooks import BlockHooks
from mxtrain.graph.anatomy import Origin
from mxtrain.monitor.sample import Sample
from mxtrain.runtime import gluon
from mxtrain.runtime.modes import classic


class BlockPass:
    """Watches some blocks, and their Parameters, for the length of one sample."""

    def __init__(self, sample: Sample, roots: list[Block]) -> None:
        self.sample = sample
        self.parameters = {name: p for root in roots for name, p in root.collect_params().items()}
        lanes = max((len(gluon.contexts_of(p)) for p in self.parameters.values()), default=1) or 1
        self.hooks = BlockHooks(sample, roots, lanes, self._track)
        sample.cleanup.callback(self.hooks.close)
        sample.finishers.append(self._finish)

    def _track(self, parameters: Iterable[Parameter]) -> None:
        for parameter in parameters:
            if (array := gluon.first_array(parameter)) is not None:
                kind = "weight" if gluon.is_differentiable(parameter) else "state"
                training = mx.autograd.is_recording() and parameter.grad_req != "null"
                self.sample.track(parameter.name, kind, classic(array), 0, training)

    def _finish(self) -> None:
        self._track(self.parameters.values())
        self.hooks.show_gradients()
        for name, parameter in reversed(self.parameters.items()):
            if self.hooks.recorded and parameter.grad_req != "null" and gluon.first_array(parameter) is not None:
                origin = Origin.parameter(name).gradient()
                if self.sample.wants(origin.name):
                    self.sample.add(origin, _total_gradient(parameter))


def _total_gradient(parameter: mx.gluon.Parameter) -> mx.nd.NDArray:
    """The sum over devices. A Trainer may already have left that sum on each of them."""
    first, *others = (classic(part) for part in parameter.list_grad())
    if not others:
        return first
    first, *others = (part.as_in_context(first.context).tostype("default") for part in (first, *others))
    differs = mx.nd.add_n(*((part != first).max() for part in others)) > 0
    return first + mx.nd.broadcast_mul(mx.nd.add_n(*others), differs.reshape((1,) * first.ndim))
