"""The runner that computes a graph with PyTorch. MXNet's arrays stay on the host, and are lent to the device."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterator, Sequence

import mxnet as mx
import numpy as np
import torch

from mxtrain.backends.torch import workers as distributed
from mxtrain.backends.torch.plan import TorchPlan
from mxtrain.backends.torch.recording import Recording
from mxtrain.backends.torch.transfers import Download, Mirror
from mxtrain.backends.torch.translation import gradients
from mxtrain.backends.torch.updates import DeviceUpdates, at_least_float32
from mxtrain.graph.objective import from_heads
from mxtrain.model.model import Model
from mxtrain.model.protocol import Batch, Outputs, Sums, Task, Workers
from mxtrain.optim.updater import Updater
from mxtrain.params import Arrays
from mxtrain.runtime import lending
from mxtrain.runtime.cpu import release_threads
from mxtrain.runtime.modes import Seed

_CACHE_SIZE = 128  # Plans hold no tensors, so many fit.


def device_of(context: mx.Context) -> torch.device:
    return torch.device("cuda", context.device_id) if context.device_type == "gpu" else torch.device("cpu")


@contextlib.contextmanager
def _seeded(device: torch.device, seed: Seed) -> Iterator[None]:
    """Seed the device's generator, and give it back to the user as it was."""
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    state = generator.get_state()
    generator.manual_seed(seed.value)
    try:
        yield
    finally:
        generator.set_state(state)


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    """By default PyTorch lets cuDNN round its operands to 10 bits. It doesn't let matrix products do so."""
    cudnn = torch.backends.cudnn
    before = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"
    try:
        yield
    finally:
        cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = before


class TorchRunner:
    """A Runner on one of PyTorch's devices."""

    def __init__(self, model: Model, context: mx.Context, precision: str | None) -> None:
        lending.require_support()
        self.params: Arrays = model.params
        self.grads: Arrays = {}
        self._model, self._device, self._precision = model, device_of(context), precision
        self._mirror = Mirror(self._device)
        self._updates = DeviceUpdates(self._mirror)
        self._statistics = [self.params[name] for name in model.auxiliary]
        self._saved = [torch.empty_like(tensor) for tensor in self._mirror.read(self._statistics)]
        self._can_undo = False
        self._order_token = mx.nd.empty(1, mx.cpu())
        self._results: Sequence[torch.Tensor] = ()  # The outputs of this step's pass
        self.train_only((), ())

    def train_only(self, names: Collection[str], frozen: Collection[str]) -> None:
        self.grads = {name: self.grads[name] if name in self.grads else self._model.gradient(name) for name in names}
        build = functools.partial(TorchPlan, self._model, trainable=self.grads, frozen=frozen, device=self._device)
        self._plan = functools.lru_cache(_CACHE_SIZE)(build)

    def run(self, batch: Batch, task: Task) -> Outputs:
        plan, training = self._plan(task.request(batch)), task.mode == "train"
        variables = self._parameters(plan) | plan.feed(batch)
        if self._device.type == "cpu" and not plan.calls_mxnet:
            release_threads(self._order_token)
        differentiated = [*plan.trained, *plan.probes.values()]
        for name in differentiated:
            variables[name] = variables[name].detach().requires_grad_()
        if training and self._statistics:
            torch._foreach_copy_(self._saved, self._mirror.modify(self._statistics))
            self._can_undo = True

        recording = Recording(plan, task.observers, variables) if task.observers else None
        with self._settings(plan, task):
            with self._autocast():
                results = plan.translation(variables, training, recording.watch if recording else None)
            slots = dict(zip(plan.objective.slots, results, strict=False))
            download = Download(slots, self._device, defer_large=training)  # It arrives during the backward pass.
            sources = [variables[name] for name in differentiated] + (recording.sources if recording else [])
            with from_heads():
                found = gradients(results, sources) if sources else []

        own = [gradient.contiguous() for gradient in found[: len(differentiated)]]
        if own and plan.objective.gradient_scale != 1:
            own = torch._foreach_mul(own, plan.objective.gradient_scale)
        self._mirror.replace([self.grads[name] for name in plan.trained], own[: len(plan.trained)])
        if training:
            self._results = [tensor.detach() for (kind, _), tensor in slots.items() if kind == "output"]
        if recording:
            recording.show(found[len(differentiated) :])
        values = download.wait()
        if plan.probes:
            fetched = Download(dict(zip(plan.probes, own[len(plan.trained) :])), self._device, defer_large=False)
            values |= {("gradient", name): gradient for name, gradient in fetched.wait().items()}
        return Outputs.of_graph(plan.objective.outline, values, batch.rows, plan.trained)

    def _parameters(self, plan: TorchPlan) -> dict[str, torch.Tensor]:
        for name, parameter in self._model.parameters.items():
            lending.reinstate(parameter, self.params[name])
        if plan.fixed_gammas:  # MXNet's BatchNorm sets them to 1 in training.
            gammas = self._mirror.modify([self.params[name] for name in plan.fixed_gammas])
            torch._foreach_zero_(gammas)
            torch._foreach_add_(gammas, 1)
        return dict(zip(plan.params, self._mirror.read([self.params[name] for name in plan.params]), strict=True))

    def _settings(self, plan: TorchPlan, task: Task) -> contextlib.ExitStack:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.enable_grad() if task.mode == "train" else torch.no_grad())
            if self._precision == "float32":
                stack.enter_context(_without_tf32())
            if plan.random and task.seed:
                stack.enter_context(_seeded(self._device, task.seed))
            if plan.calls_mxnet and task.seed:
                task.seed.apply()
            return stack.pop_all()

    def _autocast(self) -> contextlib.AbstractContextManager[object]:
        if self._precision == "bfloat16":
            return torch.autocast(self._device.type, torch.bfloat16)
        return contextlib.nullcontext()

    def all_finite(self, outputs: Outputs) -> bool:
        arrays = [self.grads[name] for name in outputs.trained] + self._statistics
        tensors = [at_least_float32(tensor) for tensor in self._mirror.read(arrays)]
        extremes = list(torch._foreach_norm(tensors, np.inf)) if tensors else []
        extremes += [tensor.abs().max() for tensor in self._results if tensor.is_floating_point() and tensor.numel()]
        return not extremes or bool(torch.stack(extremes).isfinite().all())

    def undo(self) -> None:
        if self._can_undo:
            torch._foreach_copy_(self._mirror.modify(self._statistics), self._saved)

    def add_gradients(self, sums: Sums, names: Sequence[str], factor: float) -> None:
        grads = [at_least_float32(grad) for grad in self._mirror.read([self.grads[name] for name in names])]
        sums.update({name: torch.zeros_like(grad) for name, grad in zip(names, grads) if name not in sums})
        if names:
            torch._foreach_add_([sums[name] for name in names], grads, alpha=factor)

    def set_gradients(self, sums: Sums, names: Sequence[str], divisor: float, workers: Workers | None) -> None:
        weights = self._mirror.read([self.params[name] for name in names])
        totals = [
            sums[name] if name in sums else at_least_float32(torch.zeros_like(weight))
            for name, weight in zip(names, weights, strict=True)
        ]
        torch._foreach_div_(totals, divisor)
        if workers:
            statistics = self._mirror.modify(self._statistics)
            totals = distributed.sum_tensors([*totals, *(state * workers.share for state in statistics)])
            if statistics:
                torch._foreach_copy_(statistics, totals[len(names) :])
        narrowed = [total.to(weight.dtype) for total, weight in zip(totals, weights, strict=False)]
        self._mirror.replace([self.grads[name] for name in names], narrowed)

    def update(self, updater: Updater, names: Sequence[str]) -> None:
        self._updates.update(updater, self.params, {name: self.grads[name] for name in names})

    def end_step(self) -> None:
        self._can_undo, self._results = False, ()
