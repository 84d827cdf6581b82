"""The README and the docs are true: their code runs, their links lead somewhere, and the reference is complete."""

import inspect
import operator
import re
from pathlib import Path

import pytest

import mxtrain as mt
import mxtrain.monitor

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = (ROOT / "docs" / "api.md").read_text()


def samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


WITH_SAMPLES = [page for page in PAGES if samples(page) and page.name != "pytorch.md"]  # tests/torch runs that one.


@pytest.mark.parametrize("page", WITH_SAMPLES, ids=lambda page: page.name)
def test_the_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for sample in samples(page):
        exec(compile(sample, str(page), "exec"), namespace)
    if page.name == "README.md":
        assert namespace["history"]["validation accuracy"][-1] > 0.7


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_reference_lists_every_public_name():
    public = {*mt.__all__, *(f"monitor.{name}" for name in mxtrain.monitor.__all__)} - {"monitor.Monitor"}
    assert [name for name in sorted(public) if not re.search(rf"`{name}[`(.]", REFERENCE)] == []


def test_the_reference_has_the_real_signatures():
    listed = re.findall(r"^- `([\w.]+)\((.*?)\)`", REFERENCE, re.MULTILINE)
    assert len(listed) > 30
    for name, arguments in listed:
        shown = inspect.signature(eval(f"lambda {arguments}: None", {"CHECKS": mxtrain.monitor.CHECKS}))
        real = inspect.signature(operator.attrgetter(name)(mt)).parameters.values()
        assert list(shown.parameters.values()) == [each.replace(annotation=each.empty) for each in real], name


def test_ci_runs_the_readmes_test_command():
    [command] = re.findall(r"^.*tox -e py$", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert command in (ROOT / ".ci" / "run").read_text()
