"""NumPy formulas of the operators that have no parameters. Each takes the inputs, then the options by keyword."""

from __future__ import annotations

import math

import numpy as np

erf = np.vectorize(math.erf)


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


UNARY = {
    **{name: getattr(np, name) for name in ("abs", "exp", "log", "log1p", "negative", "reciprocal", "sqrt", "square")},
    **{"tanh": np.tanh, "erf": erf, "sigmoid": sigmoid, "zeros_like": np.zeros_like, "ones_like": np.ones_like},
    **dict.fromkeys(["_copy", "BlockGrad", "Cast"], np.copy),
    "relu": lambda x: np.maximum(x, 0),
    "softrelu": lambda x: np.logaddexp(0, x),
    "softsign": lambda x: x / (1 + abs(x)),
    "rsqrt": lambda x: x**-0.5,
    "hard_sigmoid": lambda x: np.clip(0.2 * x + 0.5, 0, 1),
    "_contrib_div_sqrt_dim": lambda x: x / math.sqrt(x.shape[-1]),
    "Flatten": lambda x: x.reshape(len(x), -1),
    "shape_array": lambda x: np.array(x.shape),
}
BINARY = {
    **{"add": np.add, "plus": np.add, "sub": np.subtract, "minus": np.subtract, "mul": np.multiply, "div": np.divide},
    **{"maximum": np.maximum, "minimum": np.minimum, "power": np.power, "hypot": np.hypot},
    **{"greater": np.greater, "lesser": np.less, "equal": np.equal},
    "rminus": lambda x, y: y - x,
    "rdiv": lambda x, y: y / x,
}


def _plain(function):
    return lambda *inputs, **_: function(*inputs)


def _with_scalar(function):
    return lambda x, scalar, **_: function(x, scalar)


def _reduction(function):
    def reduce(x, axis=(), keepdims=False, exclude=False, **_):
        axes = {int(index) % x.ndim for index in np.ravel(axis)}
        axes = set(range(x.ndim)) - axes if exclude or not axes else axes
        return function(x, axis=tuple(axes), keepdims=bool(keepdims))

    return reduce


def norm(x, ord=2, **options):
    return _reduction(np.sum)(abs(x) ** ord, **options) ** (1 / ord)


def reshape(x, shape, reverse=False, **_):
    step = -1 if reverse else 1
    old, codes, new = list(x.shape[::step]), list(np.ravel(shape)[::step]), []
    while codes:
        code = codes.pop(0)
        if code == -2:
            new, old = new + old, []
        elif code == -3:
            new.append(old.pop(0) * old.pop(0))
        elif code == -4:
            size, parts = old.pop(0), [codes.pop(0), codes.pop(0)]
            new += [size // max(parts) if part == -1 else part for part in parts]
        else:
            size = old.pop(0) if old else None
            new.append(code or size)
    return x.reshape(new[::step])


def dot(x, y, transpose_a=False, transpose_b=False, **_):
    return np.tensordot(x.T if transpose_a else x, y.T if transpose_b else y, 1)


def batch_dot(x, y, transpose_a=False, transpose_b=False, **_):
    return (x.swapaxes(-1, -2) if transpose_a else x) @ (y.swapaxes(-1, -2) if transpose_b else y)


def pick(x, index, axis=-1, keepdims=False, mode="clip", **_):
    index = np.take(np.arange(x.shape[axis]), index.astype(int), mode=mode)
    picked = np.take_along_axis(x, np.expand_dims(index, axis), axis)
    return picked if keepdims else picked.squeeze(axis)


def split(x, num_outputs, axis=1, squeeze_axis=False, **_):
    return [part.squeeze(axis) if squeeze_axis else part for part in np.split(x, num_outputs, axis)]


def slice_like(x, like, axes=(), **_):
    return x[tuple(slice(like.shape[axis] if not axes or axis in axes else None) for axis in range(x.ndim))]


def broadcast_axis(x, axis, size, **_):
    sizes = dict(zip(np.ravel(axis), np.ravel(size)))
    return np.broadcast_to(x, [sizes.get(index, old) for index, old in enumerate(x.shape)])


def depth_to_space(x, block_size, **_):
    rows, _, height, width = x.shape
    blocks = x.reshape(rows, block_size, block_size, -1, height, width).transpose(0, 3, 4, 1, 5, 2)
    return blocks.reshape(rows, -1, height * block_size, width * block_size)


def space_to_depth(x, block_size, **_):
    rows, channels, height, width = x.shape
    blocks = x.reshape(rows, channels, -1, block_size, width // block_size, block_size).transpose(0, 3, 5, 1, 2, 4)
    return blocks.reshape(rows, -1, height // block_size, width // block_size)


def sort(x, axis=-1, is_ascend=True, **_):
    return np.sort(x, axis) if is_ascend else -np.sort(-x, axis)


def smooth_l1(x, scalar, **_):
    return np.where(abs(x) < scalar**-2, (scalar * x) ** 2 / 2, abs(x) - 0.5 / scalar**2)


def sequence_mask(x, lengths=None, axis=0, value=0, **_):
    masked = np.moveaxis(x.copy(), axis, 0)
    for row, length in enumerate(() if lengths is None else lengths):
        masked[int(length) :, row] = value
    return np.moveaxis(masked, 0, axis)


def sequence_last(x, lengths=None, axis=0, **_):
    x = np.moveaxis(x, axis, 0)
    return x[-1] if lengths is None else x[lengths.astype(int) - 1, np.arange(len(lengths))]


def sequence_reverse(x, lengths=None, **_):
    result = x.copy()
    for row, length in enumerate([len(x)] * x.shape[1] if lengths is None else lengths.astype(int)):
        result[:length, row] = x[:length, row][::-1]
    return result


FORMULAS = {
    **{name: _plain(function) for name, function in UNARY.items()},
    **{prefix + name: _plain(BINARY[name]) for name in BINARY for prefix in ("_", "elemwise_", "broadcast_")},
    **{f"_{name}_scalar": _with_scalar(function) for name, function in BINARY.items()},
    **{name: _reduction(getattr(np, name)) for name in ("sum", "mean", "max", "min", "prod", "nansum", "nanprod")},
    **{function.__name__: function for function in (norm, dot, batch_dot, pick, slice_like, broadcast_axis)},
    **{function.__name__: function for function in (depth_to_space, space_to_depth, sort, smooth_l1)},
    "Activation": lambda x, act_type, **_: UNARY[act_type](x),
    "Concat": lambda *parts, dim=1, **_: np.concatenate(parts, dim),
    "Reshape": reshape,
    "SequenceLast": sequence_last,
    "SequenceMask": sequence_mask,
    "SequenceReverse": sequence_reverse,
    "SliceChannel": split,
    "SwapAxis": lambda x, dim1=0, dim2=0, **_: x.swapaxes(dim1, dim2),
    "_arange": lambda start, stop, step, repeat, **_: np.arange(start, stop, step).repeat(repeat),
    "_full": lambda shape, value, **_: np.full(shape, value),
    "_rnn_param_concat": lambda *parts, **_: np.concatenate(parts),
    "_zeros": lambda shape, **_: np.zeros([size or 1 for size in np.ravel(shape)]),  # An open size broadcasts.
    "add_n": lambda *terms, **_: sum(terms),
    "argmax": lambda x, axis, **_: x.argmax(axis),
    "argsort": lambda x, axis=-1, is_ascend=True, **_: np.argsort(x if is_ascend else -x, axis),
    "broadcast_like": lambda x, like, **_: np.broadcast_to(x, like.shape),
    "broadcast_to": lambda x, shape, **_: np.broadcast_to(x, [new or old for new, old in zip(shape, x.shape)]),
    "clip": lambda x, a_min, a_max, **_: np.clip(x, a_min, a_max),
    "expand_dims": lambda x, axis, **_: np.expand_dims(x, axis),
    "gather_nd": lambda x, index, **_: x[tuple(index.astype(int))],
    "one_hot": lambda index, depth, **_: np.eye(depth)[index.astype(int)],
    "repeat": lambda x, repeats, axis=None, **_: np.repeat(x, repeats, axis),
    "reshape_like": lambda x, like, **_: x.reshape(like.shape),
    "reverse": lambda x, axis, **_: np.flip(x, axis),
    "slice": lambda x, begin, end, step=(), **_: x[tuple(map(slice, begin, end, step or [1] * len(end)))],
    "slice_axis": lambda x, axis, begin, end=None, **_: x.take(range(x.shape[axis])[begin:end], axis),
    "squeeze": lambda x, axis=None, **_: x.squeeze(axis),
    "stack": lambda *parts, axis=0, **_: np.stack(parts, axis),
    "take": lambda x, index, axis=0, mode="clip", **_: x.take(index.astype(int), axis, mode=mode),
    "tile": lambda x, reps, **_: np.tile(x, reps),
    "topk": lambda x, k, axis=-1, is_ascend=False, **_: sort(x, axis, is_ascend).take(range(k), axis),
    "transpose": lambda x, axes=(), **_: x.transpose(axes or None),
    "where": lambda condition, x, y, **_: np.where(condition.T, x.T, y.T).T,
}
