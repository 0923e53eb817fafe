"""Let an engine's source import without its GPU libraries, by making up those that are absent."""

import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock


class _MadeUp(MetaPathFinder, Loader):
    def __init__(self, packages):
        self.packages = packages

    def find_spec(self, name, path=None, target=None):
        if any(name == each or name.startswith(f"{each}.") for each in self.packages):
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return MagicMock(__name__=spec.name, __path__=[], __spec__=spec, __version__="99.0.0")

    def exec_module(self, module):
        pass


def make_up(*packages):
    """The real import system comes first, so a package that exists is the real one."""
    sys.meta_path.append(_MadeUp(packages))
