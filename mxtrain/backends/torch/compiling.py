"""`Session(compile=True)`: a pass's forward, loss and backward as one graph for `torch.compile`.

The pass is first traced into PyTorch's own operators, so the compiler meets none of our Python and has no reason to
break the graph. The optimizer stays outside, so a schedule compiles nothing anew.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mxtrain.backends.torch import precision
from mxtrain.backends.torch.bounds import Faults
from mxtrain.backends.torch.plan import TorchPlan
from mxtrain.errors import MXTrainError

logger = logging.getLogger(__name__)

Tensors = Sequence[Tensor]


class CompiledPass:
    """For the shapes of one plan. It writes the gradients into the tensors that it is given."""

    def __init__(self, plan: TorchPlan, precision: str | None, device: torch.device) -> None:
        self._plan, self._precision, self._device = plan, precision, device
        self._messages: list[str] = []  # Of the faults, whose flags follow the results
        self._compiled: Callable[..., list[Tensor]] | None = None
        self._is_traced = False

    def is_possible(self, params: Tensors, fed: Tensors, grads: Tensors) -> bool:
        """Trace the pass, the first time. One that needs the host's help is left as it is."""
        if not self._is_traced:
            self._compiled, self._is_traced = self._trace(params, fed, grads), True
        return self._compiled is not None

    def _whole_pass(self, params: Tensors, fed: Tensors, grads: Tensors) -> list[Tensor]:
        plan, faults = self._plan, Faults()
        with precision.for_forward(self._precision, self._device):
            results, leaves = plan.forward([*params, *fed], faults)
        pairs = zip(plan.backward(results, leaves), leaves, strict=True)
        found = [torch.zeros_like(leaf) if gradient is None else gradient for gradient, leaf in pairs]
        for target, gradient in zip(grads, found, strict=False):
            target.copy_(gradient)
        self._messages = [message for _, message in faults]
        return [tensor.detach() for tensor in (*plan.slots(results), *found[len(grads) :], *(f for f, _ in faults))]

    def _trace(self, params: Tensors, fed: Tensors, grads: Tensors) -> Callable[..., list[Tensor]] | None:
        from torch.fx.experimental.proxy_tensor import make_fx

        if self._plan.calls_mxnet:
            logger.warning("A pass runs uncompiled, since it has a CustomOp or an operator that MXNet computes.")
            return None
        if any(node.op == "RNN" for node in self._plan.objective.graph.nodes()):
            logger.warning("A pass runs uncompiled, since torch.compile takes no fused RNN.")
            return None
        try:
            trace = make_fx(lambda *lists: self._whole_pass(*lists), tracing_mode="fake", _allow_non_fake_inputs=True)
            graph = trace(params, fed, grads)
        except (MXTrainError, RuntimeError) as error:
            logger.warning("A pass runs uncompiled, since it can't be traced without its values. %s", error)
            return None
        if self._device.type != "cuda":
            return torch.compile(graph, fullgraph=True, dynamic=False)
        for tensor in (*params, *grads):  # A CUDA graph then uses them where they are.
            torch._dynamo.mark_static_address(tensor)
        return torch.compile(graph, fullgraph=True, dynamic=False, mode="reduce-overhead")

    def __call__(self, params: Tensors, fed: Tensors, grads: Tensors) -> tuple[list[Tensor], Faults]:
        """The Objective's slots and then its probes, which the next call may overwrite."""
        assert self._compiled is not None
        torch.compiler.cudagraph_mark_step_begin()
        try:
            with torch.no_grad():
                results = self._compiled(params, fed, grads)
        except torch._dynamo.exc.TorchDynamoException as error:
            needed = "a C compiler and Triton" if self._device.type == "cuda" else "a C++ compiler, such as g++"
            cause = str(error).strip().partition("\n")[0]
            raise MXTrainError(f"PyTorch failed to compile a pass, for which it needs {needed}: {cause}") from error
        count = len(results) - len(self._messages)
        return list(results[:count]), list(zip(results[count:], self._messages, strict=True))
