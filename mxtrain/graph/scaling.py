"""How a pass scales its gradients."""

from __future__ import annotations

import attrs


@attrs.frozen(cache_hash=True)
class Scaling:
    """A step follows the batch's mean loss, unless the optimizer has an explicit `rescale_grad`.

    With one, the gradients are MXNet's own, added up over devices and workers as Module and Trainer do.
    """

    rescaled: bool = False
    share: float = 1.0  # The factor on this device's gradients, with which the devices' add up to the batch's
    only: tuple[int, ...] | None = None  # The indices of the loss's terms to differentiate, if not all

    @property
    def gluon_normalization(self) -> str:
        """The `normalization` of the MakeLoss that stands for a Gluon loss."""
        return "null" if self.rescaled else "batch"

    def includes(self, term: int) -> bool:
        return self.only is None or term in self.only

    def of_loss(self, count: float) -> float:
        """The factor that turns MXNet's gradient of a sum of `count` losses into that of their mean."""
        return 1.0 if self.rescaled else self.share / count
