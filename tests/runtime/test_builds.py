import sys

import pytest

from mxtrain.errors import ContextError
from mxtrain.runtime import builds


@pytest.fixture
def site(tmp_path, monkeypatch):
    def install(*names):
        for name in names:
            (tmp_path / f"{name}.dist-info").mkdir()
        monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])

    return install


def test_packages_that_only_start_with_mxnet_are_not_builds(site):
    site("mxnet_cu112-1.9.1", "mxnet_model_server-1.0.8")
    assert builds.installed_wheels() == {"mxnet-cu112": "1.9.1"}
    assert builds.overlap() is None


def test_two_wheels_are_named_with_the_command_that_mends_them(site):
    site("mxnet-1.9.1", "mxnet_cu117-1.9.1")
    assert "pip uninstall -y mxnet mxnet-cu117 && MXTRAIN_MXNET=cu117 pip install ." in builds.overlap()


@pytest.mark.parametrize(
    ("library", "remedy"),
    [
        ("libgomp.so.1", "apt-get install libgomp1"),
        ("libquadmath.so.0", "apt-get install libquadmath0"),
        ("libcuda.so.1", "no NVIDIA driver"),
        ("libcudnn.so.8", "MXTRAIN_MXNET=cu117"),
        ("libopenblas.so.0", "afresh"),
    ],
)
def test_a_missing_library_is_named_with_its_remedy(library, remedy):
    with pytest.raises(ContextError, match=library) as caught, builds.loading():
        raise OSError(f"{library}: cannot open shared object file: No such file or directory")
    assert remedy in str(caught.value) and isinstance(caught.value, ImportError)


@pytest.mark.parametrize(("wheel", "loaded"), [("mxnet_cu117", True), ("mxnet", False)])
def test_nvidias_libraries_are_loaded_for_a_cuda_build_only(python, tmp_path, wheel, loaded):
    (tmp_path / f"{wheel}-1.9.1.dist-info").mkdir()
    library = tmp_path / "nvidia/cuda_runtime/lib/libcudart.so.11.0"
    library.parent.mkdir(parents=True)
    library.write_text("damaged")
    done = python("-c", "from mxtrain.runtime import builds\nwith builds.loading(): pass")
    assert ("libcudart.so.11.0" in done.stderr, done.returncode) == (loaded, int(loaded))
