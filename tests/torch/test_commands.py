"""The torch backend in whole programs. Jobs run on loopback, over gloo."""

import signal
from pathlib import Path

import numpy as np
import pytest
import worker
from nets import assert_close

ROOT = Path(__file__).parents[2]


@pytest.fixture
def launch(python):
    return lambda *arguments: python(
        "-m", "mxtrain", "launch", "-n", 2, worker.__file__, *arguments, WORKER_BACKEND="torch"
    )


def test_two_workers_equal_one_process(launch, tmp_path):
    done = launch("dataset,iterators,states")
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    worker.check_against_one_process(tmp_path, "dataset")
    worker.check_against_one_process(tmp_path, "iterators")
    with np.load(tmp_path / "states0.npz") as first, np.load(tmp_path / "states1.npz") as second:
        assert_close(first, second, 0)
        assert first["bn_moving_mean"].all()


def test_a_job_that_lost_a_worker_ends_and_resumes(launch, tmp_path):
    assert "Another worker has reached its end" in launch("dataset", "saved", 1, "exit").stderr
    assert launch("dataset", "saved", 7).returncode in (1, 128 + signal.SIGKILL)  # The survivor may fail first.
    done = launch("dataset", "saved")
    assert done.returncode == 0 and "Resuming from" in done.stderr, done.stderr
    worker.check_against_one_process(tmp_path, "dataset")


def test_the_gpu_benchmark_checks_and_times_on_a_cpu(python):
    chosen = [
        "--only",
        "check",
        "time",
        "--nets",
        "lenet",
        "--contestants",
        "session",
        "gluon",
        "module",
        "--rounds",
        "1",
    ]
    done = python(ROOT / "benchmarks" / "gpu.py", "--context", "cpu", *chosen)
    assert done.returncode == 0, done.stdout + done.stderr
    assert (done.stdout.count("ok: "), done.stdout.count("ms a step")) == (2, 2)


def test_doctor_takes_a_step_on_pytorch(python):
    done = python("-m", "mxtrain", "doctor", "--backend", "torch", "--context", "cpu")
    assert done.returncode == 0 and "ok: one training step on cpu(0), by PyTorch" in done.stdout
