"""Build the package in each way, install it in a fresh environment and use it from elsewhere: `tox -e packaging`."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.packaging

ROOT = Path(__file__).parents[1]
USE = """
import sys
assert "mxtrain" not in sys.modules
import mxnet
import mxtrain as mt
print(mxnet.__version__, [len(part) for part in mt.load_mnist("fashion-sample")])
"""


def call(*command, cwd, check=True, **variables):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("MXTRAIN_", "PYTHONPATH"))}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env | variables, capture_output=True, text=True)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture
def checkout(tmp_path):
    """A git repository with the project's files as they are now."""
    folder = tmp_path / "checkout"
    for name in call("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).stdout.splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    for words in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
        call("git", *words.split(), cwd=folder)
    return folder


def build(checkout, kind, **variables):
    call(sys.executable, "-m", "build", f"--{kind}", cwd=checkout, **variables)
    return next((checkout / "dist").iterdir())


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git", "editable"])
def test_an_installation_works_outside_the_checkout(checkout, tmp_path, kind):
    source = {"git": [f"git+{checkout.as_uri()}"], "editable": ["-e", checkout]}.get(kind) or [build(checkout, kind)]
    call(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    python, pip, mxtrain = (tmp_path / "env/bin" / name for name in ("python", "pip", "mxtrain"))
    call(pip, "install", "--only-binary", "numpy", *source, cwd=tmp_path)
    if sys.version_info >= (3, 13):
        assert "pip install --no-deps mxnet==1.9.1" in call(mxtrain, "doctor", cwd=tmp_path, check=False).stdout
        call(pip, "install", "--no-deps", "mxnet==1.9.1", cwd=tmp_path)
    if kind != "editable":
        shutil.rmtree(checkout)

    assert call(python, "-c", USE, cwd=tmp_path).stdout == "1.9.1 [3000, 1000]\n"
    assert "Hook     on" in call(mxtrain, "doctor", cwd=tmp_path).stdout
    assert "AttributeError" in call(python, "-c", "import mxnet", cwd=tmp_path, check=False, MXTRAIN_NO_HOOK="1").stderr
    call(python, "-c", "import mxtrain, mxnet", cwd=tmp_path, MXTRAIN_NO_HOOK="1")

    call(pip, "uninstall", "-y", "mxtrain", cwd=tmp_path)
    assert not list((tmp_path / "env").glob("lib/*/site-packages/*mxtrain*"))


@pytest.mark.parametrize(("variant", "wheels"), [("", ["mxnet"]), ("cu117", ["mxnet-cu117"]), ("none", [])])
def test_the_wheel_holds_every_file_and_requires_the_chosen_mxnet(checkout, variant, wheels):
    files = set(call("git", "ls-files", "mxtrain", "mxtrain.pth", cwd=checkout).stdout.splitlines())
    with zipfile.ZipFile(build(checkout, "wheel", MXTRAIN_MXNET=variant)) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == files
        metadata = wheel.read(next(name for name in wheel.namelist() if name.endswith("/METADATA"))).decode()
    required = [
        line.split()[1].partition("==")[0] for line in metadata.splitlines() if line.startswith("Requires-Dist")
    ]
    assert [name for name in required if name.startswith("mxnet")] == wheels
    assert ("nvidia-cudnn-cu11" in required) == (variant == "cu117")


def test_an_unknown_variant_is_refused(checkout):
    done = call(sys.executable, "-m", "build", "--wheel", cwd=checkout, check=False, MXTRAIN_MXNET="cu12")
    assert done.returncode and "must be one of: cpu, cu117, none" in done.stdout + done.stderr
