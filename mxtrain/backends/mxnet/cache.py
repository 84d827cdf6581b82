"""One context's plans: built on demand, bounded in number, and sharing their working memory."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable

import attrs
import mxnet as mx

from mxtrain.backends.mxnet.plan import Device, Plan
from mxtrain.graph.objective import Request
from mxtrain.runtime.cpu import release_memory
from mxtrain.runtime.devices import SavedBytes

CACHE_SIZE = 32
CACHE_BYTES = 256 << 20  # Fewer are kept, but at least four, if what they can't share takes more than this
FUSED_CACHE_SIZE = 4  # Each of those holds a copy of the weights.


@attrs.define
class _Pool:
    """An executor whose memory others borrow. It grows by whatever a borrower can't find in it, and never shrinks."""

    lender: mx.executor.Executor
    size: int  # Of the lender's inputs
    borrowers: list[Request] = attrs.field(factory=list)

    def serves(self, size: int) -> bool:
        return size <= self.size and len(self.borrowers) <= 8 * CACHE_SIZE


class Cache:
    def __init__(self, device: Device) -> None:
        self.device = device
        self._plans: OrderedDict[Request, Plan] = OrderedDict()
        self._pools: dict[bool, _Pool] = {}  # One for training, and one for inference that doesn't fit into that
        self._weights: SavedBytes | None = None  # What the fused plans were built from

    def clear(self) -> None:
        self._plans.clear()
        self._pools.clear()

    def plan(self, request: Request) -> Plan:
        plan = self._plans.get(request) or self._build(request)
        if plan.fused and not self._weights_unchanged():
            stale = request in self._plans
            self._drop(lambda _, other: other.fused)
            plan = self._build(request) if stale else plan
        self._plans[request] = plan
        self._plans.move_to_end(request)
        return plan

    def _drop(self, unwanted: Callable[[Request, Plan], bool]) -> None:
        self._plans = OrderedDict(pair for pair in self._plans.items() if not unwanted(*pair))

    def _build(self, request: Request) -> Plan:
        size, training = sum(math.prod(shape) for _, shape in request.shapes), request.mode == "train"
        usable = [self._pools[kind] for kind in (True, training) if kind in self._pools]
        pool = next((pool for pool in usable if pool.serves(size)), None)
        plan = Plan(self.device, request, pool.lender if pool else None)
        if pool is None:
            if old := self._pools.get(training):
                self._drop(lambda key, _: key in old.borrowers)
            pool = self._pools[training] = _Pool(plan.executor, size)
        pool.borrowers.append(request)

        fused = [key for key, other in self._plans.items() if other.fused]
        if plan.fused and len(fused) >= FUSED_CACHE_SIZE:
            del self._plans[fused[0]]
        while len(self._plans) >= CACHE_SIZE or (
            len(self._plans) > 3 and sum(kept.unshared_bytes for kept in (plan, *self._plans.values())) > CACHE_BYTES
        ):
            self._plans.popitem(last=False)
            release_memory()
        return plan

    def _weights_unchanged(self) -> bool:
        if self._weights and self._weights.is_current():
            return True
        self._weights = None  # Frees the old copy before the new one is made
        self._weights = SavedBytes(self.device.params.values())
        return False
