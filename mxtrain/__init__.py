"""Train MXNet symbols and Gluon blocks.

Each name loads on its first use, so that `mxtrain doctor` and the start-up hook work even where MXNet does not.
"""

from mxtrain.runtime import repairs as _repairs

TYPE_CHECKING = False  # Importing `typing` for this one name would slow the start-up hook.
if TYPE_CHECKING:
    from mxtrain._api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        from importlib import import_module
        from importlib.util import find_spec

        if name.isidentifier() and find_spec(f"mxtrain.{name}"):
            return import_module(f"mxtrain.{name}")
        if name == "__all__":
            return __dir__()
        if name.startswith("_") or (home := _homes().get(name)) is None:
            raise AttributeError(f"module 'mxtrain' has no attribute {name!r}")
        import_module("mxtrain.runtime.builds").require_installed()
        return globals().setdefault(name, getattr(__import__(home, fromlist=[name]), name))

    def __dir__() -> list[str]:
        return sorted(_homes())

    def _homes() -> dict[str, str]:
        """The module of each public name. `_api` is read and not run, since running it would load them all."""
        import ast
        from importlib.util import find_spec

        source = find_spec("mxtrain._api").loader.get_source("mxtrain._api")
        imports = [line for line in ast.parse(source).body if isinstance(line, ast.ImportFrom)]
        return {alias.name: line.module for line in imports for alias in line.names}


__version__ = "0.1.0"

_repairs.install()
