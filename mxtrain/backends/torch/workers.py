"""The workers of a job, joined by torch.distributed: gloo for the host's arrays, and NCCL for those on cards."""

from __future__ import annotations

import atexit
import functools
import os
import socket
from collections.abc import Sequence

import mxnet as mx
import torch
import torch.distributed as dist

from mxtrain.backends.torch.arrays import as_ndarray, find
from mxtrain.errors import InputError, MXTrainError, listed
from mxtrain.runtime.threads import RENDEZVOUS, default_threads


class TorchTransport:
    """Joins the job that `mxtrain launch` or `torchrun` has started."""

    def __init__(self) -> None:
        if not dist.is_initialized():
            needed = ["RANK", "WORLD_SIZE", *([] if RENDEZVOUS in os.environ else ["MASTER_ADDR", "MASTER_PORT"])]
            if missing := [name for name in needed if not os.environ.get(name)]:
                raise InputError(
                    f"A kvstore on the torch backend needs a launcher, which sets {listed(missing)}. Start the script "
                    "with `mxtrain launch -n 2 script.py` or, on several machines, with `torchrun`."
                )
            rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
            dist.init_process_group("gloo", os.environ.get(RENDEZVOUS, "env://"), rank=rank, world_size=size)
            atexit.register(dist.destroy_process_group)
        if threads := default_threads():  # This worker's share of the cores
            torch.set_num_threads(min(threads, torch.get_num_threads()))
        self.rank: int = dist.get_rank()
        self.size: int = dist.get_world_size()

    def sum(self, values: mx.nd.NDArray) -> mx.nd.NDArray:
        if on_card := find(values):
            return as_ndarray(_all_reduce(on_card.memory.clone()), on_card.card)
        return as_ndarray(_all_reduce(torch.from_numpy(values.asnumpy())), None).as_in_context(values.context)


@functools.cache
def _host_group() -> dist.ProcessGroup:
    """A group of our own, since the user may have made the default one, for cards alone."""
    return dist.new_group(backend="gloo")


@functools.cache
def _group(device: torch.device) -> dist.ProcessGroup:
    """NCCL refuses workers that share a card. Those use gloo, which goes through the host."""
    if device.type != "cuda":
        return _host_group()
    card = f"{socket.gethostname()} {torch.cuda.get_device_properties(device).uuid}"
    cards = torch.zeros((dist.get_world_size(), 128), dtype=torch.int32)
    name = list(card.encode()[-128:])
    cards[dist.get_rank(), : len(name)] = torch.tensor(name)
    if len(_all_reduce(cards).unique(dim=0)) < len(cards):
        return _host_group()
    torch.cuda.set_device(device)
    return dist.new_group(backend="nccl")


def _all_reduce(tensor: torch.Tensor) -> torch.Tensor:
    try:
        dist.all_reduce(tensor, group=_group(tensor.device))
    except RuntimeError as error:
        raise MXTrainError(f"The exchange with the other workers failed: {str(error).splitlines()[0]}") from error
    return tensor


def sum_tensors(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The sums over workers of several tensors, which are sent as one and stay on their device."""
    total = _all_reduce(torch.cat([tensor.reshape(-1) for tensor in tensors]))
    parts = total.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
