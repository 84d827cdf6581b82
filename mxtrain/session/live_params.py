"""A Session's parameters as the user sees them."""

from __future__ import annotations

from typing import Any

import mxnet as mx

from mxtrain.arrays import ArrayLike
from mxtrain.errors import unknown_name
from mxtrain.params import assign, match
from mxtrain.runtime.modes import exclusive


class LiveParams(dict[str, mx.nd.NDArray]):
    """Assigning to a name writes into its array. Removing a name affects only this mapping."""

    def __setitem__(self, name: str, value: ArrayLike) -> None:
        self.update({name: value})

    @exclusive
    def update(self, *args: Any, **kwargs: Any) -> None:
        given = dict(*args, **kwargs)
        for name in given:
            if name not in self:
                raise unknown_name("parameter", name, self)
        values, report = match(given, {name: self[name].shape for name in given})
        report.require_all()
        assign(self, values)

    def __ior__(self, other: Any) -> LiveParams:  # type: ignore[override,misc]
        self.update(other)
        return self

    def __reduce__(self) -> tuple[type, tuple[dict[str, mx.nd.NDArray]]]:
        return dict, (dict(self),)  # A copy is a plain dict.

    def setdefault(self, name: str, default: object = None) -> mx.nd.NDArray:
        if name not in self:
            raise unknown_name("parameter", name, self)
        return self[name]
