"""MXNet's process-wide and per-thread state: one caller at a time, NumPy mode, and the random generators."""

from __future__ import annotations

import contextlib
import functools
import random
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, ParamSpec, TypeAlias, TypeVar

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# MXNet has one engine for the process, and threads that push work to it at once can deadlock.
_ENGINE = threading.RLock()
RandomState: TypeAlias = Mapping[str, Any]


class NumpyMode(NamedTuple):
    """The two switches that `npx.set_np()` turns on for the calling thread."""

    shapes: bool = False
    arrays: bool = False

    @classmethod
    def current(cls) -> NumpyMode:
        return cls(mx.util.is_np_shape(), mx.util.is_np_array())

    def entered(self) -> contextlib.AbstractContextManager[object]:
        """Put this mode in force for a `with` block."""
        if self == self.current():
            return contextlib.nullcontext()
        stack = contextlib.ExitStack()
        stack.enter_context(mx.util.np_array(False))  # MXNet refuses its arrays without its shapes.
        stack.enter_context(mx.util.np_shape(self.shapes))
        stack.enter_context(mx.util.np_array(self.arrays))
        return stack


CLASSIC = NumpyMode()


def plain(array: NDArray) -> NDArray:
    """The same memory as an `mx.nd` array of the same shape."""
    return array.as_nd_ndarray() if isinstance(array, mx.np.ndarray) else array


def classic(array: NDArray) -> NDArray:
    """Like `plain`, but it works outside NumPy mode too, where a single number has the shape (1,)."""
    if not isinstance(array, mx.np.ndarray) and array.ndim:
        return array
    with mx.util.np_shape(True):
        view = array.as_nd_ndarray()
        return view if view.shape else view.reshape((1,))


def like(own: NDArray, array: NDArray) -> NDArray:
    """A classic array's memory as the kind of array that `own` is."""
    if not isinstance(own, mx.np.ndarray):
        return array
    with mx.util.np_shape(True):
        view = array.as_np_ndarray()
        return view if own.shape else view.reshape_view(())


def in_custom_operator() -> bool:
    """Whether MXNet has called this code back on a thread of its own, for a CustomOp or an autograd.Function."""
    if not threading.current_thread().name.startswith("Dummy-"):  # Python's name for a thread that it didn't start
        return False
    modules = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe())}
    return not modules.isdisjoint({"mxnet.operator", "mxnet.autograd"})


@contextlib.contextmanager
def exclusively() -> Iterator[None]:
    """Hold the process's lock and leave NumPy mode, which mxtrain's own code doesn't support."""
    with _ENGINE, CLASSIC.entered():
        yield


def exclusive(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Run a function `exclusively`."""

    @functools.wraps(function)
    def guarded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with exclusively():
            return function(*args, **kwargs)

    return guarded


class Seed:
    """Makes MXNet's random operators a function of some numbers, from `apply()` to the end of a `with` block.

    Seeding takes over a millisecond, so it waits until a random operator needs it. The generator's state can't be
    saved. Instead, one number is drawn from it beforehand and seeds it afterwards, so the user's own seed still
    decides the user's numbers.
    """

    def __init__(self, *numbers: int) -> None:
        self._numbers = numbers
        self._users_seed: int | None = None
        self._applied = False

    @property
    def value(self) -> int:
        return int(np.random.SeedSequence(self._numbers).generate_state(1)[0] >> 1)

    def apply(self) -> None:
        if self._applied:
            return
        self._applied = True
        if self._users_seed is None:
            with CLASSIC.entered(), mx.autograd.pause():
                self._users_seed = int(mx.nd.random.randint(0, 2**31 - 1, ctx=mx.cpu()).asscalar())
        mx.random.seed(self.value)

    def rewind(self) -> None:
        """Make the next `apply()` start the same numbers again."""
        self._applied = False

    def __enter__(self) -> Seed:
        return self

    def __exit__(self, *_: object) -> None:
        if self._users_seed is not None:
            mx.random.seed(self._users_seed)


@contextlib.contextmanager
def seeded(number: int) -> Iterator[None]:
    """Make initializers a function of `number`. The user gets the generators of NumPy and Python back as they were."""
    state, pythons = np.random.get_state(), random.getstate()
    np.random.seed(number % 2**32)
    try:
        with Seed(number) as seed:
            seed.apply()
            yield
    finally:
        np.random.set_state(state)
        random.setstate(pythons)


def random_state(*, with_mxnet: bool = False) -> RandomState:
    """The global generators of NumPy, Python and PyTorch, which augmentation and iterators draw from, as JSON values.

    MXNet's state can't be read. `with_mxnet` therefore seeds it with a number drawn from itself, and keeps that seed.
    """
    _, keys, *rest = np.random.get_state()
    state: dict[str, object] = {"numpy": [np.asarray(keys).tolist(), *rest], "python": random.getstate()}
    if torch := sys.modules.get("torch"):  # Its DataLoader shuffles with this one.
        state["torch"] = torch.get_rng_state().numpy().tobytes().hex()
    if with_mxnet:
        state["mxnet"] = seed = int(mx.nd.random.randint(0, 2**31 - 1, (1,), ctx=mx.cpu()).asnumpy()[0])
        mx.random.seed(seed)
    return state


def set_random_state(state: RandomState) -> None:
    keys, position, has_gauss, cached = state["numpy"]
    np.random.set_state(("MT19937", np.array(keys, np.uint32), position, has_gauss, cached))
    version, internal, gauss = state["python"]
    random.setstate((version, tuple(internal), gauss))
    if "torch" in state and (torch := sys.modules.get("torch")):
        torch.set_rng_state(torch.frombuffer(bytearray.fromhex(state["torch"]), dtype=torch.uint8))
    if "mxnet" in state:
        mx.random.seed(state["mxnet"])
