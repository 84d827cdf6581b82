"""NDArrays on a card, against NumPy."""

import ctypes
import gc
import logging
import pickle
import re
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as shapes
from mxnet import nd
from mxnet.base import _LIB
from numpy.testing import assert_allclose, assert_array_equal

from mxtrain.backends.torch import arrays, host
from mxtrain.backends.torch.context import patches

DTYPES = ["float16", "float32", "float64", "uint8", "int8", "int32", "int64"]


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_goes_up_computes_and_comes_down(gpu, dtype):
    values = np.arange(6, dtype=dtype).reshape(2, 3)
    array = nd.array(values, gpu, dtype)
    assert (array.context, array.shape, array.dtype, array.stype) == (gpu, (2, 3), values.dtype, "default")
    result = (array * 2 + array).sum(axis=0)
    assert (result.context, result.dtype) == (gpu, values.dtype)
    assert_array_equal(result.asnumpy(), (values * 3).sum(0))
    assert_array_equal(array.as_in_context(mx.cpu()).astype("float32").asnumpy(), values)


def test_an_integer_array_and_a_fraction_give_what_they_do_on_a_cpu(gpu):
    results = [(nd.array([1, 5, -3], context, "int32") * 2.5).asnumpy() for context in (gpu, mx.cpu())]
    assert_array_equal(*results)


def test_views_alias_and_results_of_operators_do_not(gpu):
    array = nd.zeros((3, 4), gpu)
    array[1][:] = 1
    array.reshape((12,))[8:10] += 2
    array.detach()[0:1] = 3
    for copy in nd.identity(array), nd.reshape(array, (12,)), nd.slice_axis(array, 0, 0, 1), nd.BlockGrad(array):
        copy[:] = -1
    assert_array_equal(array.asnumpy(), [[3] * 4, [1] * 4, [2, 2, 0, 0]])


@given(data=st.data())
def test_indexing_and_assignment_are_numpys(data):
    values = np.arange(60, dtype="float32").reshape(3, 4, 5)
    index = data.draw(shapes.basic_indices(values.shape) | shapes.integer_array_indices(values.shape))
    if not values[index].size:
        return
    array = nd.array(values, mx.gpu())
    assert_array_equal(array[index].asnumpy().ravel(), values[index].ravel())
    array[index] = values[index] = -1
    assert_array_equal(array.asnumpy(), values)


def test_out_may_be_an_input_and_must_fit(gpu):
    array = nd.array([[1, 2], [3, 4]], gpu)
    assert nd.transpose(array, out=array) is array
    assert_array_equal(array.asnumpy(), [[1, 3], [2, 4]])
    with pytest.raises(mx.MXNetError, match="out="):
        nd.exp(array, out=nd.zeros(3, gpu))


def test_what_mxnet_refuses_is_refused(gpu):
    for other in nd.ones((2, 1), gpu), nd.ones((2, 2), gpu, "float64"):
        with pytest.raises(mx.MXNetError):
            nd.elemwise_add(nd.ones((2, 2), gpu), other)
    with pytest.raises(mx.MXNetError, match=r"gpu\(0\), cpu\(0\)"):
        nd.ones(2, gpu) + nd.ones(2)


def test_operands_on_two_cards_are_refused(two_gpus):
    first, second = (nd.ones(2, context) for context in two_gpus)
    with pytest.raises(mx.MXNetError, match="same context"):
        first + second
    assert (first.as_in_context(two_gpus[1]) + second).context == two_gpus[1]


def test_saved_and_pickled_arrays_return_to_their_contexts(gpu, tmp_path, python):
    saved = {"card": nd.arange(4, ctx=gpu), "host": nd.ones((2, 1)), "rows": nd.eye(3, ctx=gpu).tostype("row_sparse")}
    nd.save(str(tmp_path / "a.params"), saved)
    buffer = (tmp_path / "a.params").read_bytes()
    for loaded in nd.load(str(tmp_path / "a.params")), nd.load_frombuffer(buffer), pickle.loads(pickle.dumps(saved)):
        for name, array in saved.items():
            assert (loaded[name].context, loaded[name].stype) == (array.context, array.stype)
            assert_array_equal(loaded[name].asnumpy(), array.asnumpy())
    code = "import mxtrain, mxnet, sys; a = mxnet.nd.load('a.params')['card']; print(a.context, 'torch' in sys.modules)"
    assert python("-c", code).stdout.split() == ["cpu(0)", "False"]


def test_a_seed_decides_a_cards_numbers_and_leaves_pytorchs_alone(gpu):
    def draws(seed):
        mx.random.seed(seed)
        return [nd.random.normal(shape=5, ctx=gpu).asnumpy().tolist() for _ in range(2)]

    device = arrays.device_of(0)
    torch.manual_seed(0)
    expected = torch.rand(3, device=device).tolist()
    torch.manual_seed(0)
    first = draws(1)
    assert torch.rand(3, device=device).tolist() == expected
    assert first == draws(1) != draws(2) and first[0] != first[1]


def test_each_card_has_its_own_numbers_unless_it_is_seeded_by_name(two_gpus):
    mx.random.seed(3)
    assert len({nd.random.uniform(ctx=context).asscalar() for context in two_gpus}) == 2
    for context in two_gpus:
        mx.random.seed(3, context)
    assert len({nd.random.uniform(ctx=context).asscalar() for context in two_gpus}) == 1


def test_an_operator_with_no_translation_runs_on_the_host_with_one_warning(gpu, caplog):
    host.warn_once.cache_clear()
    left, right = nd.array([[1, 2], [3, 4]], gpu), nd.array([[5, 6]], gpu)
    left.attach_grad()
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            with mx.autograd.record():
                diagonal = nd.linalg.extracttrian(left * 2)
            diagonal.backward(nd.array([1, 10, 100], gpu))
    assert [record.getMessage().split()[0] for record in caplog.records] == ["_linalg_extracttrian"]
    assert_array_equal(left.grad.asnumpy(), [[2, 0], [20, 200]])
    assert_array_equal(nd.khatri_rao(left, right).asnumpy(), [[5, 12], [15, 24]])


@pytest.mark.parametrize("by_default", [False, True])
def test_sparse_arrays_belong_to_the_card(gpu, by_default):
    dense = np.array([[0, 2, 0], [3, 0, 0]], "float32")
    matrix, weight = nd.sparse.csr_matrix(dense, ctx=gpu), nd.ones((3, 2), gpu)
    weight.attach_grad(stype="row_sparse")
    with gpu if by_default else mx.cpu(), mx.autograd.record():
        product = nd.sparse.dot(matrix, weight)
    product.backward()
    assert {array.context for array in (matrix, matrix.data, matrix.indices, product, weight.grad)} == {gpu}
    assert_array_equal(product.asnumpy(), dense @ np.ones((3, 2)))
    assert weight.grad.indices.asnumpy().tolist() == [0, 1]


@pytest.mark.parametrize(
    "call",
    [
        lambda data, bad: nd.take(data, bad, mode="raise"),
        lambda data, bad: nd.gather_nd(data, bad.reshape((1, -1))),
        lambda data, bad: nd.scatter_nd(data, bad.reshape((1, -1)), shape=(2, 2)),
        lambda data, bad: nd.SequenceLast(data, bad, use_sequence_length=True),
        lambda data, bad: nd.softmax_cross_entropy(data, bad),
    ],
)
def test_an_index_out_of_range_is_an_error_and_the_card_goes_on(gpu, call):
    with pytest.raises(mx.MXNetError, match="out of bounds"):
        call(nd.ones((2, 2), gpu), nd.array([1, 9], gpu)).asnumpy()
    assert nd.ones(2, gpu).sum().asscalar() == 2


def test_every_c_function_that_takes_an_array_is_supplied_or_guarded(gpu):
    array = nd.ones(2, gpu)
    header = (Path(mx.__file__).parent / "include" / "mxnet" / "c_api.h").read_text()
    declared = re.findall(r"MXNET_DLL int (\w+)\((.*?)\);", header, re.DOTALL)
    taking = {name for name, arguments in declared if "NDArrayHandle" in arguments and hasattr(_LIB, name)}
    only_give = re.compile("Create(None|$|Ex64|SparseEx64|FromShared)|FromDLPack|DataIter|Outputs|ExecutorReshape")
    untouched = {name for name in taking if isinstance(getattr(_LIB, name), ctypes._CFuncPtr)}
    assert {name for name in untouched if not only_give.search(name)} == set()
    assert "MXNDArrayGetData" in patches.UNSUPPLIED
    with pytest.raises(mx.MXNetError, match="MXNDArrayGetData"):
        _LIB.MXNDArrayGetData(array.handle, ctypes.byref(ctypes.c_void_p()))


def test_dlpack_shares_memory_with_pytorch(gpu):
    array = nd.zeros(3, gpu)
    tensor = arrays.tensor_of(array)
    if type(tensor) is not torch.Tensor:
        pytest.skip("this card's tensors have no memory of their own")
    torch.from_dlpack(array.to_dlpack_for_write()).add_(1)
    assert_allclose(nd.from_dlpack(array.to_dlpack_for_read()).asnumpy(), 1)


def test_a_long_loop_keeps_no_arrays(gpu):
    net = mx.gluon.nn.HybridSequential()
    net.add(mx.gluon.nn.Dense(4), mx.gluon.nn.BatchNorm())
    net.initialize(ctx=gpu)
    net.hybridize()
    trainer, counts = mx.gluon.Trainer(net.collect_params(), "adam"), []
    for _ in range(2):
        for _ in range(50):
            data = nd.ones((2, 3), gpu)
            data.attach_grad()
            with mx.autograd.record():
                loss = net(data)[0].square()
            loss.backward()
            trainer.step(2)
        tensors = sum(issubclass(type(item), torch.Tensor) for item in gc.get_objects())
        counts.append((len(arrays.TABLE), tensors))
    assert counts[1] <= counts[0]
