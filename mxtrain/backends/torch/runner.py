"""The runner that computes a graph with PyTorch, on the memory of the Session's NDArrays."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Sequence

import mxnet as mx
import torch
from torch import Tensor

from mxtrain.backends.device import DeviceRunner, sparse_gradients
from mxtrain.backends.torch import generators, precision, updates
from mxtrain.backends.torch import workers as distributed
from mxtrain.backends.torch.arrays import Views, device_of, find, wait_for
from mxtrain.backends.torch.bounds import Faults
from mxtrain.backends.torch.compiling import CompiledPass
from mxtrain.backends.torch.context import tape
from mxtrain.backends.torch.operators.dtypes import at_least_float32
from mxtrain.backends.torch.plan import TorchPlan
from mxtrain.backends.torch.recording import Recorder
from mxtrain.backends.torch.results import Download
from mxtrain.graph.objective import Request
from mxtrain.model.model import Model
from mxtrain.model.protocol import Batch, Outputs, Sums, Task, Workers
from mxtrain.optim.updater import Updater
from mxtrain.params import Arrays
from mxtrain.runtime.contexts import computed_by_torch
from mxtrain.runtime.cpu import release_threads

_CACHE_SIZE = 128  # Plans hold no large tensors, so many fit.


class TorchRunner(DeviceRunner):
    def __init__(self, model: Model, context: mx.Context, params: Arrays, precision: str | None, compile: bool) -> None:
        super().__init__(model, context, params)
        self._card = context.device_id if computed_by_torch(context) else None
        # MXNet's CUDA build has streams of its own, so PyTorch must finish before MXNet uses the arrays.
        self._shares_card = context.device_type == "gpu" and self._card is None
        self._device = torch.device("cuda", context.device_id) if self._shares_card else device_of(self._card)
        self._precision, self._compile = precision, compile
        self._order_token = mx.nd.empty(1, mx.cpu())
        self._follow_trainable(())

    def _follow_trainable(self, frozen: Collection[str]) -> None:
        self._views = Views()
        self._plan = functools.lru_cache(_CACHE_SIZE)(functools.partial(self._build, frozen))

    def _build(self, frozen: Collection[str], request: Request, checked: bool) -> tuple[TorchPlan, CompiledPass | None]:
        plan = TorchPlan(self.model, request, checked, self.grads, frozen, self._device, self._card)
        if plan.sparse and plan.trained:
            trained = {name: self.grads[name] for name in plan.trained}
            self.grads.update(sparse_gradients(plan.objective.graph, mx.cpu(), plan.forms, trained))
        compiled = self._compile and not request.watched and not request.trial
        return plan, CompiledPass(plan, self._precision, self._device) if compiled else None

    def launch(self, batch: Batch, task: Task) -> Callable[[], Outputs]:
        plan, compiled = self._plan(task.request(batch), task.checked)
        if plan.training:
            self._statistics.take()
        if plan.fixed_gammas:  # MXNet's BatchNorm sets them to 1 in training.
            gammas = self._tensors(self.params, plan.fixed_gammas)
            torch._foreach_zero_(gammas)
            torch._foreach_add_(gammas, 1)
        params, fed = self._tensors(self.params, plan.params), plan.feed(batch)
        if self.context.device_type != "gpu" and not plan.calls_mxnet:
            release_threads(self._order_token)
        with precision.for_pass(self._precision), self._random_numbers(plan, batch, task):
            grads = self._tensors(self.grads, plan.trained) if compiled else []
            if compiled and compiled.is_possible(params, fed, grads):
                downloads = self._run_compiled(plan, compiled, params, fed, grads)
            else:
                downloads = self._run(plan, [*params, *fed], task)
        self._finish()

        def outputs() -> Outputs:
            values = {slot: array for download in downloads for slot, array in download.wait().items()}
            return Outputs.of_graph(plan.objective.outline, values, batch.rows, plan.trained)

        return outputs

    def _run(self, plan: TorchPlan, tensors: list[Tensor], task: Task) -> list[Download]:
        faults, recorders = Faults(), [Recorder(observer, plan.anatomy, self._card) for observer in task.observers]
        for recorder in recorders:
            recorder.show_inputs(dict(zip(plan.inputs, tensors[len(plan.params) :], strict=False)))
        with precision.for_forward(self._precision, self._device):
            results, leaves = plan.forward(tensors, faults, recorders)
        slots = dict(zip(plan.objective.slots, plan.slots(results), strict=True))
        downloads = [Download(slots, faults, self._card, tensors)]  # It arrives during the backward pass.
        if leaves:
            found = plan.backward(results, leaves)
            targets = self._targets(plan.trained)
            tape.deliver((target, tape.WRITE, gradient) for target, gradient in zip(targets, found))
            if plan.probes:
                pairs = list(zip(found, leaves, strict=True))[len(targets) :]
                probed = [leaf.detach() if gradient is None else gradient for gradient, leaf in pairs]  # A probe is 0.
                slots = {("gradient", name): tensor for name, tensor in zip(plan.probes, probed, strict=True)}
                downloads.append(Download(slots, [], self._card, probed))
        return downloads

    def _run_compiled(
        self, plan: TorchPlan, compiled: CompiledPass, params: list[Tensor], fed: list[Tensor], grads: list[Tensor]
    ) -> list[Download]:
        results, faults = compiled(params, fed, grads)
        names = [*plan.objective.slots, *(("gradient", name) for name in plan.probes)]
        return [Download(dict(zip(names, results, strict=True)), faults, self._card, results)]

    def _random_numbers(self, plan: TorchPlan, batch: Batch, task: Task) -> contextlib.AbstractContextManager[object]:
        if not plan.random:
            return contextlib.nullcontext()
        if task.seed is None:
            return contextlib.nullcontext() if self._card is None else generators.of_card(self._card)
        if plan.calls_mxnet:
            task.seed.apply()
        return generators.starting_from(self._device, task.seed.value + (batch.first_row or 0))

    def _tensors(self, arrays: Arrays, names: Iterable[str]) -> list[Tensor]:
        return self._views([arrays[name] for name in names])

    def _targets(self, names: Sequence[str]) -> list[tape.Target]:
        """Where `tape.deliver` writes the gradients."""
        grads = [self.grads[name] for name in names]
        dense = iter(self._views([grad for grad in grads if type(grad) is mx.nd.NDArray]))
        return [next(dense) if type(grad) is mx.nd.NDArray else find(grad) or grad for grad in grads]

    def _finish(self) -> None:
        if self._shares_card:
            wait_for(self._device)

    def _has_sparse(self, names: Iterable[str]) -> bool:
        return any(type(self.grads[name]) is not mx.nd.NDArray for name in names)

    def add_gradients(self, sums: Sums, names: Sequence[str], factor: float) -> None:
        if self._has_sparse(self.grads):
            super().add_gradients(sums, names, factor)
        elif names:
            grads = [at_least_float32(grad) for grad in self._tensors(self.grads, names)]
            sums.update({name: torch.zeros_like(grad) for name, grad in zip(names, grads) if name not in sums})
            torch._foreach_add_([sums[name] for name in names], grads, alpha=factor)
            self._finish()

    def set_gradients(self, sums: Sums, names: Sequence[str], divisor: float, workers: Workers | None) -> None:
        if self._has_sparse(self.grads):
            super().set_gradients(sums, names, divisor, workers)
            return
        grads = self._tensors(self.grads, names)
        zeros = {name: torch.zeros_like(grad) for name, grad in zip(names, grads, strict=True) if name not in sums}
        totals = [at_least_float32(zeros[name]) if name in zeros else sums[name] for name in names]
        torch._foreach_div_(totals, divisor)
        if workers:
            statistics = self._tensors(self.params, self.model.auxiliary)
            totals = distributed.sum_tensors([*totals, *(state * workers.share for state in statistics)])
            grads += statistics
        torch._foreach_copy_(grads, totals)
        self._finish()

    def update(self, updater: Updater, names: Sequence[str]) -> None:
        if updates.update(updater, self.params, {name: self.grads[name] for name in names}):
            self._finish()
        else:
            super().update(updater, names)
