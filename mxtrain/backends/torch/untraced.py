"""The runner of a block that is not traced, on a card that PyTorch computes on."""

from __future__ import annotations

from collections.abc import Callable

from mxtrain.backends.autograd.runner import AutogradRunner
from mxtrain.backends.torch.arrays import device_of
from mxtrain.backends.torch.precision import for_forward, for_pass
from mxtrain.model.protocol import Batch, Outputs, Task


class UntracedRunner(AutogradRunner):
    """The context does the work. This adds only the Session's `precision`."""

    precision: str | None = None

    def launch(self, batch: Batch, task: Task) -> Callable[[], Outputs]:
        with for_pass(self.precision), for_forward(self.precision, device_of(self.context.device_id)):
            return super().launch(batch, task)
