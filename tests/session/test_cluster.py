"""Real jobs on loopback: a scheduler, a server and two workers."""

import signal

import numpy as np
import pytest
import worker
from nets import assert_close

import mxtrain as mt


@pytest.fixture
def launch(python):
    return lambda *arguments: python("-m", "mxtrain", "launch", "-n", 2, worker.__file__, *arguments)


def test_two_workers_equal_one_process(launch, tmp_path):
    done = launch("dataset,iterators,states,carried")
    assert done.returncode == 0, done.stderr
    worker.check_against_one_process(tmp_path, "dataset")
    worker.check_against_one_process(tmp_path, "iterators")
    with np.load(tmp_path / "states0.npz") as first, np.load(tmp_path / "states1.npz") as second:
        assert_close(first, second, 0)
        assert first["bn_moving_mean"].all()
    with pytest.raises(mt.FormatError, match="carried states of 2 workers, and this job has 1"):
        mt.Checkpoints(tmp_path / "carried", every=1).restore(worker.carrying())


def test_a_job_that_lost_a_worker_ends_and_resumes(launch, tmp_path):
    assert "Another worker has reached its end" in launch("dataset", "saved", 1, "exit").stderr
    assert launch("dataset", "saved", 3, "SIGTERM").returncode == 128 + signal.SIGTERM
    assert (tmp_path / "saved" / "model-000000003").exists()
    assert launch("dataset", "saved", 7).returncode == 128 + signal.SIGKILL
    assert not list(tmp_path.glob("*.npz"))
    done = launch("dataset", "saved")
    assert done.returncode == 0, done.stderr
    assert "model-000000006 after 1 epochs and 2 batches" in done.stderr
    worker.check_against_one_process(tmp_path, "dataset")
