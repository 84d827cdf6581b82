"""Parameter files: every format, against each format's own library, and every way in which one goes wrong."""

import gzip
import io
import json
import os
import pickle
import resource
import signal
import struct
import sys
import tracemalloc
import zipfile

import h5py
import mxnet as mx
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import mxtrain as mt
from mxtrain.atomic import WriteError, atomic_write
from mxtrain.storage.files import convert

SUFFIXES = [".params", ".npz", ".h5", ".safetensors"]
DTYPES = ["float16", "float32", "float64", "uint8", "int8", "int32", "int64", "bool"]
SAMPLE = {"fc_weight": np.arange(6, dtype="float32").reshape(2, 3), "ids": np.array([2**24 + 1, -5])}
every_format = pytest.mark.parametrize("suffix", SUFFIXES)


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        values = found[name].asnumpy() if isinstance(found[name], mx.nd.NDArray) else found[name]
        assert (values.dtype, values.shape, values.tobytes()) == (array.dtype, array.shape, array.tobytes())


def stock_load(path):
    if path.suffix == ".h5":
        with h5py.File(path) as file:
            return {name: file[name][()] for name in file}
    if path.suffix == ".npz":
        with np.load(path) as file:
            return dict(file)
    return (mx.nd.load if path.suffix == ".params" else safetensors.numpy.load_file)(str(path))


def stock_save(path, values):
    if path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file.update(values)
    elif path.suffix == ".npz":
        np.savez(path, **values)
    elif path.suffix == ".params":
        mx.nd.save(str(path), {name: mx.nd.array(array, dtype=array.dtype) for name, array in values.items()})
    else:
        safetensors.numpy.save_file(values, str(path))


def params_file(*records, names=(b"w",)):
    named = b"".join(struct.pack("<Q", len(name)) + name for name in names)
    return struct.pack("<3Q", 0x112, 0, len(records)) + b"".join(records) + struct.pack("<Q", len(names)) + named


def safetensors_file(dtype, shape, data):
    header = json.dumps({"w": {"dtype": dtype, "shape": shape, "data_offsets": [0, len(data)]}}).encode()
    return struct.pack("<Q", len(header)) + header + data


def zip_file(name, data):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(name, data)
    return buffer.getvalue()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


@every_format
@given(
    values=st.dictionaries(
        st.text("ab_é中 0:", min_size=1, max_size=6).map("w.".__add__),
        arrays.arrays(st.sampled_from(DTYPES), arrays.array_shapes(max_side=3)),
        min_size=1,
        max_size=3,
    )
)
def test_each_format_agrees_with_its_own_library_both_ways(folder, suffix, values):
    path = folder / f"both{suffix}"
    mt.save_params(values, path)
    assert_same(stock_load(path), values)
    stock_save(path, values)
    assert_same(mt.load_params(path), values)


def test_params_file_has_the_bytes_that_mxnet_writes(tmp_path):
    mt.save_params(SAMPLE, tmp_path / "ours.params")
    stock_save(tmp_path / "stock.params", SAMPLE)
    assert (tmp_path / "ours.params").read_bytes() == (tmp_path / "stock.params").read_bytes()


@every_format
def test_format_is_found_from_the_bytes_and_any_context_is_saved(tmp_path, suffix):
    values = {"file": np.ones(2, "float32"), "allow_pickle": np.zeros(1, "float32"), "a/b": np.ones(1, "float32")}
    mt.save_params({name: mx.nd.array(a, mx.cpu(1)) for name, a in values.items()}, tmp_path / f"a{suffix.upper()}")
    with mx.cpu(2):
        loaded = mt.load_params((tmp_path / f"a{suffix.upper()}").rename(tmp_path / "download.bin"))
    assert_same(loaded, values)
    assert {array.context for array in loaded.values()} == {mx.cpu()}


@every_format
def test_nothing_and_empty_arrays_round_trip(tmp_path, suffix):
    mt.save_params({}, path := tmp_path / f"a{suffix}")
    assert mt.load_params(path) == {}
    mt.save_params({"w": np.zeros((0, 3), "float32")}, path)
    assert mt.load_params(path)["w"].shape == (0, 3)


@every_format
def test_convert_keeps_keys_so_that_stock_mxnet_loads_a_round_trip(tmp_path, suffix):
    stock_save(tmp_path / "a.params", {"arg:w": SAMPLE["fc_weight"], "aux:n": SAMPLE["ids"]})
    convert(tmp_path / "a.params", tmp_path / f"b{suffix}")
    convert(tmp_path / f"b{suffix}", tmp_path / "c-0001.params")
    arguments, states = mx.model.load_params(str(tmp_path / "c"), 1)
    assert_same(arguments, {"w": SAMPLE["fc_weight"]})
    assert_same(states, {"n": SAMPLE["ids"]})
    assert set(mt.load_params(tmp_path / f"b{suffix}")) == {"w", "n"}


@pytest.mark.parametrize(
    "header",
    [
        struct.pack("<3I3I", 2, 1, 2, 1, 0, 0),
        struct.pack("<2I2q3I", 0xF993FAC8, 2, 1, 2, 1, 0, 0),
        struct.pack("<3I2q3I", 0xF993FAC9, 0, 2, 1, 2, 2, 3, 0),
    ],
    ids=["before 0.11", "0.11", "saved on gpu(3)"],
)
def test_old_and_gpu_files(tmp_path, header):
    (path := tmp_path / "a.params").write_bytes(params_file(header + struct.pack("<2f", 1.5, -2)))
    if not mx.context.num_gpus():  # With some cards but no gpu(3), MXNet's own reader aborts the process.
        assert stock_load(path)["w"].asnumpy().tolist() == [[1.5, -2]]
    loaded = mt.load_params(path)["w"]
    assert (loaded.asnumpy().tolist(), loaded.context) == ([[1.5, -2]], mx.cpu())


def test_file_from_numpy_mode(tmp_path):
    with mx.np_shape(True):
        mx.nd.save(str(tmp_path / "a.params"), {"w": mx.nd.ones((2,)), "scalar": mx.nd.full((), 3)})
    assert_same(mt.load_params(tmp_path / "a.params"), {"w": np.ones(2, "f4"), "scalar": np.array([3], "f4")})


@pytest.mark.parametrize("storage", ["row_sparse", "csr"])
@pytest.mark.parametrize("scale", [0, 1])
def test_sparse_arrays(tmp_path, storage, scale):
    dense = scale * np.array([[0, 0], [1, 2], [0, 0], [0, 3]], "float32")
    mx.nd.save(str(tmp_path / "a.params"), {"w": mx.nd.array(dense).tostype(storage)})
    assert_same(mt.load_params(tmp_path / "a.params"), {"w": dense})
    convert(tmp_path / "a.params", tmp_path / "a.npz")
    assert_same(stock_load(tmp_path / "a.npz"), {"w": dense})


def test_sparse_array_that_was_saved_while_still_being_computed(tmp_path):
    header = struct.pack("<3I2qI2q3I2Iq", 0xF993FAC9, 1, 2, 0, 1, 2, 2, 1, 1, 0, 0, 6, 1, 1)  # It claims 0 stored rows.
    (path := tmp_path / "a.params").write_bytes(params_file(header + struct.pack("<fq", 5, 1)))
    for loaded in stock_load(path), mt.load_params(path):
        assert loaded["w"].asnumpy().tolist() == [[0], [5]]


def test_bfloat16_becomes_float32(tmp_path):
    bits = struct.pack("<2H", 0x3FC0, 0xC000)
    for data in (
        safetensors_file("BF16", [2], bits),
        params_file(struct.pack("<3Iq3I", 0xF993FAC9, 0, 1, 2, 1, 0, 12) + bits),
    ):
        (tmp_path / "a").write_bytes(data)
        assert_same(mt.load_params(tmp_path / "a"), {"w": np.array([1.5, -2], "float32")})


def test_compressed_fortran_and_big_endian_arrays(tmp_path):
    weight = SAMPLE["fc_weight"]
    np.savez_compressed(tmp_path / "a.npz", f=np.asfortranarray(weight), b=weight.astype(">f4"))
    convert(tmp_path / "a.npz", tmp_path / "a.params")
    assert_same(stock_load(tmp_path / "a.params"), {"f": weight, "b": weight})
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("layer/w", data=np.zeros(100_000, ">f4"), compression="gzip")
    assert_same(mt.load_params(tmp_path / "a.h5"), {"layer/w": np.zeros(100_000, "float32")})


ONE = struct.pack("<3Iq3If", 0xF993FAC9, 0, 1, 1, 1, 0, 0, 1.0)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:12\nsize 5\n", "git lfs pull"),
        (b"\xef\xbb\xbf\n\n<!DOCTYPE html><html>Not found</html>", "web page"),
        (gzip.compress(params_file(ONE), mtime=0), "Unpack"),
        (zip_file("resnet.params", params_file(ONE)), "resnet.params. Unpack"),
        (zip_file("archive/data.pkl", b""), "PyTorch"),
        (pickle.dumps({"w": 1}), "pickle"),
        (b'{\n  "nodes": []}', "graph"),
        (b"epoch,loss\n1,0.5\n", "unsupported"),
        (params_file(ONE, names=()), "no names"),
        (params_file(ONE, ONE, names=(b"w", b"w")), "two arrays named 'w'"),
        (params_file(ONE, ONE, names=(b"arg:w", b"aux:w")), "named 'w'"),
        (params_file(ONE) + b"more", "4 bytes follow"),
        (safetensors_file("I16", [1], b"ab"), "'w' has the element type int16"),
        (safetensors_file("F8_E4M3", [1], b"a"), "'w' has the element type F8_E4M3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_error_names_the_file_and_the_cause(tmp_path, data, cause):
    (tmp_path / "net.params").write_bytes(data)
    with pytest.raises(mt.FormatError, match=f"net.params: .*{cause}"):
        mt.load_params(tmp_path / "net.params")


def test_missing_file_empty_folder_and_pickled_array(tmp_path):
    with pytest.raises(mt.FormatError, match="absent.npz: No such file"):
        mt.load_params(tmp_path / "absent.npz")
    with pytest.raises(mt.FormatError, match="no checkpoint"):
        mt.load_params(tmp_path)
    np.savez(tmp_path / "a.npz", w=np.array([{}]))
    with pytest.raises(mt.FormatError, match="'w' is a pickle"):
        mt.load_params(tmp_path / "a.npz")


@every_format
def test_truncated_file_is_named_with_the_cause(tmp_path, suffix):
    stock_save(path := tmp_path / f"net{suffix}", SAMPLE)
    data = path.read_bytes()
    for size in range(len(data) - 1, 9, -max(1, len(data) // 150)):
        path.write_bytes(data[:size])
        with pytest.raises(mt.FormatError, match=f"net{suffix}: .*truncated"):
            mt.load_params(path)


@pytest.mark.parametrize("claim", ["count", "shape", "name", "npz", "safetensors", "hdf5"])
def test_a_header_that_claims_too_much_takes_no_memory(tmp_path, claim):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (10**8,)})
    with h5py.File(hdf5 := io.BytesIO(), "w") as file:
        file.create_dataset("w", (10**8,), "float32")
    files = {
        "count": struct.pack("<3Q", 0x112, 0, 5_000_000) + bytes(76),
        "shape": params_file(struct.pack("<3Iq3I", 0xF993FAC9, 0, 1, 10**8, 1, 0, 0)),
        "name": params_file(ONE)[:-9] + struct.pack("<Q", 10**9),
        "npz": zip_file("w.npy", header.getvalue()),
        "safetensors": safetensors_file("F32", [10**8], b"abcd"),
        "hdf5": hdf5.getvalue(),
    }
    (tmp_path / "a").write_bytes(files[claim])
    load = mt.load_params
    tracemalloc.start()
    try:
        with pytest.raises(mt.FormatError, match="truncated or damaged"):
            load(tmp_path / "a")
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("suffix", [".params", ".npz", ".safetensors"])
@given(
    edits=st.lists(
        st.tuples(st.floats(0, 1), st.binary(max_size=4), st.sampled_from([0, 0, 0, 3])), min_size=1, max_size=3
    )
)
def test_a_mutated_file_loads_or_raises_format_error(folder, suffix, edits):
    stock_save(path := folder / f"mutated{suffix}", SAMPLE)
    if suffix == ".params":
        eye = mx.nd.eye(3)
        mx.nd.save(str(path), {"dense": eye, "rows": eye.tostype("row_sparse"), "csr": eye.tostype("csr")})
    data = bytearray(path.read_bytes())
    for place, patch, cut in edits:
        start = int(place * len(data))
        data[start : start + len(patch) + cut] = patch
    path.write_bytes(data)
    try:
        loaded = mt.load_params(path)
    except mt.FormatError as error:
        assert path.name in str(error)
    else:
        assert sum((a if a.stype == "default" else a.data).asnumpy().nbytes for a in loaded.values()) <= len(data)
        if suffix == ".npz":  # It has checksums.
            assert_same(loaded, {name: SAMPLE[name] for name in loaded})


@pytest.mark.parametrize(("suffix", "package"), [(".h5", "h5py"), (".safetensors", "safetensors")])
def test_missing_extra(tmp_path, monkeypatch, suffix, package):
    mt.save_params(SAMPLE, path := tmp_path / f"a{suffix}")
    monkeypatch.setitem(sys.modules, package, None)
    for call in (lambda: mt.load_params(path), lambda: mt.save_params(SAMPLE, path)):
        with pytest.raises(mt.FormatError, match=f"a{suffix} needs.*pip install {package}"):
            call()


def test_refused_saves_leave_nothing(tmp_path):
    with pytest.raises(mt.FormatError, match=r"a\.pt.*\.safetensors"):
        mt.save_params(SAMPLE, tmp_path / "a.pt")
    with pytest.raises(mt.InputError, match="Expected a path"):
        mt.save_params("a.npz", SAMPLE)
    with pytest.raises(mt.InputError, match="'a/b'"):
        mt.save_params({"a": np.ones(1), "a/b": np.ones(1)}, tmp_path / "a.h5")
    with pytest.raises(mt.InputError, match="name"):
        mt.save_params({"a\0b": np.ones(1)}, tmp_path / "a.npz")
    assert not os.listdir(tmp_path)


@every_format
def test_a_write_that_runs_out_of_room_keeps_the_old_file(tmp_path, suffix):
    mt.save_params(SAMPLE, path := tmp_path / f"a{suffix}")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))
    try:
        with pytest.raises(WriteError, match=f"a{suffix}: .*too large"):
            mt.save_params({"w": np.ones(200_000)}, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert_same(mt.load_params(path), SAMPLE)
    assert os.listdir(tmp_path) == [path.name]


@every_format
def test_saving_keeps_permissions_and_links(tmp_path, suffix):
    mt.save_params({}, path := tmp_path / "new" / f"a{suffix}")
    (tmp_path / "plain").touch()
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode
    path.chmod(0o640)
    (link := tmp_path / f"link{suffix}").symlink_to(path)
    mt.save_params(SAMPLE, link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640
    assert_same(stock_load(path), SAMPLE)


def test_atomic_write_shows_nothing_until_it_ends_well(tmp_path):
    (path := tmp_path / "a").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as file:
        file.write(b"new")
        file.flush()
        assert path.read_bytes() == b"old"
        raise KeyboardInterrupt
    assert (os.listdir(tmp_path), path.read_bytes()) == (["a"], b"old")
    with pytest.raises(mt.InputError, match="folder"), atomic_write(tmp_path):
        pass
