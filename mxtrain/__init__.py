"""Train MXNet symbols and Gluon blocks.

Names load on first use, so that `mxtrain doctor` and the start-up hook work even where MXNet does not.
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
        if name == "__all__" or not name.startswith("_"):
            import_module("mxtrain.runtime.builds").require_installed()
            api = import_module("mxtrain._api")
            if hasattr(api, name):
                return globals().setdefault(name, getattr(api, name))
        raise AttributeError(f"module 'mxtrain' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted(__getattr__("__all__"))


__version__ = "0.1.0"

_repairs.install()
