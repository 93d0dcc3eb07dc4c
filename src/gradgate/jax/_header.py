"""The header of a state: the format's version and the leaves' names, as the bytes of JSON.

A checkpoint is restored into the tree that ``init`` makes, so a further leaf would keep every older
checkpoint from loading. But all headers start with the same bytes, ``{"version": ``, and these
have room for the two things that the first release did not store:

- Bytes 0 to 8, while a window that was given ``value=`` is open: a zero, and then the mean so far.
- Byte 11: a tab for the space says that the rules' states are sorted by their patterns.
"""

from __future__ import annotations

import json
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from gradgate._core.arrays import Array

_VERSION = 1
_START = b'{"version'
_SORTED_AT, _TAB = 11, 9


def header_for(names: Sequence[str], as_long_as: Sequence[str]) -> Array:
    """Padded to the length that it has with the leaves' full paths.

    Checkpoints of gradgate 0.1 hold those, and are restored into an array of the same shape.
    """
    text, full = (json.dumps({"version": _VERSION, "names": list(n)}) for n in (names, as_long_as))
    return jnp.asarray(np.frombuffer(text.ljust(len(full)).encode(), np.uint8))


def names_in(header: Array) -> list[str]:
    stored = json.loads(_START + np.asarray(header, np.uint8).tobytes()[len(_START) :])
    if stored["version"] > _VERSION:
        raise ValueError(
            f"This state has format version {stored['version']}, and this gradgate reads up to "
            f"{_VERSION}. Upgrade gradgate to read it."
        )
    return list(stored["names"])


def is_sorted(header: Array) -> Array:
    return header[_SORTED_AT] == _TAB


def marked_sorted(header: Array) -> Array:
    return jnp.asarray(header).at[_SORTED_AT].set(_TAB)


def stored_value(header: Array, dtype: np.dtype[np.generic]) -> tuple[Array, Array]:
    """Whether the header holds a value, and that value."""
    return header[0] == 0, lax.bitcast_convert_type(header[1 : 1 + dtype.itemsize], dtype)


def with_value(header: Array, value: Array, keep: Array) -> Array:
    """The header with ``value`` in it if ``keep`` is true, and otherwise with no value."""
    data = jnp.pad(lax.bitcast_convert_type(lax.stop_gradient(value), jnp.uint8), (1, 0))
    start = jnp.where(keep, data, np.frombuffer(_START[: len(data)], np.uint8))
    return jnp.concatenate([start, header[len(data) :]])
