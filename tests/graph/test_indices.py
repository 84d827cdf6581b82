import mxnet as mx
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


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"label": [[1, 2], [3, 3]], "length": [7, 2]}, "can't align row 1: its label takes 3 frames.* has 2"),
        ({"label": [[1, 5], [3, 3]]}, r"holds 5 at row 0, position \(1,\).*5 is the blank"),
    ],
)
def test_a_ctc_label_must_fit_its_frames(bad, message):
    shapes = {"frames": mt.Spec((7, 2, 6), batch_axis=1), "label": (2, 2), "length": (2,)}
    session = mt.Session(CTC, shapes, labels=[])
    assert np.all(session.predict(GOOD | {"length": [2, 1]})[0] > 0)
    with pytest.raises(mt.InputError, match=message):
        session.predict(GOOD | bad)


@pytest.mark.parametrize(("trace", "hybridized"), [(True, False), (False, False), (False, True)])
def test_gluons_ctc_loss_refuses_a_row_that_cannot_be_aligned(trace, hybridized):
    loss, block = mx.gluon.loss.CTCLoss(label_layout="TN"), mx.gluon.nn.Dense(3, flatten=False)
    loss.hybridize(hybridized)
    session = mt.Session(block, {"data": (2, 2, 4)}, labels={"label": (2, 2)}, loss=loss, trace=trace)
    batch = {"data": np.ones((2, 2, 4)), "label": np.array([[0, 1], [1, -1]])}
    assert session.step(batch, update=False).loss > 0
    with pytest.raises(mt.InputError, match="can't align row 1"):
        session.step(batch | {"label": np.array([[0, 1], [1, 1]])}, update=False)


def test_a_one_hot_label_may_mark_a_position_only_if_the_head_ignores_it():
    def step(**options):
        net = S.SoftmaxOutput(S.var("data"), S.var("label"), multi_output=True, ignore_label=255, **options)
        session = mt.Session(net, {"data": (1, 2, 2)}, labels={"label": (1, 2, 2)})
        batch = {"data": np.zeros((1, 2, 2)), "label": [[[1, 255], [0, 255]]]}
        return session.step(batch, update=False, fetch="data_backward")

    result = step(use_ignore=True)
    assert result.fetched["data_backward"].tolist() == [[[-0.5, 0], [0.5, 0]]]
    assert result.loss == pytest.approx(np.log(2))
    with pytest.raises(mt.InputError, match=r"holds 255.0 at row 0, position \(0, 1\).*use_ignore"):
        step()


@pytest.mark.parametrize(
    "renumbered", [S.broadcast_add, lambda ids, table: S.take(table, ids)], ids=["offsets", "table"]
)
def test_ids_that_parameters_renumber_are_checked(renumbered):
    net = S.Embedding(
        renumbered(S.var("x"), S.var("table", shape=(2,), dtype="float32")), input_dim=3, output_dim=1, name="e"
    )
    params, ids = {"table": np.array([0.0, 1]), "e_weight": np.arange(3.0)[:, None]}, np.array([[0, 1]])
    session, executor = mt.Session(net, {"x": (1, 2)}, params=params), mt.bind(net, {"x": (1, 2)}, params=params)
    assert session.predict(ids)[0].ravel()[1] in (1, 2)
    session.params["table"][1] = executor.arg_dict["table"][1] = 50
    for run in (session.predict, lambda ids: executor.forward(x=mx.nd.array(ids))):
        with pytest.raises(mt.InputError, match="holds 5[01].0 at row 0.*from 0 to 2"):
            run(ids)
