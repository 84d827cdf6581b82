import mxnet as mx
import pytest

from mxtrain.cli import main
from mxtrain.storage.files import load_params


def test_convert_and_inspect(tmp_path, capsys):
    source, target = str(tmp_path / "net.params"), str(tmp_path / "net.npz")
    mx.nd.save(source, {"fc_weight": mx.nd.array([[1, 2, 3]])})
    assert main(["convert", source, target]) == 0
    assert load_params(target)["fc_weight"].asnumpy().tolist() == [[1, 2, 3]]
    assert main(["inspect", target]) == 0
    assert "fc_weight" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("inspect page.params", "page.params"),
        ("inspect absent.params", "absent.params"),
        ("convert page.params out.npz", "page.params"),
        ("run", "Name the script"),
        ("run absent.py", "absent.py can't be read"),
        ("launch -n 2 absent.py", "absent.py can't be read"),
        ("launch -n 0 page.params", "from 1 to 256, not 0"),
        ("launch -n 2 -s 100000 page.params", "number of servers"),
        ("launch -n 2 --grace nan page.params", "grace"),
    ],
)
def test_bad_input_gives_one_message_and_exit_code_1(tmp_path, monkeypatch, capsys, words, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.params").write_text("<html>Not found</html>")
    assert main(words.split()) == 1
    output, errors = capsys.readouterr()
    assert output == "" and errors.startswith(f"mxtrain {words.split()[0]}: ") and cause in errors
    assert [path.name for path in tmp_path.iterdir()] == ["page.params"]
