import numpy as np
import pytest
from nets import S

import mxtrain as mt

GOOD = {"frames": np.zeros((7, 2, 6)), "label": [[1, 2], [3, -1]], "length": [7, 5]}
CTC = S.ctc_loss(S.var("frames"), S.var("label"), S.var("length"), use_data_lengths=True, blank_label="last", name="it")
LAST = S.SequenceLast(S.var("frames"), S.var("length"), use_sequence_length=True, name="it")


@pytest.mark.parametrize(
    ("net", "bad", "message"),
    [
        (CTC, {"label": [[1, 2], [1e6, 1]]}, "label holds 1.* at row 1.*from 0 to 5"),
        (CTC, {"length": [28, 7]}, "length holds 28.0 at row 0.*from 0 to 7"),
        (LAST, {"length": [7, 0]}, "length holds 0.0 at row 1.*from 1 to 7"),
    ],
)
def test_indices_that_would_crash_mxnet_are_refused(net, bad, message):
    shapes = {"frames": mt.Spec((7, 2, 6), batch_axis=1), "label": (2, 2), "length": (2,)}
    session = mt.Session(net, {name: shapes[name] for name in net.list_arguments()}, labels=[])
    assert len(session.predict(GOOD)[0]) == 2
    with pytest.raises(mt.InputError, match=message):
        session.predict(GOOD | bad)
