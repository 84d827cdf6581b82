import platform
import re

import numpy as np

from mxtrain.runtime import contexts


def test_the_report_has_the_versions_and_a_real_step(python):
    done = python("-m", "mxtrain", "doctor", OMP_NUM_THREADS="1")
    for words in (platform.python_version(), np.__version__, "1.9.1", "removed NumPy names", "OMP_NUM_THREADS=1"):
        assert words in done.stdout
    before, after = re.search(r"cpu +ok: .* from (\S+) to (\S+)", done.stdout).groups()
    assert 0 < float(after) < float(before)
    assert "gpu:0" in done.stdout
    assert done.returncode == (contexts.is_cuda_build() and not re.search(r"gpu:\d+ +ok", done.stdout))


def test_a_context_that_was_asked_for_must_work(python):
    done = python("-m", "mxtrain", "doctor", "--context", "gpu:99")
    assert done.returncode == 1 and "PROBLEM: gpu:99 can't be used" in done.stdout


def test_doctor_works_when_mxnet_cannot_load(python, tmp_path):
    (tmp_path / "libmxnet.so").write_text("not a library")
    for wheel in ("mxnet", "mxnet_cu117"):
        (tmp_path / f"{wheel}-1.9.1.dist-info").mkdir()
    done = python("-m", "mxtrain", "doctor", MXNET_LIBRARY_PATH=str(tmp_path / "libmxnet.so"))
    assert (done.returncode, done.stderr) == (1, "")
    assert "MXNet can't be loaded" in done.stdout
    assert "pip uninstall -y mxnet mxnet-cu117" in done.stdout
