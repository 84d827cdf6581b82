import gzip
import io
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mxtrain as mt

GOOD = b"\0\0\x08\x02" + struct.pack(">II", 2, 3) + bytes(range(6))


def zipped(data, names=("folder/data", "__MACOSX/._data")):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def gzipped(data):
    return gzip.compress(data, mtime=0)


@pytest.fixture
def read(tmp_path):
    def read(data, name="data.idx"):
        (tmp_path / name).write_bytes(data)
        return mt.read_idx(tmp_path / name)

    return read


@pytest.mark.parametrize(("code", "letter"), [(8, "B"), (9, "b"), (11, "h"), (12, "i"), (13, "f"), (14, "d")])
def test_every_element_type(read, code, letter):
    values = [1, 200 if letter == "B" else -100]
    array = read(struct.pack(f">HBBI2{letter}", 0, code, 1, 2, *values))
    assert array.tolist() == values and array.dtype == np.dtype(letter) and array.flags.writeable


@pytest.mark.parametrize("name", ["train-images.idx3-ubyte", "train-images-idx3-ubyte.gz"])
@pytest.mark.parametrize(
    "data", [GOOD, gzipped(GOOD), gzipped(gzipped(GOOD)), zipped(GOOD), zipped(gzipped(GOOD))], ids=range(5)
)
def test_the_bytes_decide_and_not_the_name(read, name, data):
    assert read(data, name).tolist() == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize(
    ("message", "data"),
    [
        ("web page", b"<!DOCTYPE html><html>404</html>"),
        ("web page", gzipped("\ufeff\n<HTML>".encode())),
        ("Git LFS", b"version https://git-lfs.github.com/spec/v1\n"),
        ("empty", b""),
        ("starts with", b"1,2,3\n"),
        ("inside its header", GOOD[:7]),
        ("6 bytes, more than the file holds", GOOD[:-1]),
        ("6 bytes, but it holds 5", gzipped(GOOD[:-1])),
        ("holds more", GOOD + b"\0"),
        ("truncated", gzipped(GOOD)[:-4]),
        ("CRC", gzipped(GOOD)[:-8] + bytes(8)),
        ("archive of 2 files", zipped(GOOD, "ab")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_the_cause(read, message, data):
    with pytest.raises(mt.FormatError, match=f"data.idx.*{message}"):
        read(data)


@pytest.mark.parametrize("pack", [bytes, gzipped, lambda data: gzipped(gzipped(gzipped(data)))])
def test_a_huge_claim_takes_no_memory(read, pack):
    tracemalloc.start()
    with pytest.raises(mt.FormatError, match="1000000000 bytes"):
        read(pack(b"\0\0\x08\x01" + struct.pack(">I", 10**9) + bytes(10)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**7


@pytest.mark.parametrize("pack", [bytes, gzipped, zipped])
@given(place=st.integers(0, 300), byte=st.integers(0, 255), cut=st.booleans())
def test_a_mutated_file_is_read_or_refused_by_name(read, pack, place, byte, cut):
    data = bytearray(pack(GOOD))
    place %= len(data)
    data[place : None if cut else place + 1] = [byte]
    try:
        array = read(data)
    except mt.MXTrainError as error:
        assert "data.idx" in str(error)
    else:
        assert array.tobytes() == (data[12:] if pack is bytes else GOOD[12:])


def test_a_missing_file(tmp_path):
    with pytest.raises(mt.InputError, match="absent does not exist"):
        mt.read_idx(tmp_path / "absent")
