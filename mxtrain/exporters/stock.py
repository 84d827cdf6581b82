"""`export`: a model as the two files that stock MXNet loads."""

from __future__ import annotations

from pathlib import Path

from mxtrain.atomic import StrPath, as_path, atomic_write
from mxtrain.errors import InputError, whole
from mxtrain.exporters.deploy import cut, prediction_graph, require_session
from mxtrain.exporters.verify import require_true_trace
from mxtrain.keys import Names
from mxtrain.runtime.modes import exclusively
from mxtrain.session.session import Session
from mxtrain.storage.formats import write_arrays
from mxtrain.storage.models import parameter_files


def export(
    session: Session, prefix: StrPath, *, epoch: int | None = None, head: bool = True, outputs: Names | None = None
) -> tuple[Path, Path]:
    """Write `PREFIX-symbol.json` and `PREFIX-0000.params` for stock MXNet, and return both paths.

    `epoch` numbers the parameters. It may be left out, for 0, unless the prefix has later ones. With `head=False` the
    graph loses its training head, and takes no labels. `outputs` names the tensors or layers at which to cut the
    graph; the parameters of the rest are left out.
    """
    number = whole("epoch", 0 if epoch is None else epoch, 0)
    require_session("export", session)
    with exclusively():
        require_true_trace(session)
        symbol = (cut(session, outputs) if head else prediction_graph(session, outputs)).symbol()
        text = symbol.tojson(remove_amp_cast=False)
    prefix = Path(str(as_path(prefix)).removesuffix("-symbol.json"))
    paths = Path(f"{prefix}-symbol.json"), Path(f"{prefix}-{number:04d}.params")
    if epoch is None and (newest := max(parameter_files(prefix), default=0)) > 0:
        raise InputError(
            f"{prefix} already has parameters of epoch {newest}, which load_model would take in place of these. "
            f"Pass epoch={newest + 1}, or epoch=0 if that is meant, or use another prefix."
        )
    params = session.params
    groups = {"arg": symbol.list_arguments(), "aux": symbol.list_auxiliary_states()}
    arrays = {f"{tag}:{name}": params[name] for tag, names in groups.items() for name in names if name in params}
    with atomic_write(paths[0]) as file:  # If either can't be written, neither is replaced.
        file.write(text.encode())
        file.flush()
        write_arrays(paths[1], arrays)
    return paths
