import pytest

OLD = """
import collections, os, pickle, sys
assert "mxnet" not in sys.modules
import mxnet as mx, numpy as np, beside

class Settings: pass

if __name__ == "__main__":
    assert isinstance([], collections.Iterable) and isinstance(pickle.loads(pickle.dumps(Settings())), Settings)
    values = mx.nd.array(np.array([1.5, 2.5], dtype=np.float)).asnumpy().astype(np.int)
    assert mx.nd.softmax_cross_entropy(mx.nd.array([[-30, 30]]), mx.nd.zeros(1)).asscalar() == 60  # Not 18.4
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


PRELU = """
import multiprocessing, sys

def train():
    from mxtrain.graph import nodes  # Here, a module of mxtrain's is what imports MXNet.
    import mxnet as mx
    nn = mx.gluon.nn
    net = nn.HybridSequential()
    net.add(nn.Dense(1, weight_initializer="ones"), nn.PReLU(), nn.Dense(1, weight_initializer=mx.init.Constant(3)))
    net.initialize()
    net.hybridize()
    with mx.autograd.record():
        output = net(mx.nd.array([[-2]]))
    output.backward()
    print(net[1].alpha.grad().asscalar(), "torch" in sys.modules)

if __name__ == "__main__":
    multiprocessing.get_context("spawn").Process(target=train).start()
"""


@pytest.mark.parametrize(("options", "gradient"), [([], -6.0), (["--stock"], -1.5)])
def test_kernels_are_corrected_even_in_a_spawned_process_unless_stock_is_asked_for(python, tmp_path, options, gradient):
    (tmp_path / "train.py").write_text(PRELU)
    done = python("-m", "mxtrain", "run", *options, "train.py")
    assert (done.stdout, done.returncode) == (f"{gradient} False\n", 0), done.stderr


FOR_GPUS = """
import sys, mxnet as mx, mxtrain
contexts = [mx.gpu(0), mx.Context("gpu", 1)]
module = mx.mod.Module(mx.sym.SoftmaxOutput(mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=2), name="softmax"),
                       context=contexts)
batches = mx.io.NDArrayIter(mx.nd.eye(2, ctx=mx.gpu()).tile((2, 1)), mx.nd.array([0, 1, 0, 1]), 4)
module.fit(batches, num_epoch=9, kvstore="device", optimizer_params={"learning_rate": 1})
session = mxtrain.Session(module.symbol, {"data": (4, 2)}, context="gpu")
print(contexts, module.score(batches, "acc")[0][1], mx.test_utils.list_gpus(), session.context, sys.argv[1:])
"""


def test_a_script_for_gpus_runs_on_the_cpu_and_says_so_once(python, tmp_path):
    (tmp_path / "train.py").write_text(FOR_GPUS)
    done = python("-m", "mxtrain", "run", "--cpu", "train.py", "--cpu")
    assert (done.stdout, done.returncode) == ("[cpu(0), cpu(1)] 1.0 range(0, 1) cpu(0) ['--cpu']\n", 0), done.stderr
    assert done.stderr.count("mxtrain run: running on the CPU") == 1


@pytest.mark.parametrize("name", ["package.train", "package", "package.absent", "package.failing"])
def test_a_module_runs_as_it_does_under_python(python, tmp_path, name):
    (package := tmp_path / "package").mkdir()
    (package / "__init__.py").write_text("import sys; print(sys.argv); NAME = 'inner'")
    (package / "failing.py").write_text("{}['key']")
    for module in ("train.py", "__main__.py"):
        (package / module).write_text(
            "import sys; from . import NAME\n"
            "print(NAME, __name__, __spec__.name, sys.modules['__main__'].__file__, sys.argv, sys.path[0])"
        )
    ours, stock = python("-m", "mxtrain", "run", "-m", name, "-m", "a"), python("-m", name, "-m", "a")
    assert (ours.returncode, ours.stdout) == (stock.returncode, stock.stdout)
    assert ours.stderr.splitlines()[-1:] == stock.stderr.splitlines()[-1:]
