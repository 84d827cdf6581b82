"""The folder of checkpoints: damage, kills, locks and pruning."""

import errno
import json
import math
import os
import select
import shutil
import subprocess
import sys

import mxnet as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mxtrain as mt
from mxtrain.atomic import WriteError
from mxtrain.storage import manifest
from mxtrain.storage.store import Store, read_checkpoint

FILES = ["manifest.json", "optimizer.npz", "params.npz"]


def save(store, *counts):
    for updates in counts:
        path = store.write(updates, {"w": mx.nd.full(3, updates)}, {"w/mean": mx.nd.ones(3)}, {"epoch": updates})
    return path


def counts(store):
    return [updates for updates, _ in store.checkpoints()]


def flip(path, bit):
    data = bytearray(path.read_bytes())
    data[bit // 8 % len(data)] ^= 1 << bit % 8
    path.write_bytes(data)


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "run", "net")


def test_layout_and_round_trip(store):
    assert store.newest() is None and not store.folder.exists()
    path = save(store, 123)
    assert path == store.path(123) == store.folder / "net-000000123"
    assert sorted(os.listdir(path)) == FILES
    with np.load(path / "params.npz") as params, np.load(path / "optimizer.npz") as optimizer:
        assert (params["w"].tolist(), optimizer["w/mean"].tolist()) == ([123] * 3, [1] * 3)
    for saved in store.newest(), read_checkpoint(str(path)):
        assert (saved.path, saved.updates, saved.state) == (path, 123, {"epoch": 123})
        assert saved.params["w"].asnumpy().tolist() == [123] * 3
        assert saved.optimizer["w/mean"].asnumpy().tolist() == [1] * 3
    assert mt.load_params(path)["w"][0] == mt.load_params(store.folder)["w"][0] == 123


leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | st.just("NaN")
states = st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=3), inner), max_leaves=6)


@given(value=states)
def test_state_comes_back_exactly_from_strict_json(tmp_path_factory, value):
    state = {"value": value, "odd": [math.nan, math.inf, -math.inf, -0.0]}
    path = Store(tmp_path_factory.mktemp("state"), "net").write(0, {}, {}, state)
    json.loads((path / "manifest.json").read_text(), parse_constant=pytest.fail)
    assert repr(read_checkpoint(path).state) == repr(state)


def test_refused_calls_change_nothing(store):
    save(store, 1)
    before = sorted(os.listdir(store.folder))
    with pytest.raises(mt.InputError, match="holds a set"):
        store.write(1, {}, {}, {"seen": {1}})
    for bad in -1, 1.5, True:
        with pytest.raises(mt.InputError, match="whole number"):
            store.write(bad, {}, {}, {})
    with pytest.raises(mt.InputError, match="keep"):
        store.prune(0)
    for name in "", "../up", ".hidden", "a\nb", None:
        with pytest.raises(mt.InputError, match="can't name"):
            Store(store.folder, name)
    with pytest.raises(mt.InputError, match="Not a directory"):
        Store(store.path(1) / "params.npz", "net").lock()
    assert sorted(os.listdir(store.folder)) == before and store.newest().state == {"epoch": 1}


@pytest.mark.parametrize("name", FILES)
def test_one_flipped_bit_is_reported_and_the_previous_checkpoint_is_used(store, name, caplog):
    flip(save(store, 1, 2) / name, 8 * 190 + 6)
    assert store.newest().updates == 1
    assert f"net-000000002/{name}" in caplog.text and "net-000000001" in caplog.text
    with pytest.raises(mt.FormatError, match=name):
        mt.load_params(store.path(2))


@pytest.mark.parametrize("name", FILES)
def test_a_flip_in_any_byte_is_noticed(store, name):
    path = save(store, 1) / name
    for byte in range(path.stat().st_size):
        flip(path, bit := 8 * byte + byte % 8)
        with pytest.raises(mt.FormatError):
            read_checkpoint(path.parent)
        flip(path, bit)


def test_a_reformatted_manifest_is_not_damage(store):
    path = save(store, 1) / "manifest.json"
    text = json.dumps(json.loads(path.read_text()), indent=4, sort_keys=True)
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert store.newest().state == {"epoch": 1}


def test_all_damaged_stops(store):
    save(store, 1, 2)
    (store.path(1) / "manifest.json").unlink()
    (store.path(2) / "params.npz").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(mt.FormatError, match=r"(?s)Every checkpoint.*Git LFS.*manifest.json: No such file"):
        store.newest()


def test_a_newer_format_is_refused_and_never_replaced_or_pruned(store):
    (save(store, 1, 2) / "manifest.json").write_text('{"format": "mxtrain-checkpoint", "version": 3}')
    for call in store.newest, lambda: save(store, 2):
        with pytest.raises(mt.FormatError, match="version 3.*version 2"):
            call()
    save(store, 3)
    store.prune(1)
    assert counts(store) == [3, 2]


def test_prune_keeps_the_newest_and_the_protected(store):
    save(store, 1, 2, 3, 999_999_999, 1_000_000_000)
    store.prune(2, protect=[2])
    assert counts(store) == [1_000_000_000, 999_999_999, 2]
    assert not store.path(1).exists()


def test_a_damaged_checkpoint_does_not_push_a_whole_one_out(store):
    save(store, 1, 2, 3, 4)
    (store.path(4) / "params.npz").write_bytes(b"")
    flip(store.path(3) / "optimizer.npz", 1500)
    Store(store.folder, "net").prune(2)
    assert counts(store) == [4, 3, 2, 1]
    (save(store, 5) / "params.npz").unlink()
    store.prune(1)
    assert counts(store) == [5, 4, 3, 2]


def test_files_of_others_survive_pruning_and_replacing(store, tmp_path):
    save(store, 1, 3, 5)
    store.path(2).mkdir()
    theirs = [store.path(1) / "notes", store.path(2) / "params.npz", store.path(4), store.path(5) / "plot.png"]
    for path in theirs:
        path.write_text("mine")
    store.path(3).rename(tmp_path / "archived")
    store.path(3).symlink_to(tmp_path / "archived")
    save(store, 5)
    for taken in 3, 4:
        with pytest.raises(mt.InputError, match="has that name"):
            save(store, taken)
    store.prune(1)
    assert [path.read_text() for path in theirs] == ["mine"] * 4
    assert os.listdir(store.path(1)) == ["notes"] and 1 not in counts(store)
    assert read_checkpoint(tmp_path / "archived").updates == 3


def test_similar_names_share_a_folder(tmp_path):
    stores = [Store(tmp_path, name) for name in ("gen", "gen-2", "gen-000000001", "g.n", "gen*")]
    for number, store in enumerate(stores):
        store.lock()
        save(store, 1, 10 + number)
    stores[0].prune(1)
    assert [counts(store) for store in stores] == [[10], [11, 1], [12, 1], [13, 1], [14, 1]]
    with pytest.raises(mt.FormatError, match="several models.*gen-2-000000011"):
        mt.load_params(tmp_path)


def test_a_renamed_checkpoint_is_not_taken_for_a_later_one(store, caplog):
    shutil.copytree(save(store, 1), store.path(9))
    assert store.newest().path == store.path(1)
    assert "renamed" in caplog.text


def test_a_damaged_checkpoint_is_replaced(store):
    (save(store, 1) / "manifest.json").write_text("{")
    save(store, 1)
    assert store.newest().updates == 1
    assert sorted(os.listdir(store.folder)) == [".net.lock", "net-000000001"]


@pytest.mark.parametrize("updates", [1, 2])
def test_a_full_disk_leaves_earlier_checkpoints_whole(store, monkeypatch, updates):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    save(store, 1)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(WriteError, match=f"net-00000000{updates}: the disk is full") as caught:
        store.write(updates, {}, {}, {})
    assert caught.value.errno == errno.ENOSPC
    assert store.newest().state == {"epoch": 1}
    assert sorted(os.listdir(store.folder)) == [".net.lock", "net-000000001"]


def test_files_reach_the_disk_before_the_rename_and_the_rename_before_the_return(store, monkeypatch):
    synced, fsync = {}, os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: (fsync(fd), synced.update({os.fstat(fd).st_ino: counts(store)})))
    path = save(store, 1)
    assert [synced[item.stat().st_ino] for item in (*path.iterdir(), path, store.folder)] == [[], [], [], [], [1]]


def test_reading_while_a_live_run_prunes(store, monkeypatch, caplog):
    def overtaken(*arguments):
        monkeypatch.undo()
        save(store, 2)
        store.prune(1)
        return manifest.read_verified(*arguments)

    save(store, 1)
    monkeypatch.setattr(manifest, "read_verified", overtaken)
    assert Store(store.folder, "net").newest().updates == 2
    assert not caplog.records


def test_a_second_run_in_this_process_is_refused(store):
    second = Store(store.folder / ".." / "run", "net")
    store.lock()
    save(store, 1)
    shutil.copytree(store.folder, store.folder.with_name("backup"))  # Closing the file would drop a POSIX lock.
    for call in second.lock, lambda: save(second, 2), lambda: second.prune(1):
        with pytest.raises(mt.InputError, match="Another run"):
            call()
    assert second.newest().updates == 1
    store.unlock()
    second.lock()
    second = None  # A store that is dropped gives its lock up.
    assert save(store, 2).exists()


HOLDER = """
import os, sys
from mxtrain.storage.store import Store
store = Store(sys.argv[1], "net")
store.lock()
if os.fork() == 0:
    print("locked", flush=True)
sys.stdin.read()
os._exit(0)
"""


def test_a_killed_run_leaves_no_lock_even_though_its_forked_child_lives(store):
    command = [sys.executable, "-c", HOLDER, store.folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        assert run.stdout.readline() == b"locked\n"
        with pytest.raises(mt.InputError, match="Another run"):
            store.lock()
        run.kill()
        run.wait()
        store.lock()
        assert not select.select([run.stdout], [], [], 0)[0]  # The child still holds the pipe open.


# For each n, a forked child replaces update 2, saves update 3 and prunes. It is killed before its nth file operation.
KILLER = """
import itertools, os, shutil, signal, sys
import numpy as np
from mxtrain.storage.store import Store

for n in itertools.count():
    folder = shutil.copytree(sys.argv[1], f"{sys.argv[1]}-{n}")
    if os.fork() == 0:
        operations = itertools.count()

        def kill(event, arguments):
            if event in ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir") and next(operations) == n:
                os.kill(os.getpid(), signal.SIGKILL)

        store = Store(folder, "net")
        store.lock()
        sys.addaudithook(kill)
        for updates, epoch in (2, 20), (3, 30):
            store.write(updates, {"w": np.full(3, epoch, "float32")}, {}, {"epoch": epoch})
            store.prune(1)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.wait()[1])
    if status != -signal.SIGKILL:
        print(n, flush=True)
        os._exit(status)
"""


def test_a_kill_before_any_file_operation_loses_nothing(store, caplog):
    (save(store, 1, 2) / "notes").write_text("mine")
    kills = int(subprocess.check_output([sys.executable, "-c", KILLER, store.folder], timeout=300))
    epochs = []
    for n in range(kills + 1):
        survivor = Store(f"{store.folder}-{n}", "net")
        saved = survivor.newest()
        assert saved.params["w"].asnumpy().tolist() == [saved.state["epoch"]] * 3
        epochs.append(saved.state["epoch"])
        save(survivor, 4)
        survivor.prune(1)
        assert counts(survivor) == [4]
        assert [path.name for path in survivor.folder.glob(".*")] == [".net.lock"]
        assert (survivor.path(2) / "notes").read_text() == "mine"
    assert epochs == sorted(epochs) and set(epochs) == {2, 20, 30}
    assert not caplog.records
