import pytest

OLD = """
import collections, os, pickle, sys
assert "mxnet" not in sys.modules
import mxnet as mx, numpy as np, beside

class Settings: pass

if __name__ == "__main__":
    assert isinstance([], collections.Iterable) and isinstance(pickle.loads(pickle.dumps(Settings())), Settings)
    values = mx.nd.array(np.array([1.5, 2.5], dtype=np.float)).asnumpy().astype(np.int)
    print(np.asscalar(np.product(values)), np.Inf, beside.NAME, os.path.basename(__file__), sys.argv)
"""


def test_an_old_script_runs_unchanged(python, tmp_path):
    (tmp_path / "old").mkdir()
    (tmp_path / "old/train.py").write_text(OLD, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "old/beside.py").write_text("NAME = 'beside'")
    done = python("-m", "mxtrain", "run", "old/train.py", "--", "-h", "a b")
    assert (done.stdout, done.returncode) == ("2 inf beside train.py ['old/train.py', '--', '-h', 'a b']\n", 0)


@pytest.mark.parametrize("source", ["raise SystemExit(3)", "exit()", "exit('no data')", "print(1); {}['key']", "if"])
def test_a_script_ends_as_it_does_under_python(python, tmp_path, source):
    (tmp_path / "script.py").write_text(source + "\n")
    ours, stock = python("-m", "mxtrain", "run", "script.py"), python("script.py")
    assert (ours.returncode, ours.stdout) == (stock.returncode, stock.stdout)
    assert ours.stderr.splitlines()[-1:] == stock.stderr.splitlines()[-1:]
    assert "run.py" not in ours.stderr
