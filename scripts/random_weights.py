"""Parameters for a published graph that comes without any."""

from __future__ import annotations

import mxnet as mx
import numpy as np

import mxtrain as mt
from mxtrain.graph.heads import label_names
from mxtrain.graph.nodes import Graph, variable_options
from mxtrain.model.initializers import gluon_constants


def random_session(net: mx.sym.Symbol, inputs: dict[str, mt.Spec], **options: object) -> mt.Session:
    """Weights that keep activations at about 1, and running statistics and constants that are not neutral."""
    random = np.random.default_rng(0)

    def draw(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name in constants and "anchor" in name:  # Centres and sizes, in pixels
            return random.uniform(8, 128, shape)
        if name.endswith(("_var", "gamma")) or name in constants:
            return random.uniform(0.5, 1, shape)
        deviation = gain / np.sqrt(np.prod(shape[1:])) if len(shape) > 1 else 0.1
        return random.standard_normal(shape, np.float32) * deviation

    # ReLU halves the variance. In a net with BatchNorm, the small running variances and residual sums make up for it.
    gain = 1 if net.list_auxiliary_states() else 2**0.5
    constants, given = gluon_constants(net), {*inputs, *label_names(Graph.parse(net))}
    names = [name for name in variable_options(net) if name not in given]
    initializers = {name: lambda shape, _, name=name: draw(name, shape) for name in names}
    return mt.Session(net, inputs, initializers=initializers, **options)
