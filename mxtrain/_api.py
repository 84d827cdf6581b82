"""The public names, as type checkers see them. `mxtrain` imports each on its first use."""

from mxtrain import layers
from mxtrain.backends.mxnet.binding import bind
from mxtrain.backends.torch.registry import register_torch_operator
from mxtrain.data import Dataset, load_mnist, read_idx
from mxtrain.errors import ContextError, FormatError, InputError, MXTrainError, NonFiniteError, ShapeError
from mxtrain.exporters.onnx import export_onnx
from mxtrain.exporters.stock import export
from mxtrain.exporters.torch.export import export_torch, to_torch
from mxtrain.graph.shapes import Spec, infer_shapes
from mxtrain.metrics import MAE, MSE, Accuracy, CrossEntropy, Loss, Metric, Perplexity, TopKAccuracy
from mxtrain.monitor import Monitor
from mxtrain.optim import schedules
from mxtrain.optim.optimizers import SGD, Adam, AdamW, RMSProp
from mxtrain.optim.updater import Updater
from mxtrain.params import LoadReport, copy_params
from mxtrain.session.results import StepResult
from mxtrain.session.session import Session
from mxtrain.storage.checkpoints import Checkpoints
from mxtrain.storage.files import load_params, save_params
from mxtrain.storage.models import load_model
from mxtrain.training.callbacks import EarlyStopping, Event, ReduceOnPlateau, ResetOptimizer
from mxtrain.training.gradients import check_gradients
from mxtrain.training.history import History
from mxtrain.training.loop import fit
from mxtrain.training.recorders import DumpWeights, Profile

__all__ = [
    "MAE",
    "MSE",
    "SGD",
    "Accuracy",
    "Adam",
    "AdamW",
    "Checkpoints",
    "ContextError",
    "CrossEntropy",
    "Dataset",
    "DumpWeights",
    "EarlyStopping",
    "Event",
    "FormatError",
    "History",
    "InputError",
    "LoadReport",
    "Loss",
    "MXTrainError",
    "Metric",
    "Monitor",
    "NonFiniteError",
    "Perplexity",
    "Profile",
    "RMSProp",
    "ReduceOnPlateau",
    "ResetOptimizer",
    "Session",
    "ShapeError",
    "Spec",
    "StepResult",
    "TopKAccuracy",
    "Updater",
    "bind",
    "check_gradients",
    "copy_params",
    "export",
    "export_onnx",
    "export_torch",
    "fit",
    "infer_shapes",
    "layers",
    "load_mnist",
    "load_model",
    "load_params",
    "read_idx",
    "register_torch_operator",
    "save_params",
    "schedules",
    "to_torch",
]
