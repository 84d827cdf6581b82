"""What kind of operator each one is. A trait is the set of the operators that have it, so `node.op in traits.HEAD`.

An operator has at most one row, under the name that a graph's JSON gives it. One without a row has no trait.
"""

from __future__ import annotations

from typing import TypeAlias

Trait: TypeAlias = set[str]

# Layers
ACTIVATION = Trait()  # `act_type` chooses its function.
RELU = Trait()
BATCH_NORM = Trait()  # Its inputs are the data, gamma, beta, the running mean and the running variance.
CONVOLUTION = Trait()
WEIGHTED = Trait()  # Its inputs after the first are parameters.
CONTROL_FLOW = Trait()  # It has graphs inside it.
SAMPLER = Trait()  # It draws random numbers in inference too.
MAY_DRAW = Trait()  # It draws random numbers in training, with some options.

# Losses
HEAD = Trait()  # A gradient starts here, whatever comes from above.
LABELLED_HEAD = Trait()  # Its second input is a label, and its output is a prediction, whatever the label is.
SOFTMAX_HEAD = Trait()
REGRESSION_HEAD = Trait()
MAKE_LOSS = Trait()
HANDLES_PADDING = Trait()  # It leaves a sequence's padding out by itself.

# Inputs
CHECKED = Trait()  # It takes labels, ids or lengths, whose ranges are in graph/indices.py.
INDEX_FIRST = Trait()  # Its first input holds ids or a condition, and has no meaningful gradient.
INDEX_LATER = Trait()  # Its inputs after the first hold labels, indices or lengths, and have none either.
NONNEGATIVE = Trait()  # Its first input must not be negative.
NONNEGATIVE_SECOND = Trait()
SHAPE_ONLY = Trait()  # It reads only its input's shape.
NO_GRADIENT = Trait()  # No gradient passes through it.
HANDS_GRADIENT_ON = Trait()  # Its inputs get its own gradient, so it has no backward node.

# Moving values
REARRANGING = Trait()  # It has one input, and puts out each of its values once, perhaps as another dtype.
RESHAPING = Trait()  # It keeps its first input's values in their order.
TRANSPOSING = Trait()
JOINING = Trait()  # It puts its inputs one after another.
SELECTING = Trait()  # It picks values by their position.
REPEATS_BATCH = Trait()  # Along the batch axis, it puts whole batches one after another.
REPEATS_ROWS = Trait()  # It makes several entries of each row, and keeps them side by side.
MAY_OMIT = Trait()  # Some values of its input may not count in its output, without being selected by position.

# Arithmetic, in the classic form and in that of `mx.np`
ADD = Trait()
SUBTRACT = Trait()
MULTIPLY = Trait()
DIVIDE = Trait()
NEGATE = Trait()
ABS = Trait()
SHIFT = Trait()  # x + c, x - c or c - x
TIMES_SCALAR = Trait()
OVER_SCALAR = Trait()
TOTAL = Trait()  # A sum or a mean over axes
EXTREME = Trait()  # A maximum or a minimum over axes
BINARY_RESULT = Trait()  # It gives 0 or 1.

# Numerics
DISCONTINUOUS = Trait()  # The least change in its input can change its output by any amount.
UNSTABLE_SORT = Trait()  # MXNet leaves the order of equal values open.
MAGNIFYING = Trait()  # It magnifies the rounding error of large inputs.
SIGN_FREE = Trait()  # The sign of its input says nothing about the sign of its output.
# It writes its output and its input's gradient in the plain layout, whichever of oneDNN's layouts it gets. One that
# may work in place, as a broadcast does, never does so: its output then keeps the input's layout.
PLAIN_LAYOUT = Trait()

TABLE: dict[str, tuple[Trait, ...]] = {}


def _row(operators: str, *traits: Trait) -> None:
    for operator in operators.split():
        assert operator not in TABLE, f"{operator} has two rows."
        TABLE[operator] = traits
        for trait in traits:
            trait.add(operator)


def _forms(names: str, forms: str) -> str:
    """Each of the names in each of the forms, such as `broadcast_{}`."""
    return " ".join(form.format(name) for name in names.split() for form in forms.split())


_row("FullyConnected", WEIGHTED, SIGN_FREE, PLAIN_LAYOUT)
_row("Convolution Deconvolution", CONVOLUTION, WEIGHTED, SIGN_FREE)
_row("BatchNorm", BATCH_NORM, WEIGHTED)
_row("BatchNorm_v1 _contrib_BatchNormWithReLU _contrib_SyncBatchNorm", BATCH_NORM)
_row("RNN", WEIGHTED, MAY_DRAW, CHECKED, SIGN_FREE, PLAIN_LAYOUT)
_row("Embedding", CHECKED, INDEX_FIRST, NONNEGATIVE)
_row("Activation", ACTIVATION, SIGN_FREE)
_row("LeakyReLU", ACTIVATION, MAY_DRAW)
_row("relu _npx_relu", RELU, SIGN_FREE)
_row("softmax sigmoid _contrib_box_decode", MAGNIFYING)
_row("Dropout Custom", MAY_DRAW)
_row("_foreach _while_loop _cond", CONTROL_FLOW)

_row("SoftmaxOutput", HEAD, LABELLED_HEAD, SOFTMAX_HEAD, CHECKED, INDEX_LATER)
_row(_forms("Linear Logistic MAE", "{}RegressionOutput"), HEAD, LABELLED_HEAD, REGRESSION_HEAD, INDEX_LATER)
_row("SVMOutput", HEAD, LABELLED_HEAD, CHECKED, INDEX_LATER)
_row("MakeLoss make_loss", HEAD, MAKE_LOSS)
_row("softmax_cross_entropy", CHECKED, INDEX_LATER)
_row("CTCLoss", CHECKED, INDEX_LATER, HANDLES_PADDING)

_row("Reshape Flatten expand_dims squeeze", REARRANGING, RESHAPING, PLAIN_LAYOUT)
_row("_np_reshape _npx_reshape _np_squeeze", REARRANGING, RESHAPING)
_row("reshape_like", RESHAPING, PLAIN_LAYOUT)
_row("transpose SwapAxis", REARRANGING, TRANSPOSING, PLAIN_LAYOUT)
_row("_np_transpose", REARRANGING, TRANSPOSING)
_row("Cast _copy _copyto _np_copy", REARRANGING)
_row("BlockGrad", REARRANGING, NO_GRADIENT)
_row("zeros_like ones_like _npi_full_like shape_array size_array", SHAPE_ONLY, NO_GRADIENT)
_row("Concat", JOINING, REPEATS_BATCH)
_row("stack", JOINING)
_row("tile", REPEATS_BATCH)
_row("repeat _contrib_MultiProposal", REPEATS_ROWS)
_row(_forms("selfatt_qk selfatt_valatt encdec_qk encdec_valatt", "_contrib_interleaved_matmul_{}"), REPEATS_ROWS)
_row("slice _image_crop", SELECTING)
_row("slice_axis", SELECTING, PLAIN_LAYOUT)
_row("take", SELECTING, INDEX_LATER, NONNEGATIVE_SECOND)
_row("gather_nd", SELECTING, NONNEGATIVE_SECOND)
_row("pick", CHECKED, INDEX_LATER, NONNEGATIVE_SECOND)
_row("batch_take scatter_nd _contrib_ROIAlign", NONNEGATIVE_SECOND)
_row("ROIPooling", NONNEGATIVE_SECOND, DISCONTINUOUS)
_row("one_hot", INDEX_FIRST, NO_GRADIENT)
_row("where", INDEX_FIRST)
_row("SequenceLast SequenceReverse", CHECKED)
_row("SequenceMask", HANDLES_PADDING, MAY_OMIT)

_row("elemwise_add add_n _grad_add", ADD, HANDS_GRADIENT_ON)
_row("broadcast_add _npi_add", ADD)
_row("elemwise_sub broadcast_sub _npi_subtract", SUBTRACT)
_row("elemwise_mul broadcast_mul _npi_multiply", MULTIPLY)
_row("elemwise_div broadcast_div _npi_true_divide", DIVIDE)
_row("negative _npi_negative", NEGATE)
_row("abs _npi_absolute", ABS, SIGN_FREE)
_row("_plus_scalar _minus_scalar _rminus_scalar _npi_add_scalar _npi_subtract_scalar _npi_rsubtract_scalar", SHIFT)
_row("_mul_scalar _npi_multiply_scalar", TIMES_SCALAR)
_row("_div_scalar _npi_true_divide_scalar", OVER_SCALAR)
_row("square", SIGN_FREE)
_row("exp", SIGN_FREE, MAGNIFYING)
_row("log log2 log10 log1p sqrt rsqrt arcsin arccos arctanh _power _power_scalar broadcast_power", NONNEGATIVE)
_row("dot batch_dot", MAY_OMIT, PLAIN_LAYOUT)
_row("sum mean", TOTAL, PLAIN_LAYOUT)
_row("_np_sum _npi_mean", TOTAL)
_row("max min _np_max _np_min", EXTREME)

_CLASSIC, _NUMPY = "_{} _{}_scalar broadcast_{}", "_npi_{} _npi_{}_scalar"
_COMPARISONS = "equal not_equal greater greater_equal"
_row(_forms(f"{_COMPARISONS} lesser lesser_equal", _CLASSIC), BINARY_RESULT, NO_GRADIENT, DISCONTINUOUS)
_row(_forms(f"{_COMPARISONS} less less_equal", _NUMPY), BINARY_RESULT, NO_GRADIENT, DISCONTINUOUS)
_row(_forms("logical_and logical_or logical_xor", _CLASSIC) + " logical_not _npi_logical_not", BINARY_RESULT)
_row(_forms("mod", f"{_CLASSIC} {_NUMPY}"), DISCONTINUOUS)
_row(_forms("sign ceil floor rint trunc fix argmax argmin", "{} _npi_{}") + " round", NO_GRADIENT, DISCONTINUOUS)
_row("argsort", NO_GRADIENT, DISCONTINUOUS, UNSTABLE_SORT)
_row("topk", DISCONTINUOUS, UNSTABLE_SORT, MAY_OMIT)
_row("argmax_channel _contrib_round_ste _contrib_sign_ste _contrib_box_nms _contrib_MultiBoxDetection", DISCONTINUOUS)

_DISTRIBUTIONS = "uniform normal gamma exponential poisson negative_binomial generalized_negative_binomial"
_row(_forms(_DISTRIBUTIONS, "_random_{} _random_{}_like _sample_{}"), SAMPLER)
_row("_random_randint _sample_unique_zipfian _shuffle", SAMPLER)
_row("_sample_multinomial", SAMPLER, NONNEGATIVE)
_row(_forms("bernoulli choice exponential gamma gumbel logistic multinomial normal normal_n", "_npi_{}"), SAMPLER)
_row(_forms("pareto powerd rayleigh uniform uniform_n weibull", "_npi_{}"), SAMPLER)
_row(_forms("brightness color_jitter contrast hue lighting saturation", "_image_random_{}"), SAMPLER)
_row("_image_random_flip_left_right _image_random_flip_top_bottom", SAMPLER)
