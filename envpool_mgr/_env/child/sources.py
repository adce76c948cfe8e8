"""Has a replacement run the code that the first env ran, although its files were edited since."""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType

from envpool_mgr._env.messages import Sources

# What this process was the first to import, until its wrapper has been told.
new_sources: Sources = {}
_known: Sources = {}
_STANDARD = os.path.dirname(os.__file__) + "/"


def is_installed(path: str) -> bool:
    return path.startswith(_STANDARD) or "/site-packages/" in path or "/dist-packages/" in path


def keep_to(sources: Sources) -> None:
    """From now on these are imported as they were, and the user's other modules are noted."""
    _known.update(sources)
    _intercept()


@functools.cache
def _intercept() -> None:
    get_code = SourceFileLoader.get_code

    def get_first_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        path = loader.get_filename(name)
        if is_installed(path):
            return get_code(loader, name)
        if (known := _known.get(name)) is None or known[0] != path:
            _known[name] = new_sources[name] = path, loader.get_data(path)
        elif not _is_unchanged(loader, *known):
            return compile(known[1], path, "exec", dont_inherit=True)
        return get_code(loader, name)  # which has its bytecode ready

    SourceFileLoader.get_code = get_first_code  # type: ignore[method-assign, assignment]
    sys.meta_path.append(_Deleted)


def _is_unchanged(loader: SourceFileLoader, path: str, source: bytes) -> bool:
    try:
        return loader.get_data(path) == source
    except OSError:
        return False


class _Deleted:
    """Finds a module whose file has gone, as after a checkout of another branch."""

    @staticmethod
    def find_spec(name: str, *_: object, **__: object) -> ModuleSpec | None:
        known = _known.get(name)
        return importlib.util.spec_from_file_location(name, known[0]) if known else None
