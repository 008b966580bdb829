"""Serialises nested dictionaries of arrays in the safetensors format, which cannot execute code."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import numpy as safetensors

# Plain aliases, because plug-ins import them and may evaluate them at run time.
Array = NDArray[Any]
Tree = dict[str, Any]  # Each value is an array or another tree.

# Keys include unit names, which are user data and may contain any printable character.
_KEY_SEPARATOR = "\x1f"


def serialise_tree(tree: Tree) -> bytes:
    return bytes(safetensors.save(dict(_flatten_tree(tree, ""))))


def deserialise_tree(content: bytes) -> Tree:
    tree: Tree = {}
    for flat_key, array in sorted(safetensors.load(content).items()):
        *parent_keys, leaf_key = flat_key.split(_KEY_SEPARATOR)
        node = tree
        for key in parent_keys:
            node = node.setdefault(key, {})
        node[leaf_key] = array
    return tree


def encode_text(text: str) -> Array:
    """Return `text` as an array of UTF-8 bytes, which a tree can hold."""
    return np.frombuffer(text.encode(), np.uint8)


def decode_text(array: Array) -> str:
    return array.tobytes().decode()


def _flatten_tree(tree: Tree, prefix: str) -> Iterator[tuple[str, Array]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _flatten_tree(value, prefix + key + _KEY_SEPARATOR)
        else:
            yield prefix + key, np.asarray(value, order="C")
