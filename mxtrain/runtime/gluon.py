"""What Gluon's blocks, Parameters and Trainers keep private."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, Parameter

from mxtrain.errors import InputError
from mxtrain.runtime.private import DTYPES, location


def descendants(roots: Iterable[object]) -> list[Block]:
    """The blocks among `roots` and all blocks below them, each once."""
    found: dict[Block, None] = {}
    pending = [root for root in roots if isinstance(root, Block)]
    while pending:
        block = pending.pop(0)
        if block not in found:
            found[block] = None
            pending[:0] = block._children.values()
    return list(found)


def class_axis(loss: object) -> int | None:
    """The axis on which a loss, or the losses inside it, have been told that the classes are."""
    losses = [block for block in descendants([loss]) if isinstance(block, mx.gluon.loss.Loss)]
    axes = {block._axis for block in losses if isinstance(getattr(block, "_axis", None), int)}
    return axes.pop() if len(axes) == 1 else None


def attribute_parameters(roots: Iterable[Block]) -> list[Parameter]:
    """The Parameters that are attributes of these blocks or of any below them."""
    return [parameter for block in descendants(roots) for parameter in block._reg_params.values()]


def outside_graphs(roots: Iterable[object]) -> list[Block]:
    """Those `descendants` that Gluon calls on every batch: the ones that are not inside a hybridized block."""
    found = [root for root in roots if isinstance(root, Block)]
    for block in found:
        if not getattr(block, "_active", False):
            found += [child for child in block._children.values() if child not in found]
    return found


def has_hooks(block: Block) -> bool:
    return bool(block._forward_hooks or block._forward_pre_hooks or getattr(block, "_callback", None))


def structure(roots: Iterable[object]) -> list[dict[str, object]]:
    """The live dicts that say which children and Parameters these blocks, and all below them, have."""
    return [part for block in descendants(roots) for part in (block._children, block._params._params)]


def settings(parameters: Iterable[Parameter]) -> list[tuple[str, float, float]]:
    return [(parameter._grad_req, parameter.lr_mult, parameter.wd_mult) for parameter in parameters]


def ready_variable(parameter: Parameter) -> None:
    """Make the Symbol that a Parameter is traced as. One made earlier has the dtype from before any cast()."""
    if np.dtype(parameter.dtype) in DTYPES:
        parameter.var()._set_attr(__dtype__=str(DTYPES.index(np.dtype(parameter.dtype))))


@contextlib.contextmanager
def restored_on_error(parameters: Iterable[Parameter]) -> Iterator[None]:
    """If a `with` block raises, take back the shapes and first values that it has given to Parameters."""
    saved = [(vars(parameter), dict(vars(parameter))) for parameter in parameters]
    try:
        yield
    except BaseException:
        for live, fields in saved:
            fields["_var"] = live["_var"]  # It can be made only once if its initializer is a Constant of an array.
            live.clear()
            live.update(fields)
        raise


def structural_parameters(block: Block) -> dict[str, Parameter]:
    """A block's Parameters under the keys that `save_parameters` writes."""
    return block._collect_params_with_prefix()


def structural_names(block: Block) -> dict[str, str]:
    """For each key that `save_parameters` writes, such as "features.0.weight", the Parameter's name."""
    return {path: parameter.name for path, parameter in structural_parameters(block).items()}


def automatic_stems(block: Block) -> set[str]:
    """The words that Gluon puts a counter on to name the block and its children."""
    stems: set[str] = set()
    block.apply(lambda child: stems.update(re.findall("[a-z]+", child._alias())))
    return stems


def symbol_of(block: mx.gluon.SymbolBlock) -> mx.sym.Symbol:
    return block._cached_graph[1]


def activation_type(block: Block) -> str | None:
    return getattr(block, "_act_type", None)


def first_array(parameter: Parameter) -> mx.nd.NDArray | None:
    """A Parameter's value on its first device, whatever its storage type. None until it is initialised."""
    return parameter._data[0] if parameter._data else None


def is_differentiable(parameter: Parameter) -> bool:
    """False for running statistics and constants, true for weights, frozen or not."""
    return parameter._differentiable and not isinstance(parameter, mx.gluon.Constant)


def whole_value(parameter: Parameter) -> mx.nd.NDArray | None:
    """A Parameter's own array, if it has one yet. A Trainer keeps the rows of a sparse one, so they are fetched."""
    if parameter._data is None:
        return None
    value, trainer = parameter._data[0], parameter._trainer
    if parameter._stype == "row_sparse" and trainer and trainer._kv_initialized:
        parameter.row_sparse_data(mx.nd.arange(value.shape[0], ctx=value.context, dtype="int64"))
    return value


def replicas_to_overwrite(parameter: Parameter) -> list[mx.nd.NDArray]:
    """A Parameter's arrays on its further contexts. As in `set_data`, a Trainer is told to drop its own copy."""
    trainer = parameter._trainer
    if trainer and trainer._kv_initialized and trainer._update_on_kvstore:
        trainer._reset_kvstore()
    return parameter._data[1:]


def contexts_of(parameter: Parameter) -> list[mx.Context]:
    """Where a Parameter lives or, deferred, is going to. Empty if `initialize` was never called."""
    return parameter.list_ctx() if parameter._data or parameter._deferred_init else []


def finish_initialization(parameter: Parameter) -> None:
    """Give a deferred Parameter, whose shape is now known, the value that `initialize` asked for."""
    parameter._finish_deferred_init()


def holds(parameter: Parameter, array: mx.nd.NDArray) -> bool:
    """Whether `array` is the Parameter's one and only value. Setting `grad_req` wraps the same memory anew."""
    if parameter._data is None or len(parameter._data) != 1:
        return False
    own = parameter._data[0]
    return own is array or (own.ctx == array.ctx and own.stype == "default" and location(own) == location(array))


def copies_of(parameter: Parameter) -> list[mx.nd.NDArray]:
    """A Parameter's own array on each context. There are none before it is initialized."""
    return list(parameter._data or ())


def values_of(parameter: Parameter) -> list[mx.nd.NDArray]:
    """The same, but a row_sparse Parameter's arrays hold only the rows last used, and the kvstore has them all."""
    in_kvstore = parameter._stype != "default" and parameter._data and parameter._trainer
    return [parameter._reduce()] if in_kvstore else copies_of(parameter)


def storage_of(parameter: Parameter) -> str:
    return parameter._stype


def initialize_with(parameter: Parameter, value: mx.nd.NDArray) -> None:
    """Give a Parameter its first value, on the contexts that `initialize` named, or else on the CPU."""
    parameter._load_init(value, None, cast_dtype=True)


def parameters_of(trainer: mx.gluon.Trainer) -> list[Parameter]:
    """The Trainer's Parameters. The optimizer knows each by its index here."""
    return list(trainer._params)


def updaters_of(trainer: mx.gluon.Trainer) -> list[mx.optimizer.Updater]:
    """The objects that hold the optimizer's state: one for each context, or the kvstore's."""
    if not trainer._update_on_kvstore:
        return list(trainer._updaters)
    if trainer._kvstore._updater is None:
        raise InputError(
            "This Trainer's optimizer runs on the parameter servers, where its state can't be reached. "
            "Make the Trainer with update_on_kvstore=False."
        )
    return [trainer._kvstore._updater]


def restart_kvstore(trainer: mx.gluon.Trainer) -> None:
    """Set the kvstore up now, as the first step would, with the first context's present values."""
    if trainer._update_on_kvstore:
        trainer._reset_kvstore()
    if not trainer._kv_initialized:
        trainer._init_kvstore()
    trainer._init_params()


def set_states(updater: mx.optimizer.Updater, states: Mapping[int, object]) -> None:
    """The updater moves each state to its weight's context at the next update."""
    updater.states, updater.states_synced = dict(states), dict.fromkeys(states, False)


def set_counts(trainer: mx.gluon.Trainer, counts: Mapping[int, int]) -> None:
    """Tell the optimizer how often it has updated each parameter. It counts for each device."""
    devices = {0, *(context.device_id for context in trainer._contexts)}
    trainer.optimizer._all_index_update_counts = {device: dict(counts) for device in devices}
    trainer.optimizer._set_current_context(0)
