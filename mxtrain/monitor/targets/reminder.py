"""The warning for a Monitor that is installed and never sampled."""

from __future__ import annotations

import logging

import mxnet as mx

logger = logging.getLogger("mxtrain.monitor")
_PATIENCE = 10  # Passes that don't train. A few are usual before the loop, to set shapes or take a baseline.


class Reminder:
    """Warns once if a Monitor's targets run and nobody calls its `tic` and `toc`, so that it measures nothing."""

    def __init__(self) -> None:
        self._passes = 0
        self._quiet = self._ticked = False
        self._hooks: dict[int, mx.gluon.utils.HookHandle] = {}

    def watch(self, block: mx.gluon.Block) -> None:
        """A block has no other hook between samples."""
        if not self._ticked and id(block) not in self._hooks:
            self._hooks[id(block)] = block.register_forward_pre_hook(self._before_block)

    def forget(self, block: object) -> None:
        if hook := self._hooks.pop(id(block), None):
            hook.detach()

    def _before_block(self, *_: object) -> None:
        self.note_pass(mx.autograd.is_recording())

    def note_pass(self, training: bool) -> None:
        if not self._ticked:
            self._passes += 1
            if training or self._passes >= _PATIENCE:
                self._warn("tic() and toc()")

    def note_tic(self) -> None:
        if self._ticked:
            self._warn("toc()")
        self._ticked = True
        while self._hooks:
            self._hooks.popitem()[1].detach()

    def note_toc(self) -> None:
        self._quiet = True

    def _warn(self, missing: str) -> None:
        if not self._quiet:
            self._quiet = True
            logger.warning(
                "A Monitor is installed, but records nothing without calls of its %s. Pass it to fit(monitor=...), "
                "or put each step inside `with monitor:`.",
                missing,
            )
