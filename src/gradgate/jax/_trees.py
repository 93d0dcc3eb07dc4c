"""The names of a pytree's leaves, and the boxes in which Flax keeps arrays."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from gradgate._core.names import Names, named

_BOXES = ("Variable", "VariableState", "AxisMetadata")
"""NNX's box, its form in a state before Flax 0.11, and the base of Linen's ``Partitioned``."""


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
