"""The samples in docs/pytorch.md, and the script that it describes."""

import json
import re
import sys
from pathlib import Path

import compare_backends
import mxnet as mx
import pytest
import torch

import mxtrain as mt
from mxtrain.backends.torch import registry


def test_the_samples_run_and_write_the_source_that_the_page_shows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(registry.REGISTERED, "khatri_rao", None)  # Takes the sample's registration back afterwards.
    page, namespace = Path(__file__).parents[2] / "docs" / "pytorch.md", {}
    samples = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    shown = samples.pop(1)
    for sample in samples:
        exec(compile(sample, str(page), "exec"), namespace)
    assert shown == (tmp_path / "converted" / "model.py").read_text()


@pytest.fixture
def compare(tmp_path, monkeypatch, capsys):
    """Run the script on a trained model and a bare graph, and return its exit code and what it says of each."""
    hidden = mx.sym.tanh(mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=4, name="fc"))
    net = mx.sym.SoftmaxOutput(mx.sym.Dropout(hidden), name="softmax")
    mt.export(mt.Session(net, {"data": (2, 5)}), tmp_path / "a" / "trained")
    mx.sym.exp(hidden).save(str(tmp_path / "other-symbol.json"))
    monkeypatch.setattr(sys, "argv", ["compare_backends.py", str(tmp_path)])
    monkeypatch.setattr(compare_backends.logging, "disable", lambda level: None)
    return lambda: (compare_backends.main(), capsys.readouterr().out)


def test_comparing_a_folder_with_or_without_an_index(compare, tmp_path):
    code, report = compare()
    assert code == 0 and re.search("same: a/trained: .*update by", report) and "same: other" in report
    entry = {"name": "listed", "symbol": "a/trained-symbol.json", "inputs": {"data": [3, 5]}}
    (tmp_path / "index.json").write_text(json.dumps([entry]))
    code, report = compare()
    assert code == 0 and report.startswith("same: listed") and report.endswith("1 same\n")


@pytest.mark.parametrize(
    "wrong", [torch.sin, lambda x: x.tanh().detach() + 2 * (x - x.detach())], ids=["value", "grad"]
)
def test_the_comparison_finds_a_wrong_operator(compare, monkeypatch, wrong):
    monkeypatch.setitem(registry.REGISTERED, "tanh", wrong)
    code, report = compare()
    assert code == 1 and "DIFFERENT: a/trained" in report
