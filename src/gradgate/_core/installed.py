"""Telling the user's own code from that of installed libraries."""

from __future__ import annotations

import os
import site
import sys
import sysconfig
from functools import lru_cache

_FOLDERS = tuple(
    os.path.join(folder, "")
    for folder in {
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
    }
)


@lru_cache(maxsize=1024)
def is_installed(file: str) -> bool:
    return file.startswith((*_FOLDERS, "<frozen")) or f"{os.sep}site-packages{os.sep}" in file


@lru_cache(maxsize=1024)
def is_library(module_name: str) -> bool:
    if module_name.partition(".")[0] in ("torch", "gradgate", *sys.builtin_module_names):
        return True
    return is_installed(str(getattr(sys.modules.get(module_name), "__file__", None) or ""))
