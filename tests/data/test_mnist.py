import functools
import gzip
import hashlib
import http.server
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

import mxtrain as mt
from mxtrain.data import mnist

SAMPLE = Path(mnist.__file__).with_name("fashion_sample")
NAMES = [f"{part}-{kind}-ubyte.gz" for part in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]
DEBIAN = Path("/usr/share/datasets/fashion-mnist")


def assert_is_the_sample(sets):
    for data, images, labels in zip(sets, NAMES[::2], NAMES[1::2], strict=True):
        x, y = data.batch(len(data))[0]
        pixels = np.frombuffer(gzip.decompress((SAMPLE / images).read_bytes()), np.uint8, offset=16)
        assert x.dtype == np.float32 and x.shape[1:] == (1, 28, 28)
        assert np.array_equal(x.ravel(), pixels / np.float32(255))
        assert y.tolist() == list(gzip.decompress((SAMPLE / labels).read_bytes())[8:])


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A loopback server whose /good holds the sample, /bad holds web pages, and /absent nothing."""
    root, requests = tmp_path / "served", []
    shutil.copytree(SAMPLE, root / "good")
    (root / "bad").mkdir()
    for name in NAMES:
        (root / "bad" / name).write_text("<html>Sign in</html>")

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *args):
            requests.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=root)) as httpd:
        url = f"http://127.0.0.1:{httpd.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("MXTRAIN_DATA", str(tmp_path / "cache"))
        monkeypatch.setattr(mnist, "_MIRRORS", {"mnist": [f"{url}/absent/", f"{url}/bad/", f"{url}/good/"]})
        monkeypatch.setitem(mnist._MD5, "mnist", [hashlib.md5((SAMPLE / n).read_bytes()).hexdigest() for n in NAMES])
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield url, requests
        httpd.shutdown()


def test_the_sample():
    train, test = mt.load_mnist("fashion-sample")
    assert (len(train), len(test)) == (3000, 1000)
    assert_is_the_sample([train, test])
    assert "Zalando SE" in (SAMPLE / "LICENSE").read_text()


@pytest.mark.skipif(not DEBIAN.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_the_script_cuts_the_shipped_sample(python, tmp_path):
    result = python(Path(__file__).parents[2] / "scripts/cut_fashion_sample.py", "--out", tmp_path)
    assert result.returncode == 0, result.stderr
    assert_is_the_sample(mt.load_mnist(tmp_path))


def test_a_folder_as_browsers_and_unpackers_leave_it(tmp_path):
    names = ["train-images.idx3-ubyte", "train-labels-idx1-ubyte (1).gz", "T10K-images-idx3-ubyte"]
    for name, saved in zip(NAMES, [*names, "t10k-labels-idx1-ubyte/t10k-labels.idx1-ubyte"], strict=True):
        data = (SAMPLE / name).read_bytes()
        (tmp_path / saved).parent.mkdir(exist_ok=True)
        (tmp_path / saved).write_bytes(gzip.decompress(data) if "train" in name else data)
    assert_is_the_sample(mt.load_mnist(str(tmp_path)))


@pytest.mark.parametrize(
    ("stand_in", "message"), [(NAMES[3], "3000 images.*1000 labels"), (NAMES[0], "should hold labels"), (None, "lacks")]
)
def test_a_folder_with_a_wrong_file(tmp_path, stand_in, message):
    folder = shutil.copytree(SAMPLE, tmp_path / "data")
    (folder / NAMES[1]).unlink()
    if stand_in:
        shutil.copy(SAMPLE / stand_in, folder / NAMES[1])
    with pytest.raises(mt.MXTrainError, match=message) as caught:
        mt.load_mnist(folder)
    assert "train-labels-idx1-ubyte" in str(caught.value)


def test_an_unknown_source():
    with pytest.raises(mt.InputError, match="fashion-sample, mnist, fashion-mnist"):
        mt.load_mnist("fashion")


def test_a_download_passes_over_bad_mirrors_and_happens_once(server, tmp_path, capfd):
    requests = server[1]
    assert_is_the_sample(mt.load_mnist("mnist"))
    assert {path.name for path in (tmp_path / "cache/mnist").iterdir()} == set(NAMES)
    assert {path.split("/")[1] for path in requests} == {"absent", "bad", "good"}
    requests.clear()
    assert len(mt.load_mnist("mnist")[0]) == 3000 and not requests
    assert capfd.readouterr() == ("", "")


def test_a_failed_download_says_which_files_to_put_where(server, tmp_path):
    options = {"cache": tmp_path / "other", "mirrors": [f"{server[0]}/absent", f"{server[0]}/bad"]}
    folder = tmp_path / "other/mnist"
    with pytest.raises(mt.InputError, match="(?s)404.*MD5") as caught:
        mt.load_mnist("mnist", **options)
    assert f"Put {', '.join(NAMES)} in {folder}" in str(caught.value) and not list(folder.iterdir())
    for name in NAMES:
        (folder / name).with_suffix("").write_bytes(gzip.decompress((SAMPLE / name).read_bytes()))
    assert_is_the_sample(mt.load_mnist("mnist", **options))


def test_a_terminal_gets_a_progress_bar(server, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    mt.load_mnist("mnist", mirrors=f"{server[0]}/good")
    assert "100%" in capsys.readouterr().err
