"""Real jobs on loopback, with scripts that use nothing but MXNet's own KVStore."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from mxtrain.runtime import threads

STORE = """
import json, os, signal, subprocess, sys, time
import mxnet as mx

def total(store, value):
    out = mx.nd.zeros(1)
    store.pushpull("sum", mx.nd.array([value]), out=out)
    return float(out.asscalar())

def connect():
    store = mx.kv.create("dist_sync")
    store.init("sum", mx.nd.zeros(1))
    return store
"""


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def processes_in(folder):
    """The living processes whose working folder is `folder`: those of one test's job."""
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (entry / "cwd").readlink() == folder.resolve():
                found.append(int(entry.name))
    return found


@pytest.fixture
def start(tmp_path):
    """Start a job of two workers. Afterwards, check that it left no process."""
    launchers = []

    def launch(source, *options):
        (tmp_path / "job.py").write_text(source)
        command = [sys.executable, "-m", "mxtrain", "launch", "-n", "2", *options, "job.py", "-n", "7"]
        env = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        launchers.append(subprocess.Popen(command, cwd=tmp_path, env=env, **pipes))
        return launchers[-1]

    yield launch
    hanging = [launcher for launcher in launchers if launcher.poll() is None]
    for launcher in hanging:
        launcher.kill()
    assert not hanging
    wait_until(lambda: not processes_in(tmp_path))


def test_workers_sum_on_loopback_and_share_the_cores(start):
    job = start(
        STORE
        + """
from pathlib import Path
from mxtrain.runtime import threads
store = connect()
own = {os.path.realpath(path).rpartition("[")[2][:-1] for path in Path("/proc/self/fd").iterdir()}
sockets = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
listening = sorted({row[1].partition(":")[0] for row in sockets if row[3] == "0A" and row[9] in own})
print(json.dumps([store.rank, total(store, store.rank + 1), sys.argv[1:], listening, threads.default_threads()]))
"""
    )
    output, errors = job.communicate(timeout=120)
    assert job.returncode == 0, errors
    share = max(1, threads.usable_cores() // 2)
    expected = [[rank, 3.0, ["-n", "7"], ["0100007F"], share] for rank in (0, 1)]
    assert sorted(map(json.loads, output.splitlines())) == expected


@pytest.mark.parametrize(
    ("failure", "code", "words"),
    [
        ("raise ValueError('bad batch')", 1, ["ValueError: bad batch", "failed with exit code 1"]),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, ["was killed by signal 9"]),
    ],
)
def test_one_workers_failure_ends_the_job(start, failure, code, words):
    job = start(
        STORE
        + f"""
def main():
    store = connect()
    subprocess.Popen(["sleep", "600"])
    total(store, 1)
    if store.rank == 1:
        print(os.getpid())
        {failure}
    total(store, 1)
main()
"""
    )
    output, errors = job.communicate(timeout=120)
    assert job.returncode == code
    assert all(word in errors for word in [*words, f"a worker (pid {int(output)})"]), errors


def test_workers_can_still_use_the_servers_after_sigterm(start, tmp_path):
    job = start(
        STORE
        + """
store = connect()
stop = []
signal.signal(signal.SIGTERM, lambda *_: stop.append(1))
open(f"ready{store.rank}", "w").close()
while total(store, len(stop)) < 2:
    pass
if store.rank == 1:
    sys.exit(143)
time.sleep(0.3)
print("saved")
sys.exit(143)
"""
    )
    wait_until(lambda: len(list(tmp_path.glob("ready*"))) == 2)
    job.terminate()
    output, errors = job.communicate(timeout=120)
    assert (output, errors.splitlines()[-1]) == ("saved\n", "mxtrain launch: stopped by SIGTERM.")
    assert job.returncode == 143


@pytest.mark.parametrize(
    ("number", "code", "words"), [(signal.SIGINT, 130, "2 of 2 workers had to be killed"), (signal.SIGKILL, -9, "")]
)
def test_stubborn_workers_do_not_outlive_the_launcher(start, tmp_path, number, code, words):
    source = """
import os, signal, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
open(f"ready{os.getpid()}", "w").close()
time.sleep(600)
"""
    job = start(source, "--grace", "0.1")
    wait_until(lambda: len(list(tmp_path.glob("ready*"))) == 2)
    assert len(processes_in(tmp_path)) == 5
    job.send_signal(number)
    assert words in job.communicate(timeout=120)[1]
    assert job.returncode == code


def test_under_another_launcher_importing_mxtrain_is_enough_to_serve(tmp_path):
    from mxtrain.commands.launch import _environment

    env = _environment(workers=1, servers=1)
    body = "\nprint(os.environ['DMLC_ROLE'], total(connect(), 5))"
    scripts = {
        "scheduler": "import mxtrain; print('went on')",
        # The other order, through the start-up hook.
        "server": f"import site; site.addpackage({str(Path(__file__).parents[2])!r}, 'mxtrain.pth', set())"
        + STORE
        + body,
        "worker": "import mxtrain" + STORE + body,
    }
    nodes = [
        subprocess.Popen([sys.executable, "-c", code], env=env | {"DMLC_ROLE": role}, stdout=subprocess.PIPE, text=True)
        for role, code in scripts.items()
    ]
    try:
        assert [node.communicate(timeout=120)[0] for node in nodes] == ["", "", "worker 5.0\n"]
        assert [node.returncode for node in nodes] == [0, 0, 0]
    finally:
        for node in nodes:
            node.kill()
