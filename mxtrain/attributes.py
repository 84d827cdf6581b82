"""The attributes of a user's object, such as a metric or an optimizer, as JSON values and arrays. This is no pickle:
a saved object is written back into the one that the user's code has made.
"""

from __future__ import annotations

import collections
import contextlib
import hashlib
import json
import random
import re
import types
from collections.abc import Collection, Mapping
from typing import Any

import attrs
import mxnet as mx
import numpy as np

from mxtrain.errors import FormatError, InputError, listed
from mxtrain.runtime.private import DTYPES

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_SEQUENCES: dict[str, type] = {"$tuple": tuple, "$set": set, "$deque": collections.deque}
_MAPPINGS: dict[str, type] = {"Counter": collections.Counter, "OrderedDict": collections.OrderedDict}
_FACTORIES: dict[str, type] = {kind.__name__: kind for kind in (int, float, list, set, dict)}
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
_INLINE = 64  # An array of up to this many values goes into the JSON.
_DEEPEST = 40
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8  # Flags of a class. One that is written in Python has only the first.
_REFERENCES = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.MethodType)
_SERVICES = re.compile(
    r"(logging|threading|_thread|multiprocessing|concurrent|tqdm|h5py|mxtrain\.(session|monitor|data\.dataset))\b"
    r"|mxnet\.(context|symbol|executor|module|recordio|gluon\.(block|parameter|trainer))"
)


class UnsavableError(Exception):
    """A value holds more than numbers, text, arrays, random generators and containers of those."""


def is_reference(value: object) -> bool:
    """Whether a value is something that an object uses, such as a function, a lock or a net, and not its own state."""
    return isinstance(value, _REFERENCES) or any(_SERVICES.match(str(kind.__module__)) for kind in type(value).__mro__)


def attributes_of(value: object) -> dict[str, Any] | None:
    """The attributes of an object whose whole state they are. None for one that keeps state in C."""
    kinds = [kind for kind in type(value).__mro__ if kind not in (object, types.SimpleNamespace)]
    if any(kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE for kind in kinds):
        return None
    slots = [
        name for kind in kinds for name, slot in vars(kind).items() if isinstance(slot, types.MemberDescriptorType)
    ]
    found = {name: getattr(value, name) for name in slots if hasattr(value, name)} | getattr(value, "__dict__", {})
    return {name: item for name, item in found.items() if not name.startswith("_mxtrain")}


def _fingerprint(value: object, depth: int = 4) -> str:
    """Text that changes with an object that can't be saved, as far as its pickling protocol shows its state."""
    if isinstance(value, np.ndarray):
        return hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, list | tuple | dict):
        return str([_fingerprint(item, depth) for item in (value.items() if isinstance(value, dict) else value)])
    if depth and not isinstance(value, str | bytes | int | float | None) and not is_reference(value):
        with contextlib.suppress(Exception):
            return _fingerprint(value.__reduce_ex__(2)[:3], depth - 1)
    return re.sub(r"0x[0-9a-f]+", "", repr(value))


@attrs.define
class Codec:
    """Turns values into JSON and back. The larger arrays among them are in `arrays`.

    A plain JSON object holds an object's attributes. One whose keys start with "$" stands for another kind of value.
    """

    arrays: dict[str, np.ndarray] = attrs.field(factory=dict)
    # By path, what the user's code must make again, since the JSON doesn't say how: its class, or its fingerprint
    needed: dict[str, str] = attrs.field(factory=dict)
    left_out: list[object] = attrs.field(factory=list)  # By `encode`
    missing: bool = False  # Whether `decode` has found nothing in the place of a value that was left out
    context: mx.Context | None = None  # For a decoded NDArray that replaces none

    def encode(self, value: Any, path: str = "", outer: tuple[object, ...] = ()) -> Any:
        if isinstance(value, np.ndarray | np.generic | mx.nd.NDArray) and np.dtype(value.dtype).kind in "biuf":
            return self._encode_array(value)
        if isinstance(value, int | float | str | None):
            return value
        if is_reference(value) or any(value is item for item in outer):
            self.left_out.append(value)
            return {"$unsaved": True}
        inside = (*outer, value)
        if len(inside) < _DEEPEST:
            if isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom):
                return self._encode_generator(value)
            if isinstance(value, dict):
                return self._encode_mapping(value, path, inside)
            if isinstance(value, (list, *_SEQUENCES.values())):
                return self._encode_sequence(value, path, inside)
            if not hasattr(value, "denominator") and (found := attributes_of(value)) is not None:
                self.needed[path] = type(value).__name__
                return {name: self.encode(item, f"{path}.{name}", inside) for name, item in found.items()}
        self.needed[path] = _fingerprint(value)
        self.left_out.append(value)
        return {"$unsaved": True}

    def ndarrays(self) -> dict[str, mx.nd.NDArray]:
        """`arrays`, with the integer types that MXNet lacks widened."""
        widened = {
            key: array if array.dtype in DTYPES else array.astype(np.int64) for key, array in self.arrays.items()
        }
        return {key: mx.nd.array(array, mx.cpu(), array.dtype) for key, array in widened.items()}

    def _encode_array(self, value: np.ndarray | np.generic | mx.nd.NDArray) -> dict[str, object]:
        array = value.asnumpy() if isinstance(value, mx.nd.NDArray) else np.array(value)
        content = array.ravel().tolist() if array.size <= _INLINE else str(len(self.arrays))
        if isinstance(content, str):
            self.arrays[content] = array
        kind = "scalar" if isinstance(value, np.generic) else "numpy"
        if isinstance(value, mx.nd.NDArray):
            kind = "mx.np" if isinstance(value, mx.np.ndarray) else "mx.nd"
        storage = getattr(value, "stype", "default")
        sparse = {} if storage == "default" else {"$storage": storage}
        return {"$array": content, "$dtype": array.dtype.name, "$shape": array.shape, "$kind": kind, **sparse}

    def _encode_generator(self, value: random.Random | np.random.RandomState | np.random.Generator) -> dict[str, Any]:
        if isinstance(value, random.Random):
            return {"$random": "Random", "$state": self.encode(value.getstate())}
        if isinstance(value, np.random.RandomState):
            return {"$random": "RandomState", "$state": self.encode(value.get_state(legacy=False))}
        return {"$random": "Generator", "$state": self.encode(value.bit_generator.state)}

    def _encode_mapping(self, value: dict[Any, Any], path: str, outer: tuple[object, ...]) -> dict[str, Any]:
        factory = getattr(value, "default_factory", None)
        kind = factory.__name__ if factory is not None and factory in _FACTORIES.values() else type(value).__name__
        if type(value) is not dict and kind not in _MAPPINGS | _FACTORIES:
            self.needed[path] = kind
        pairs = []
        for key, item in value.items():
            place, before = f"{path}[{key!r}]", len(self.needed)
            pairs.append([self.encode(key, f"{place} (the key)", outer), self.encode(item, place, outer)])
            if factory is not None and self.needed.get(place) == type(item).__name__:  # The factory makes it.
                for made in list(self.needed)[before:]:
                    if self.needed[made].isidentifier():
                        del self.needed[made]
        return {"$dict": pairs} if type(value) is dict else {"$dict": pairs, "$kind": kind}

    def _encode_sequence(self, value: Any, path: str, outer: tuple[object, ...]) -> Any:
        if type(value) not in (list, *_SEQUENCES.values()):
            self.needed[path] = type(value).__name__
        kinds = set(map(type, value))
        items: object
        if len(value) > _INLINE and kinds in ({int}, {float}) and (array := np.array(list(value))).dtype.kind in "if":
            items = self._encode_array(array) | {"$kind": "list"}
        else:
            items = [self.encode(item, f"{path}[{index}]", outer) for index, item in enumerate(value)]
        return next(({tag: items} for tag, kind in _SEQUENCES.items() if isinstance(value, kind)), items)

    def decode(self, saved: Any, own: Any = None) -> Any:
        """`own` is what the user's object now has in that place. An object, a generator or a dict is changed itself."""
        if isinstance(saved, list) and isinstance(own, np.ndarray):  # As version 1 wrote a metric's array at first
            return np.array(saved, own.dtype)
        if isinstance(saved, list):
            owns = dict(enumerate(own)) if isinstance(own, list | tuple | collections.deque) else {}
            return [self.decode(item, owns.get(index)) for index, item in enumerate(saved)]
        if not isinstance(saved, dict):
            return saved
        if "$unsaved" in saved:
            self.missing |= own is None or (isinstance(own, list | dict | set | collections.deque) and not own)
            return own
        if "$array" in saved:
            return self._decode_array(saved, own)
        if "$random" in saved:
            return _set_generator(saved["$random"], self.decode(saved["$state"]), own)
        if "$dict" in saved:
            return self._decode_mapping(saved, own)
        for tag, kind in _SEQUENCES.items():
            if tag in saved:
                items = self.decode(saved[tag], own if isinstance(own, kind) else None)
                if isinstance(own, collections.deque):
                    return collections.deque(items, own.maxlen)
                return getattr(own, "_make", kind)(items)  # A namedtuple has `_make`.
        if own is None:
            self.missing = True
        else:
            self.assign(own, saved)
        return own

    def assign(self, holder: object, saved: Mapping[str, Any]) -> None:
        """Set these attributes of an object."""
        for name, item in saved.items():
            own = getattr(holder, name, None)
            if (value := self.decode(item, own)) is not own or (item is None and not hasattr(holder, name)):
                object.__setattr__(holder, name, value)

    def _decode_mapping(self, saved: Mapping[str, Any], own: object) -> dict[Any, Any]:
        kind = saved.get("$kind", "dict")
        if not isinstance(own, dict):
            own = collections.defaultdict(_FACTORIES[kind]) if kind in _FACTORIES else _MAPPINGS.get(kind, dict)()
        assert isinstance(own, dict)
        result = {}
        for saved_key, item in saved["$dict"]:
            key = self.decode(saved_key)
            with contextlib.suppress(KeyError):
                own[key]  # A defaultdict makes its own kind of entry.
            result[key] = self.decode(item, own.get(key))
        own.clear()
        for key, item in result.items():  # A Counter's `update` would add.
            own[key] = item
        return own

    def _decode_array(self, saved: Mapping[str, Any], own: object) -> object:
        content, kind = saved["$array"], saved["$kind"]
        if isinstance(content, str) and content not in self.arrays:
            raise FormatError(f"The checkpoint refers to an array, {content}, which it doesn't hold.")
        array = np.array(self.arrays[content] if isinstance(content, str) else content, saved["$dtype"])
        array = array.reshape(saved["$shape"])
        if kind in ("mx.nd", "mx.np"):
            make = mx.nd.array if kind == "mx.nd" else mx.np.array
            made = make(array, ctx=own.ctx if isinstance(own, mx.nd.NDArray) else self.context, dtype=array.dtype)
            return made.tostype(saved["$storage"]) if "$storage" in saved else made
        if kind == "list":
            return array.tolist()
        return array[()] if kind == "scalar" else array


def _set_generator(kind: str, state: Any, own: Any) -> object:
    if kind == "Random":
        own = own if isinstance(own, random.Random) else random.Random()
        own.setstate(state)
        return own
    if state["bit_generator"] not in _BIT_GENERATORS and not isinstance(own, GENERATORS):
        raise FormatError(f"NumPy has no generator named {state['bit_generator']!r}.")
    if kind == "RandomState":
        if not isinstance(own, np.random.RandomState):
            own = np.random.RandomState(getattr(np.random, state["bit_generator"])())
        own.set_state(state)
        return own
    if not isinstance(own, np.random.Generator):
        own = np.random.Generator(getattr(np.random, state["bit_generator"])())
    own.bit_generator.state = state
    return own


def plain_copy(value: object) -> Any:
    """A copy, as it would come out of a checkpoint. Raises UnsavableError if it wouldn't come out whole."""
    codec = Codec()
    encoded = codec.encode(value)
    if codec.needed or codec.left_out:
        raise UnsavableError
    return codec.decode(encoded)


def digest_of(value: object, holder: object = None) -> tuple[str, dict[str, str]]:
    """A hash of all that can be saved of a value, and the `Codec.needed` of the rest. It leaves out `holder`."""
    codec = Codec()
    digest = hashlib.sha256(json.dumps(codec.encode(value, outer=(holder,))).encode())
    for array in codec.arrays.values():
        digest.update(array.tobytes())
    return digest.hexdigest(), codec.needed


class Changes:
    """The attributes that an object changes from now on. The others are settings, from the user's code."""

    def __init__(self, holder: object, ignored: Collection[str] = ()) -> None:
        self.holder, self._ignored = holder, ignored
        self._at_start = {name: digest_of(value, holder) for name, value in self._attributes().items()}

    def _attributes(self) -> dict[str, Any]:
        found = attributes_of(self.holder) or getattr(self.holder, "__dict__", {})
        return {name: value for name, value in found.items() if name not in self._ignored}

    def dump(self, codec: Codec, also: type | tuple[type, ...] = ()) -> dict[str, Any]:
        """The changed attributes, and those of the types `also`, for `Codec.assign`.

        Raises InputError for one that could not come back.
        """
        changed, unsavable = {}, []
        for name, value in self._attributes().items():
            digest, needed = digest_of(value, self.holder)
            first_digest, made = self._at_start.get(name, ("", {}))
            unsavable += [name + path for path, what in needed.items() if made.get(path) != what]
            if digest != first_digest or isinstance(value, (also, *GENERATORS)):
                changed[name] = codec.encode(value, outer=(self.holder,))
        if unsavable:
            raise InputError(
                f"A checkpoint can't hold what {type(self.holder).__name__} keeps in {listed(unsavable, 3)}, so the "
                "run could not be resumed. Keep such state as numbers, text and arrays: alone, in lists and dicts, or "
                "in Python objects that exist before the first batch."
            )
        return changed
