"""`to_torch` and `export_torch`."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import mxnet as mx

from mxtrain.atomic import StrPath, as_path, atomic_write
from mxtrain.errors import InputError
from mxtrain.exporters.deploy import require_session
from mxtrain.graph.shapes import Shape, Spec
from mxtrain.keys import Names
from mxtrain.runtime.modes import exclusively
from mxtrain.session.session import Session
from mxtrain.storage.formats import require

if TYPE_CHECKING:
    from torch import nn

__all__ = ["export_torch", "to_torch"]


def to_torch(
    net: Session | mx.sym.Symbol,
    params: object = None,
    inputs: Mapping[str, Shape | Spec] | None = None,
    *,
    outputs: Names | None = None,
    verify: object = True,
    optimizer: bool = False,
) -> nn.Module | tuple[nn.Module, Any]:
    """A Session's net, or a Symbol with its `params` and its inputs' shapes, as a trainable torch.nn.Module.

    The module is what `export_torch` would write. It has a copy of the parameters and no loss head, and is on the CPU,
    in evaluation mode. `outputs` names the tensors or layers at which to cut the graph. With `optimizer`, the result
    is the module and the Session's SGD, Adam or AdamW as an optimizer of torch.optim.

    After moving the module to a GPU, move that state too, with `optimizer.load_state_dict(optimizer.state_dict())`.
    """
    require("torch", "to_torch")
    from mxtrain.exporters.torch.conversion import convert
    from mxtrain.exporters.torch.module import run_source
    from mxtrain.exporters.torch.optimizer import has_counterpart, loading_function, saved_state

    if not isinstance(net, Session):
        if not isinstance(net, mx.sym.Symbol | mx.gluon.HybridBlock) or inputs is None:
            raise InputError(
                "to_torch takes a Session, or a Symbol with its parameters and its inputs' shapes, as in "
                f"to_torch(symbol, params, {{'data': (1, 3, 224, 224)}}); got a {type(net).__name__}"
                f"{' and no inputs' if inputs is None else ''}."
            )
        net = Session(net, inputs, params=params)
    elif params is not None or inputs is not None:
        raise InputError("A Session has its own parameters and inputs, so call to_torch(session) without them.")
    if optimizer and not has_counterpart(net):
        found = type(net.updater.optimizer).__name__ if net.has_optimizer else "none"
        raise InputError(f"optimizer=True needs a Session with SGD, NAG, Adam or AdamW, but this one has {found}.")
    with exclusively():
        source, module = convert(net, outputs, verify, in_memory=True)
        module.mxnet_names = {key: weight.name for key, weight in source.tree.weights.items()}
        if not optimizer:
            return module
        if (state := saved_state(net, source, module)) is None:
            raise InputError("Every parameter of the module is frozen, so it can have no optimizer.")
        return module, run_source(source, source.text({}, loading_function(net, "None"))).load_optimizer(module, state)


def export_torch(
    session: Session, path: StrPath, *, verify: object = True, outputs: Names | None = None
) -> tuple[Path, Path]:
    """Write a session's net as Python source and a state_dict that need only PyTorch, and return both paths.

    A folder gets model.py and model.pt; NAME.py gets NAME.pt beside it. Further files hold MXNet's name for each key,
    the state of an SGD, Adam or AdamW, and any large constants. With `verify`, source whose results differ from
    MXNet's is refused. It is True for made-up inputs, a real batch, or False.

    A bucketed net is its first bucket, and a Python loop is unrolled. Inputs that only the training branch reads are
    optional. If only that branch can't be converted, the module raises NotImplementedError in training mode. PyTorch
    compiles its RNN layers only without `fullgraph=True`.
    """
    path = as_path(path)
    torch = require("torch", f"Writing {path}")
    from mxtrain.exporters.torch.conversion import convert
    from mxtrain.exporters.torch.optimizer import has_counterpart, loading_function, saved_state

    require_session("export_torch", session)
    code = path if path.suffix.lower() == ".py" else path / "model.py"
    with exclusively():
        source, module = convert(session, outputs, verify, in_memory=False)
        weights = module.state_dict()
        trained = saved_state(session, source, module) if has_counterpart(session) else None
        ending = loading_function(session, "OPTIMIZER") if trained else []
    saved = {"WEIGHTS": weights, "CONSTANTS": {key: weights[key] for key in source.constants}, "OPTIMIZER": trained}
    suffixes = {"WEIGHTS": ".pt", "CONSTANTS": ".constants.pt", "OPTIMIZER": ".optimizer.pt"}
    paths = {key: code.with_suffix(suffix) for key, suffix in suffixes.items() if saved[key] or key == "WEIGHTS"}
    names = {"version": 1, "mxnet_names": {key: weight.name for key, weight in source.tree.weights.items()}}
    texts = {
        code: source.text({key: file.name for key, file in paths.items()}, ending),
        code.with_suffix(".names.json"): json.dumps(names, indent=2) + "\n",
    }
    with contextlib.ExitStack() as stack:  # If one can't be written, none is replaced.
        for target, text in texts.items():
            file = stack.enter_context(atomic_write(target))
            file.write(text.encode())
            file.flush()
        for key, target in paths.items():
            file = stack.enter_context(atomic_write(target))
            torch.save(saved[key], file)
            file.flush()
    return code, paths["WEIGHTS"]
