"""Checking a Session's gradients against finite differences of its loss."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping

import attrs
import mxnet as mx
import numpy as np

from mxtrain.errors import check_number, unknown_name, whole
from mxtrain.graph import heads, traits
from mxtrain.graph.nodes import Graph, upstream, variable_names
from mxtrain.keys import Names, as_names
from mxtrain.session.results import StepResult
from mxtrain.session.session import Session
from mxtrain.tables import aligned, html_table
from mxtrain.training.differences import GradientRow, Prober, Status, nudged


@attrs.frozen(repr=False)
class GradientReport:
    """What `check_gradients` found. It is true if it passed, and prints as a table with a verdict."""

    rows: tuple[GradientRow, ...]

    def names(self, status: Status) -> list[str]:
        return [row.name for row in self.rows if row.status == status]

    @property
    def passed(self) -> bool:
        """Whether every trained parameter was checked, and found right."""
        return bool(self.names("ok")) and not self.names("wrong") and not self.names("unchecked")

    @property
    def verdict(self) -> str:
        right, wrong, unchecked = (len(self.names(status)) for status in ("ok", "wrong", "unchecked"))
        if wrong:
            return (
                f"FAILED: {wrong} of {right + wrong + unchecked} gradients differ from finite differences. Look at the "
                "backward pass just above the last wrong one. A BlockGrad there would also explain it."
            )
        if self.passed:
            return f"PASSED: all {right} gradients agree with finite differences."
        if not unchecked:
            return "INCONCLUSIVE: every parameter is frozen."
        return f"INCONCLUSIVE: {unchecked} of {right + unchecked} gradients could not be checked; see their notes."

    def _cells(self) -> list[list[str]]:
        cells = [["parameter", "analytic", "numeric", "error", "result", "note"]]
        for row in self.rows:
            shown = (row.analytic, ".4g"), (row.numeric, ".4g"), (row.error, ".1%")
            numbers = ["" if math.isnan(value) else format(value, form) for value, form in shown]
            cells.append([row.name, *numbers, row.status, row.note])
        return cells

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return f"{aligned(self._cells(), '<>>><<')}\n{self.verdict}"

    def _repr_html_(self) -> str:
        return f"{html_table(self._cells(), '<>>><<')}\n<p>{self.verdict}</p>"


def check_gradients(
    session: Session, batch: object, *, names: Names | None = None, tolerance: float = 0.02, seed: int = 0
) -> GradientReport:
    """Compare the gradients of the parameters `names`, or of all, with finite differences of the loss on `batch`.

    It takes about six steps for each parameter, and leaves the Session as it was.

    Fresh parameters often sit on a ReLU's kink, so the check is made about 1% away. Each moves along its gradient and
    in two random directions, under one Dropout mask. It is "wrong" if moves of two lengths show the same difference. It
    is "unchecked", and the verdict INCONCLUSIVE, for a head whose loss is unknown, a saturated head, float16, or too
    much rounding. The report is true only if it `passed`; its `rows` have `name`, `status`, `analytic`, `numeric`,
    `error` and `note`.
    """
    check_number("tolerance", tolerance, positive=True, below=1)
    rng, params, trainable = np.random.default_rng(whole("seed", seed, 0)), session.params, session.trainable
    known = [name for name in params if name in trainable or name in session.frozen]
    chosen = known if names is None else as_names(names)
    for name in chosen:
        if name not in known:
            raise unknown_name("trained or frozen parameter", name, known)
    rows = {name: GradientRow(name, "frozen") for name in chosen}
    skipped = _unknown_losses(session)
    skipped |= {
        name: "float16 is too coarse; check a float32 copy" for name in chosen if params[name].dtype == np.float16
    }
    rows |= {
        name: GradientRow(name, "unchecked", note=skipped[name])
        for name in chosen
        if name in trainable and name in skipped
    }
    movable = [name for name in trainable if params[name].dtype != np.float16]
    if checked := [name for name in chosen if name in trainable and name not in skipped]:
        with _restored(session):
            point = {name: nudged(params[name].asnumpy(), rng) for name in movable}
            rows |= {row.name: row for row in _check(Prober(session, batch, point, tolerance), checked, rng)}
    return GradientReport(tuple(rows.values()))


def _check(prober: Prober, names: list[str], rng: np.random.Generator) -> Iterator[GradientRow]:
    session = prober.session
    for grad in session.grads.values():
        grad[:] = 0  # A bucket that doesn't use a parameter leaves its gradient as it was.
    result = session.step(prober.batch, update=False)
    gradients = {name: session.grads[name].asnumpy().astype(np.float64) for name in names}
    norm = math.hypot(*(np.nan_to_num(np.linalg.norm(grad.asnumpy()), posinf=0) for grad in session.grads.values()))
    problem = ""
    if result.loss is None:
        problem = "the net doesn't compute its loss"
    elif not math.isfinite(result.loss):
        problem = "the loss is not finite"
    elif not math.isclose(result.loss, prober.loss, rel_tol=1e-5):
        problem = "the loss differs from one pass to the next; turn off the net's own random numbers"
    if problem:
        yield from (GradientRow(name, "unchecked", note=problem) for name in names)
        return
    prober.measure_noise(rng)
    scale, doubt = _scale(prober, gradients, result), _reason_to_doubt(session, result)
    prober.negligible = prober.tolerance / 20 * norm / scale
    for name in names:
        row = prober.check(name, gradients[name] / scale, rng)
        yield attrs.evolve(row, status="unchecked", note=doubt) if doubt and row.status == "wrong" else row


@contextlib.contextmanager
def _restored(session: Session) -> Iterator[None]:
    params = {name: session.params[name].copy() for name in session.trainable}
    grads = {name: grad.copy() for name, grad in session.grads.items()}
    try:
        yield
    finally:
        for saved, live in (params, session.params), (grads, session.grads):
            for name, array in saved.items():
                array.copyto(live[name])
        mx.nd.waitall()


def _graph(session: Session) -> Graph:
    """The graph with the loss heads. A block's loss is given apart from it, and is always known."""
    return Graph.parse(session.symbol) if session.block is None else Graph([])


def _unknown_losses(session: Session) -> dict[str, str]:
    """The parameters that get a gradient from a loss which the Session doesn't compute, and why."""
    outputs = _graph(session).outputs
    reasons: dict[str, str] = {}
    found = heads.find_heads(outputs)
    for node in upstream(outputs):
        if node in found and node.op in ("Custom", "SVMOutput"):
            reason = f"the loss of {node.name} is not known; end the net in MakeLoss"
        elif node.op in traits.SOFTMAX_HEAD and node.option("smooth_alpha"):
            reason = f"the loss of {node.name} leaves out its label smoothing; check without that"
        elif node.op == "IdentityAttachKLSparseReg":
            reason = f"the penalty of {node.name} is not part of the loss"
        else:
            continue
        reasons |= dict.fromkeys(variable_names(node.inputs), reason)
    return reasons


def _rescaled(session: Session) -> bool:
    return session.has_optimizer and session.updater.rescale_grad is not None


def _sums_rows(session: Session) -> bool:
    """Whether MXNet's own gradient is certainly the sum over the rows."""
    found = heads.find_heads(_graph(session).outputs)
    return bool(found) and all(head.op in traits.LABELLED_HEAD and not heads.is_normalised(head) for head in found)


def _scale(prober: Prober, gradients: Mapping[str, np.ndarray], result: StepResult) -> float:
    """`session.grads` over the mean loss's gradient. With an explicit `rescale_grad` they are MXNet's own."""
    session = prober.session
    if not _rescaled(session) or _sums_rows(session):
        return result.rows if _rescaled(session) else 1
    # Each device's loss has divided by its rows, or none has. The largest gradient shows which.
    name = max(gradients, key=lambda name: np.nan_to_num(np.linalg.norm(gradients[name])))
    gradient = gradients[name] / result.rows
    direction = gradient / (abs(gradient).max() or 1)
    probe = prober.probe(name, gradient, prober.shortest(name, gradient, direction, False)[0] * direction)
    candidates = result.rows, 1, len(session.contexts)
    return min(candidates, key=lambda scale: abs(probe.predicted * result.rows / scale - probe.observed))


def _reason_to_doubt(session: Session, result: StepResult) -> str:
    """Why a difference would not prove a gradient wrong, if there is a reason."""
    graph = _graph(session)
    for tensor, output in zip(graph.outputs, result.outputs, strict=False):
        logistic = tensor.node.op == "LogisticRegressionOutput"
        if (logistic or tensor.node.op in traits.SOFTMAX_HEAD) and (
            output.min() < 1e-36 or (logistic and output.max() == 1)
        ):
            return f"{tensor.node.name} is saturated, which caps the loss; scale the inputs or the weights down"
    parts = len(heads.find_heads(graph.outputs)) * len(session.contexts)
    if _rescaled(session) and not _sums_rows(session) and parts > 1:
        return "with rescale_grad, the heads or devices may weigh differently than in the loss; check without it"
    return ""
