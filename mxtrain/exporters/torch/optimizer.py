"""A Session's optimizer as one of torch.optim, with its groups and its state."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import nn

from mxtrain.exporters.torch.source import Source
from mxtrain.exporters.torch.text import literal
from mxtrain.optim.optimizers import SGD, Adam, AdamW
from mxtrain.session.session import Session

_LOAD = '''\
def load_optimizer(net: nn.Module, state: str | Path | dict = {default}) -> torch.optim.{kind}:
    """The optimizer as MXNet left it. Its groups of parameters have their own rates and decays."""
    saved = state if isinstance(state, dict) else torch.load(state, weights_only=True)
    names = [group["param_names"] for group in saved["param_groups"]]
    groups = [{{"params": [(name, net.get_parameter(name)) for name in group]}} for group in names]
    optimizer = torch.optim.{kind}(groups, {settings})
    optimizer.load_state_dict(saved)'''


def has_counterpart(session: Session) -> bool:
    return session.has_optimizer and type(session.updater.native) in (SGD, Adam, AdamW)


def _settings(session: Session) -> dict[str, Any]:
    native: Any = session.updater.native
    if type(native) is SGD:
        own: dict[str, Any] = {"momentum": native.momentum, **({"nesterov": True} if native.nesterov else {})}
    else:
        own = {"betas": (native.beta1, native.beta2), "eps": native.epsilon}
    return {"lr": session.learning_rate, **own}


def loading_function(session: Session, default: str) -> list[str]:
    """The lines of `load_optimizer`."""
    native: Any = session.updater.native
    settings = ", ".join(f"{key}={literal(value)}" for key, value in _settings(session).items())
    lines = _LOAD.format(default=default, kind=type(native).__name__, settings=settings).splitlines()
    limits = {"norm": native.clip_global_norm, "value": native.clip_gradient}
    if clips := [
        f"nn.utils.clip_grad_{kind}_(net.parameters(), {literal(limit)})" for kind, limit in limits.items() if limit
    ]:
        lines += ["", "    def clip(*_: object) -> None:", *(f"        {line}" for line in clips), ""]
        lines.append("    optimizer.register_step_pre_hook(clip)")
    return [*lines, "    return optimizer"]


def saved_state(session: Session, source: Source, net: nn.Module) -> dict[str, Any] | None:
    """The optimizer's `state_dict()`, or None if the module has nothing to train."""
    weights = source.tree.weights
    weights = {
        key: weight for key, weight in weights.items() if weight.name in source.params.trainable and not weight.fixed
    }
    if not weights:
        return None
    updater, params = session.updater, session.params
    steps = {step.name: step for step in updater.next_steps({weight.name for weight in weights.values()})}

    groups: dict[tuple[float, float], list[tuple[str, nn.Parameter]]] = defaultdict(list)
    for key, weight in weights.items():
        groups[steps[weight.name].lr, steps[weight.name].wd].append((key, net.get_parameter(key)))
    described = [{"params": members, "lr": lr, "weight_decay": wd} for (lr, wd), members in groups.items()]
    optimizer = getattr(torch.optim, type(updater.native).__name__)(described, **_settings(session))
    for key, weight in weights.items():
        step, parameter = steps[weight.name], net.get_parameter(key)
        if step.count == 1:
            continue
        slots = {
            slot: weight.taken_from(array.asnumpy())
            for slot, array in updater.slots(step.name, params[step.name]).items()
        }
        state = {slot: torch.from_numpy(np.array(values)).reshape(parameter.shape) for slot, values in slots.items()}
        if "variance" in state:
            count = torch.tensor(step.count - 1.0)
            optimizer.state[parameter] = {"step": count, "exp_avg": state["mean"], "exp_avg_sq": state["variance"]}
        elif "momentum" in state and step.lr:  # MXNet's is a sum of steps, and PyTorch's one of gradients.
            optimizer.state[parameter] = {"momentum_buffer": state["momentum"] / -step.lr}
    return optimizer.state_dict()
