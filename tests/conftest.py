"""What all tests share: the `context` fixture, the `gpu` marker, a child Python and a quick hypothesis profile."""

import gc
import os
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, settings

from mxtrain.errors import ContextError
from mxtrain.runtime import repairs

repairs.install()
if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):  # Each takes its share of the cores.
    os.environ.setdefault("MXTRAIN_LOCAL_WORKERS", workers)
pytest.register_assert_rewrite("contract")

settings.register_profile(
    "quick", max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


SMOKE = (
    *("runtime/test_repairs.py", "commands/test_run.py", "data/test_dataset.py", "data/test_other_arrays.py"),
    *("metrics/", "optim/test_updater.py", "backends/test_contract.py", "storage/test_files.py"),
    *("storage/test_numpy_mode.py", "monitor/test_executors.py", "test_cli.py", "test_docs.py"),
    "session/test_guards.py",  # The guards read bytecode.
)


def pytest_itemcollected(item):
    if item.nodeid.removeprefix("tests/").startswith(SMOKE):
        item.add_marker("smoke")


def resolve(name):
    from mxtrain.runtime.contexts import resolve_context

    return resolve_context(name)


def pytest_addoption(parser):
    parser.addoption("--context", default="cpu", help="the context that tests run on: cpu (default), gpu, gpu:1, ...")


def pytest_sessionstart(session):
    import nets

    from mxtrain.session.choice import place

    try:
        [nets.CONTEXT] = place(session.config.getoption("--context"), "auto", None, False, distributed=False).contexts
    except ContextError as error:
        raise pytest.UsageError(str(error)) from None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        try:
            resolve("gpu")
        except ContextError as error:
            pytest.skip(str(error))


@pytest.fixture(scope="session")
def context(request):
    """The `mx.Context` that `--context` names."""
    return resolve(request.config.getoption("--context"))


@pytest.fixture(scope="module")
def end_prefetching():
    """End each PrefetchingIter. Its threads would keep it, and its C++ iterators' threads, alive until Python exits."""
    import mxnet as mx

    yield
    for iterator in [item for item in gc.get_objects() if type(item) is mx.io.PrefetchingIter]:
        for ready in iterator.data_ready:  # A thread that is still reading would miss the request to end.
            assert ready.wait(60)
        iterator.__del__()


@pytest.fixture
def python(tmp_path):
    """Run a child Python in a temporary folder. Keywords are environment variables, and None removes one."""

    def run(*args, **variables):
        env = {name: value for name, value in {**os.environ, **variables}.items() if value is not None}
        command = [sys.executable, *map(str, args)]
        return subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=300)

    return run
