"""The audit's cases of `mx.np` on a card, against NumPy and finite differences."""

import mxnet as mx
import pytest
from audit.calls import CallAudit
from audit.numpy_cases import numpy_cases

# MXNet's Python drops `constant_values` before any context sees it.
CASES = [case for case in numpy_cases() if "constant_values" not in case.name]
PARTS = 8


@pytest.mark.parametrize("part", range(PARTS))
def test_values_gradients_and_second_derivatives_are_right_or_refused(part, gpu):
    faults = {}
    for case in CASES[part::PARTS]:
        audit, at_kink = CallAudit(case), case.name.endswith(("of zeros", "of a constant", "singular"))
        for trial in audit.trials:
            if trial.form == "imperative" and trial.gradient in ("added", "" if at_kink else "second"):
                with mx.Context(gpu):
                    faults[case.name, str(trial)] = audit.faults(trial, "mxnet")
    assert faults and not {key: found for key, found in faults.items() if found}
