"""The first code in each Python that a watched command starts, as its ``sitecustomize``.

That Python may be old, or have no gradgate. So this file stands alone, and imports next to nothing.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


class AfterImport:
    """Call back once the program has imported a module, or at once if it has done so already."""

    def __init__(self, name: str, callback: "Callable[[], object]") -> None:
        self._name, self._callback = name, callback
        if name in sys.modules:
            callback()
        else:
            sys.meta_path.insert(0, self)

    def close(self) -> None:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name != self._name or self not in sys.meta_path:
            return None
        later = [
            f for f in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(f, "find_spec")
        ]
        spec: Any = next(filter(None, (f.find_spec(name, path, target) for f in later)), None)
        if spec is None or not hasattr(spec.loader, "exec_module"):
            return spec
        loader, original = spec.loader, spec.loader.exec_module

        def exec_module(module: "Any") -> None:
            original(module)
            if module.__name__ == name:  # one loader may serve many modules
                loader.exec_module = original
                if self in sys.meta_path:
                    self.close()
                    self._callback()

        loader.exec_module = exec_module
        return spec


def _observe(folder: str) -> None:
    try:
        from gradgate._launch import child

        child.start(folder)
    except Exception as error:
        if os.path.isdir(folder):
            with open(os.path.join(folder, f"{os.getpid()}.unwatched"), "w") as file:
                file.write(f"{sys.executable}: {type(error).__name__}: {error}")


def _start() -> None:
    here = os.path.dirname(__file__)
    folder = os.path.dirname(here)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    with open(os.path.join(folder, "package")) as file:
        # PyTorch reads OMP_NUM_THREADS and the like as it is imported, and scripts set them first.
        AfterImport(file.read(), lambda: _observe(folder))
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")  # the one that this file has hidden
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    _start()
