"""Running a script or a module in this process, as ``python`` would."""

from __future__ import annotations

import builtins
import importlib.util
import os
import pkgutil
import runpy
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any


class Stopped(BaseException):
    """Raised into a script to end it early. ``except Exception`` does not catch it."""


def run(target: str, arguments: Sequence[str], is_module: bool) -> bool:
    """Whether it succeeded. If not, its traceback or its last words have been printed."""
    sys.argv[:] = [target, *arguments]
    try:
        (_run_module if is_module else _run_path)(target)
    except Stopped:
        pass
    except SystemExit as ending:
        if not isinstance(ending.code, int | None):
            print(ending.code, file=sys.stderr)
        return not ending.code
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return False
    return True


def _run_module(name: str) -> None:
    _search_first(os.getcwd())
    runpy.run_module(name, run_name="__main__", alter_sys=True)


def _run_path(path: str) -> None:
    if pkgutil.get_importer(path) is not None:  # a folder or an archive, with a __main__.py
        runpy.run_path(path, run_name="__main__")
        return
    # runpy would make argv[0] and __file__ the same, and take __main__ away before exit handlers.
    file = os.path.abspath(path)
    _search_first(os.path.dirname(os.path.realpath(path)))
    loader = SourceFileLoader("__main__", file)
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__file__=file, __loader__=loader, __builtins__=builtins, __cached__=None)
    exec(compile(loader.get_data(file), file, "exec", dont_inherit=True), vars(main))


def _search_first(folder: str) -> None:
    """Take the place that Python gave to the launcher's own folder."""
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = folder


@contextmanager
def after_import(name: str, callback: Callable[[], None]) -> Iterator[None]:
    """Call back once the program has imported a package, which may read variables that it sets."""

    class Finder:
        busy = False

        def find_spec(self, wanted: str, *_: Any) -> ModuleSpec | None:
            if wanted != name or self.busy:
                return None
            self.busy = True
            try:
                spec = importlib.util.find_spec(name)
            finally:
                self.busy = False
            if spec is not None and (loader := spec.loader) is not None:

                def exec_module(module: ModuleType) -> None:
                    del loader.exec_module
                    loader.exec_module(module)
                    callback()

                loader.exec_module = exec_module  # type: ignore[method-assign]
            return spec

    if name in sys.modules:
        callback()
    sys.meta_path.insert(0, finder := Finder())
    try:
        yield
    finally:
        sys.meta_path[:] = [each for each in sys.meta_path if each is not finder]
