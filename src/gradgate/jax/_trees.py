"""The names of a pytree's leaves, and the boxes in which Flax keeps arrays."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from gradgate._core.names import Names, named

_BOXES = ("Variable", "VariableState", "AxisMetadata")
"""NNX's box, its form in a state before Flax 0.11, and the base of Linen's ``Partitioned``."""

FILTER = (
    "Call init() with a tree like the gradients: eqx.filter(model, eqx.is_inexact_array) in "
    "Equinox, and in NNX the variables that are differentiated."
)


def is_float(leaf: Any) -> bool:
    """Other leaves, such as the gradient of an integer, are passed through."""
    if not hasattr(leaf, "dtype"):
        return isinstance(leaf, float | complex)
    return bool(jnp.issubdtype(leaf.dtype, jnp.inexact))


def unboxed(tree: Any) -> Any:
    """The tree with each of Flax's boxes replaced by what it holds."""

    def content(node: Any) -> Any:
        if not _is_box(node):
            return node
        children = jax.tree.leaves(node, is_leaf=lambda child: child is not node)
        return unboxed(children[0])

    return jax.tree.map(content, tree, is_leaf=_is_box)


def counterparts(grads: Any, tree: Any) -> list[Any]:
    """What ``tree`` has at each leaf of ``grads``. Beside a None it may have anything."""
    leaves, structure = jax.tree.flatten(grads, is_leaf=lambda node: node is None)
    pairs = zip(leaves, structure.flatten_up_to(tree), strict=True)  # type: ignore[attr-defined]
    return [item for leaf, item in pairs if leaf is not None]


def check_arrays(params: Any) -> None:
    for name, leaf in _paths(params):
        if not hasattr(leaf, "dtype") and not isinstance(leaf, int | float | complex):
            raise TypeError(
                f"init() takes a tree of arrays, but {name!r} is a {type(leaf).__name__}. {FILTER}"
            )


def leaf_names(tree: Any) -> Names:
    """Each float leaf's path, joined with dots."""
    paths = list(_paths(tree))
    # named() merges identical objects, but in a pytree one array in two places is two parameters.
    # So it gets a distinct placeholder for each leaf.
    tokens = [(name, object()) for name, leaf in paths if is_float(leaf)]
    names, _ = named(tokens, lambda item: type(item) is object)
    return replace(names, outside=tuple(name for name, leaf in paths if not is_float(leaf)))


def _paths(tree: Any) -> Iterator[tuple[str, Any]]:
    for path, leaf in jax.tree.leaves_with_path(tree):
        yield jax.tree_util.keystr(path, simple=True, separator=".") or "0", leaf


def _is_box(node: Any) -> bool:
    return any(
        base.__name__ in _BOXES and base.__module__.startswith("flax.")
        for base in type(node).__mro__
    )


def unit_axes(tree: Any) -> list[int]:
    """Each leaf's axis of output units: the first in a module of Equinox, and else the last."""
    module = getattr(sys.modules.get("equinox"), "Module", ())
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, module))
    return [0 if isinstance(node, module) else -1 for node in nodes for _ in jax.tree.leaves(node)]
