import json
import re
import struct
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mxtrain.errors import InputError, MXTrainError
from mxtrain.monitor import Finding, Monitor
from mxtrain.monitor.report import MAX_POINTS, Curve, Point


def test_json_lines_are_strict_json_and_append(mlp, bound, sampled, tmp_path):
    path, executor = tmp_path / "new" / "run.jsonl", bound(mlp())
    first = sampled(Monitor(1, pattern="fc1_weight$", jsonl=path, histograms=4), executor)["fc1_weight"]
    executor.arg_dict["data"][0] = float("nan")
    monitor = Monitor(1, pattern="data$", jsonl=str(path))
    sampled(monitor, executor)
    monitor.log_scores(1, {"loss": executor.arg_dict["out_bias"][:1] * 0 + 2})
    weight, data, finding, score = (json.loads(x, parse_constant=pytest.fail) for x in path.read_text().splitlines())
    assert (weight["version"], weight["value"], weight["std"]) == (1, first.value, first.stats.std)
    assert sum(weight["histogram"]) == 32 and (data["value"], data["nan"]) == ("nan", 4)
    assert (finding["kind"], finding["layer"], score["name"], score["value"]) == ("finding", "data", "loss", 2)


def test_tensorboard_events_read_back(mlp, bound, sampled, tmp_path):
    events = pytest.importorskip("tensorboardX.proto.event_pb2")
    executor, monitor = bound(mlp()), Monitor(1, pattern="fc1_weight$", histograms=5, tensorboard=tmp_path)
    for step in 1, 2:
        record = sampled(monitor, executor)["fc1_weight"]
        monitor.log_scores(step, {"loss": step / 2})
        monitor.flush()
    found = {}
    for path in tmp_path.iterdir():
        data = path.read_bytes()
        while data:  # Each event stands between its length and a checksum.
            (length,) = struct.unpack_from("<Q", data)
            event, data = events.Event.FromString(data[12 : 12 + length]), data[16 + length :]
            found.update({(event.step, value.tag): value for value in event.summary.value})
    assert [found[step, "score/loss"].simple_value for step in (1, 2)] == [0.5, 1]
    assert found[2, "weight/fc1_weight"].simple_value == pytest.approx(record.value)
    histogram = found[2, "weight/fc1_weight/histogram"].histo
    assert (histogram.num, tuple(histogram.bucket[1:])) == (32, record.stats.histogram)
    assert histogram.bucket_limit[-1] == executor.arg_dict["fc1_weight"].max().asscalar()


def test_bad_destinations_and_scores(tmp_path):
    with pytest.raises(MXTrainError, match="Can't write"):
        Monitor(1, jsonl=tmp_path)
    with pytest.raises(InputError, match="single numbers"):
        Monitor(1).log_scores(1, {"loss": [1, 2]})


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.source = [], "", path.read_text("utf-8")
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data + "\n"


def test_the_report_holds_curves_findings_and_layers_and_text_stays_text(mlp, bound, sampled, tmp_path):
    markup = '<script src="x">&amp;'
    monitor = Monitor(1, checks=[lambda records: [Finding(markup, markup, markup, markup)]], histograms=True)
    for step, loss in enumerate([3, 1, 2, float("nan")]):
        sampled(monitor, bound(mlp()))
        monitor.log_scores(step, {"loss": loss, markup: 1})
    monitor.log_scores(3, {"validation loss": 0.125})
    monitor.write_report(tmp_path / "report.html", title=markup)
    page = Page(tmp_path / "report.html")
    assert page.text.count(markup) == 7
    assert not [tag for tag, attributes in page.tags if tag == "script" or {"src", "href"} & set(attributes)]
    for text in "validation 0.125", "act1_output", "fc1_weight", "gradient RMS", "update / weight":
        assert text in page.text
    points = next(attributes["points"] for tag, attributes in page.tags if tag == "polyline")
    top, bottom, middle = (float(point.split(",")[1]) for point in points.split())
    assert top < bottom and middle == pytest.approx((top + bottom) / 2, abs=0.1)
    assert ("path", "bad") in [(tag, attributes.get("class")) for tag, attributes in page.tags]
    assert not re.search(r'(points|d|cy)="[^"]*(nan|inf)', page.source)


@pytest.mark.parametrize("pattern", ["nothing", ".*backward", ".*update"])
def test_a_report_of_little(pattern, mlp, bound, sampled, tmp_path):
    monitor = Monitor(1, pattern=pattern, checks=())
    sampled(monitor, bound(mlp()))
    monitor.write_report(tmp_path / "report.html")
    assert ("fc1_weight" in Page(tmp_path / "report.html").text) == (pattern != "nothing")


@given(st.integers(1, 5000))
def test_a_curve_stays_small_even_and_up_to_date(count):
    curve = Curve()
    for step in range(count):
        curve.add(Point(step, 0))
    steps = [point.step for point in curve.points]
    assert min(count, MAX_POINTS // 2) <= len(steps) <= MAX_POINTS and (steps[0], steps[-1]) == (0, count - 1)
    assert len({later - earlier for earlier, later in zip(steps, steps[1:-1])}) <= 1
