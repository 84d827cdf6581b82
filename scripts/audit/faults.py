"""For each correction, a case and a trial that MXNet gets wrong without it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from unittest import mock

import attrs

from audit.calls import CallAudit, CallTrial
from audit.case import Case
from audit.cases import all_cases
from audit.checks import Audit
from audit.numpy_cases import numpy_cases
from audit.trials import Trial
from audit.workers import results
from mxtrain.graph.nodes import Node
from mxtrain.graph.rules import Facts, Rule
from mxtrain.runtime.cpu import vector_width


@attrs.frozen
class Fault:
    correction: str  # The name of its rule's condition or rewrite
    start: str  # Of the case's name
    trial: Trial | CallTrial = Trial()
    runner: str = "executors"
    width: int = 0  # The vector width that the faulty kernel has, if only one has the fault

    def names(self, rule: Rule) -> bool:
        return self.correction in (rule.condition.__name__, rule.rewrite.__name__)

    @property
    def is_present(self) -> bool:
        return self.width in (0, vector_width())

    def audit(self) -> Audit | CallAudit:
        case = next(case for case in cases() if f"{case.name} ".startswith(self.start))
        return CallAudit(case) if isinstance(self.trial, CallTrial) else Audit(case)


@functools.cache
def cases() -> list[Case]:
    return all_cases() + numpy_cases()


DOUBLE, CALL = Trial("float64"), CallTrial()
AFTER, BEFORE, SHARED = (Trial(surroundings=place) for place in ("after", "before", "shared"))
ONLY_ONE_TRAINED = Trial(frozen=("data", *(f"convolution{index}_weight" for index in range(3))))
LSTM = "RNN 4x3x2 state_size=3 state_outputs=True mode=lstm num_layers=2 bidirectional=True"
GROUPS = "num_filter=6 num_group=2 no_bias=False"
ONE_GROUP = "num_group=1 no_bias=False"

FAULTS = [
    Fault("_bias_apart", "FullyConnected 4x3", Trial(frozen=("layer_weight",))),
    Fault("_prelu", "LeakyReLU 2x8x3x3 act_type=prelu"),
    Fault("_selu", "LeakyReLU 3x5 act_type=selu"),
    Fault("_by_sides", "LeakyReLU 3x5 act_type=elu slope=-0.5", DOUBLE),
    Fault("_rrelu", "LeakyReLU rrelu"),
    Fault("_drops_everything", "Dropout 3x4 p=1"),
    Fault("is_half_of_softplus", "gluon.SigmoidBinaryCrossEntropyLoss at zero"),
    Fault(
        "_with_updates_in_forward", "BatchNorm 4x3 fix_gamma=False", Trial(frozen=("data", "layer_gamma", "layer_beta"))
    ),
    Fault("_batch_norm_has_blocked_layout", "BatchNorm 3x16x4 fix_gamma=False", Trial(surroundings="between")),
    Fault("_plain_batch_norm", "BatchNorm_v1 3x16x4"),
    Fault("_plain_batch_norm", "_contrib_SyncBatchNorm 2x3x4x8"),
    Fault("_relu_apart", "_contrib_BatchNormWithReLU 2x8x3x3", BEFORE),
    Fault("_has_blocked_gradient", "LRN 2x8x3x4", BEFORE),
    Fault("_is_not_float32", "LRN 2x3x3x4", DOUBLE),
    Fault("_has_channels_last", "Convolution 2x6x5x3"),
    Fault("_has_target_shape", "Deconvolution 2x3x7 num_filter=4 kernel=(3,) stride=(2,) target_shape"),
    Fault("_needs_onednn_deconvolution", f"Deconvolution 2x4x7 {GROUPS} kernel=(3,) stride=(2,) dilate", DOUBLE),
    Fault("_needs_onednn_deconvolution", f"Deconvolution 2x4x4x5x4 {GROUPS}", DOUBLE),
    Fault("_has_shared_or_computed_weight", "Deconvolution with a computed weight"),
    Fault("_has_shared_or_computed_weight", "Deconvolution 2x3x7", CallTrial(form="bound", gradient="added")),
    Fault("_has_one_filter_per_group", f"Deconvolution 2x16x4x4 num_filter=1 {ONE_GROUP} kernel=(4,4)"),
    Fault(
        "_has_one_filter_per_group", "Deconvolution 2x32x4 num_filter=2 num_group=2", Trial(frozen=("layer_weight",))
    ),
    Fault(
        "_overhangs_depth_on_both_sides", f"Convolution 2x16x4x4x4 num_filter=32 {ONE_GROUP} kernel=(4,4,4)", width=16
    ),
    Fault("_overhangs_depth_on_both_sides", "Deconvolution 2x16x2x2x2", width=16),
    Fault("_sum_over_size", "Pooling 1x2x3x3 kernel=(2,2) stride=(2,2) pooling_convention=full pool_type=avg"),
    Fault("_without_window", "Pooling 2x3x4x4 global_pool=True kernel=(2,)"),
    Fault("_pools_a_view", "Pooling 2x8x6x5", Trial(surroundings="reshaped"), "block"),
    Fault("_misses_the_centre", "_contrib_BilinearResize2D 2x8x4x5 height=1 width=1 align_corners=False"),
    Fault("_softmax_has_blocked_layout", "softmax 2x8x4 axis=-1", AFTER),
    Fault("_softmax_has_blocked_layout", "softmax after a broadcast in 2-D"),
    Fault("_softmax", "SoftmaxActivation 2x8x4 mode=instance"),
    Fault("_cross_entropy", "softmax_cross_entropy 2x2"),
    Fault("_without_ignored_positions", "SoftmaxOutput 2x3x4 2x3x4 use_ignore=True"),
    Fault("_with_classes_last", "SoftmaxOutput 2x3x4 2x4 smooth_alpha"),
    Fault("_has_out_grad", "SoftmaxOutput 4x3 4 out_grad"),
    Fault("_may_overwrite_a_sum", "SoftmaxOutput 4x3 4 ", SHARED),
    Fault("_may_overwrite_a_sum", "clip", SHARED),
    Fault("_may_overwrite_a_sum", "elemwise_add 2x8x3x2 2x8x3x2", CallTrial(form="bound", gradient="added")),
    Fault("_may_overwrite_a_sum", "clip", CallTrial(gradient="added")),
    Fault("_split_into_layers", f"{LSTM} use_sequence_length"),
    Fault(
        "_split_into_layers",
        "RNN 4x3x2 state_size=4 p=0.5 mode=lstm",
        Trial(frozen=("state", "state_cell", "layer_parameters")),
    ),
    Fault("_split_into_layers", "RNN 4x3x2 state_size=4 projection_size=3"),
    Fault("_split_into_layers", "RNN 4x3x2 state_size=3 lstm_state_clip_min"),
    Fault("_split_into_layers", "RNN 4x3x4 state_size=4 mode=gru", Trial("float64", ("layer_parameters",))),
    Fault("_rnn_has_blocked_layout", "RNN 4x8x2 mode=gru", AFTER),
    Fault("_last_step", "SequenceLast 4x8x2 axis=0"),
    Fault("_shared_among_ties", "max 3x3 axis=1 ties"),
    Fault("_product_around_zeros", "prod 3x3 axis=1 with zeros"),
    Fault("_l2_norm_without_zeros", "norm 2x3 axis=1 of zeros"),
    Fault("_is_zeroth_power", "_power_scalar 1x4 scalar=0"),
    Fault("_power_with_zeros", "broadcast_power 1x3 1x3 at zero"),
    Fault("_hypot_without_zeros", "broadcast_hypot"),
    Fault("_with_indices_from_the_start", "gather_nd 3x4 1x3"),
    Fault("_sorts_by_default", "sort 2x4"),
    Fault("_has_negative_axis", "reverse 2x8x3x2 axis=-1"),
    Fault("_is_float16", "mean 2x4096 axis=1 in float16", Trial("float16")),
    Fault("_is_float16", "softmax 2x4096 in float16", Trial("float16")),
    Fault("_joins_inside_a_block", "Concat 2x3x3x2 2x5x3x2 dim=1", BEFORE),
    Fault("_joins_in_swapped_order", "softmax after a Concat of one column"),
    Fault("_joins_in_swapped_order", "BatchNorm of the last axis after a Concat of one channel"),
    *(
        Fault("_reads_shape_of_reused_buffer", f"{name}_like of a reused", ONLY_ONE_TRAINED)
        for name in ("zeros", "ones", "reshape")
    ),
    Fault("_has_zero_gradient", "a Convolution whose gradient is known", Trial(frozen=("convolution1_weight",))),
    Fault("_reshapes_a_volume", "Flatten of a volume, then Reshape"),
    Fault("_reshapes_a_volume", "Reshape of a volume, then Activation"),
    Fault("_reshapes_a_volume", "Flatten and softmax after a broadcast in 3-D"),
    Fault("_reshapes_an_output", "reshape_like 2x8x3x2 8x12", AFTER),
    Fault("_with_variables_copied", "a sum with a constant input", CallTrial(form="hybridized")),
    Fault("_reshapes_a_gradient", "Reshape between a BatchNorm and a Convolution"),
    Fault("_normalises_one_pixel", "BatchNorms of one pixel", width=16),
    Fault("_slices_channels", "slice 2x16x3x2 begin=(0,3,1)", AFTER),
    Fault("with_corrected_bodies", "PReLU in foreach"),
    Fault("with_corrected_bodies", "PReLU in while_loop", CallTrial(form="hybridized")),
    Fault("_with_gradients_for_all_states", "PReLU in while_loop", CallTrial(form="hybridized", frozen=("state",))),
    Fault("with_corrected_bodies", "PReLU in cond", CallTrial(form="hybridized")),
    Fault("_classic_reduction", "np.max(x, axis=1) 3x3 ties", CALL),
    Fault("_moment", "np.std(x, axis=1) 2x3x2", CALL),
    Fault("_is_faulty_norm", "np.linalg.norm(x, 2) 3x4", CALL),
    Fault("_with_scalar_as_tensor", "np.where(y, x, 2.0)", CALL),
    Fault("_horner", "np.polyval", CallTrial(frozen=("x",))),
    Fault("_broadcasts_inner_axes", "np.matmul(x, y) 2x1x2x3", CALL),
    Fault("_has_diagonal_or_broadcast", "np.einsum('...j,...j->...', x, y, optimize=False) 2x3x4 1x3x4", CALL),
    Fault("_for_one_column", "np.linalg.solve(x, y) 3x3 3 ", CALL),
    Fault("_determinant", "np.linalg.det(x) 2x2 singular", CALL),
    Fault("_rotation", "np.rot90(x) ", CALL),
    Fault("_counts_from_the_end", "np.cumsum(x, axis=-1)", CALL),
    Fault("_concatenation", "np.hstack([x, y]) 4 4", CallTrial(form="bound", frozen=("x",))),
    Fault("_padded_by_index", "np.pad(x, ((1, 2), (2, 0)), 'reflect')", CALL),
]


class _Uncorrected:
    """The audit of one fault, with its correction left out."""

    def __init__(self, fault: Fault) -> None:
        self._fault, self._audit = fault, fault.audit()
        self.case, self.trials = self._audit.case, [fault.trial]

    def faults(self, trial: Trial | CallTrial, runner: str) -> list[str]:
        matches = Rule.matches

        def others_match(rule: Rule, facts: Facts) -> list[Node]:
            return [] if self._fault.names(rule) else matches(rule, facts)

        with mock.patch.object(Rule, "matches", others_match):
            return self._audit.faults(trial, runner)


def not_needed() -> Iterator[Fault]:
    """The faults of this processor's kernels whose cases pass even without their corrections."""
    cases()  # Built once, ahead of the forks
    for fault in FAULTS:
        if fault.is_present:  # Each has a process of its own, since some overwrite memory.
            job = functools.partial(_Uncorrected, fault), fault.runner
            with contextlib.closing(results([job], patience=10)) as found:
                if not next(found)[2]:
                    yield fault
