"""Random numbers on PyTorch. Operators draw from a device's default generator, which is put back as it was."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Iterator

import torch

from mxtrain.backends.torch.arrays import device_of
from mxtrain.runtime import gpus

_states: dict[int, torch.Tensor] = {}  # Of each card's own stream of numbers, which `mx.random.seed` starts
_drawing: set[int] = set()


def _generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


@contextlib.contextmanager
def starting_from(device: torch.device, start: int | torch.Tensor) -> Iterator[torch.Generator]:
    """Draw from a seed, or from a generator's state."""
    generator = _generator(device)
    users = generator.get_state()
    if isinstance(start, int):
        generator.manual_seed(start)
    else:
        generator.set_state(start)
    try:
        yield generator
    finally:
        generator.set_state(users)


def position(card: int) -> int | torch.Tensor:
    """The seed or the state from which the card's next numbers come."""
    if card in gpus.reseeded:
        return _states[card]
    if card in gpus.seeds:
        return gpus.seeds[card] % 2**32
    # As in MXNet, one seed for all devices gives each its own numbers. A CPU's generator takes only 32 bits of it.
    return (gpus.seeds.setdefault(None, secrets.randbits(31)) + 0x9E3779B9 * (card + 1)) % 2**32


@contextlib.contextmanager
def of_card(card: int) -> Iterator[None]:
    """Draw the card's next numbers."""
    if card in _drawing:  # A CustomOp, inside a graph
        yield
        return
    with starting_from(device_of(card), position(card)) as generator:
        _drawing.add(card)
        try:
            yield
        finally:
            _drawing.remove(card)
            _states[card] = generator.get_state()
            gpus.reseeded.add(card)
