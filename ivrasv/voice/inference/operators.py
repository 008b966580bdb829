"""The ONNX operators that run in NumPy.

Each function takes the node's inputs as positional arguments, and its attributes as keyword arguments.
None of them changes the memory layout, so a tensor that is NCHW in the graph stays channels-last in memory.
"""

import inspect
import math
import re
from collections.abc import Callable
from functools import partial
from itertools import repeat

import numpy as np

from ivrasv.voice.inference.graph import Node, Tensor

type Operation = Callable[..., Tensor]


def bind_operator(node: Node) -> Operation:
    """Return the function of `node`'s inputs. Raise `ValueError` if the operator is unsupported."""
    if node.operator not in _OPERATORS:
        raise ValueError(f"the operator {node.operator} is unsupported")
    return bind_attributes(_OPERATORS[node.operator], node)


def bind_attributes[Result](function: Callable[..., Result], node: Node) -> Callable[..., Result]:
    """Return `function` with the attributes of `node`, in snake case, as its keyword arguments."""
    attributes = {re.sub("(?=[A-Z])", "_", name).lower(): value for name, value in node.attributes.items()}
    try:
        inspect.signature(function).bind(*node.inputs, **attributes)
    except TypeError as error:
        raise ValueError(f"this form of the operator {node.operator} is unsupported: {error}") from None
    return partial(function, **attributes) if attributes else function


def fold_batch_norm(
    _input_name: str,
    weight: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    /,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> tuple[Tensor, Tensor]:
    """Return the scale and shift that are equivalent to a BatchNormalization node."""
    if training_mode:
        raise ValueError("the operator BatchNormalization must have training_mode 0, got 1")
    scale = weight / np.sqrt(variance + epsilon)
    return scale, bias - mean * scale


def scale_channels(scale: Tensor, shift: Tensor, x: Tensor) -> Tensor:
    result: Tensor = x.swapaxes(1, -1) * scale + shift
    return result.swapaxes(1, -1)


def _multiply_general(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    /,
    *,
    alpha: float = 1,
    beta: float = 1,
    trans_a: int = 0,
    trans_b: int = 0,
) -> Tensor:
    product: Tensor = (a.T if trans_a else a) @ (b.T if trans_b else b)
    if alpha != 1:
        product *= alpha
    if c is not None:
        product += c if beta == 1 else beta * c
    return product


def _divide(a: Tensor, b: Tensor, /) -> Tensor:
    quotient: Tensor = a / b
    # Integer division truncates towards zero.
    return quotient.astype(a.dtype, copy=False)


def _reduce(
    function: Operation,
    x: Tensor,
    axes: Tensor | None = None,
    /,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    if axes is None or not axes.size:
        return x if noop_with_empty_axes else function(x, keepdims=bool(keepdims))
    return function(x, tuple(axes.tolist()), keepdims=bool(keepdims))


def _reshape(x: Tensor, shape: Tensor, /, *, allowzero: int = 0) -> Tensor:
    sizes = shape.tolist()
    return x.reshape(sizes if allowzero else [size or x.shape[axis] for axis, size in enumerate(sizes)])


def _slice(
    x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None, /
) -> Tensor:
    slices = [slice(None)] * x.ndim
    bounds = starts.tolist(), ends.tolist(), repeat(1) if steps is None else steps.tolist()
    for axis, *bound in zip(range(x.ndim) if axes is None else axes.tolist(), *bounds, strict=False):
        slices[axis] = slice(*bound)
    return x[tuple(slices)]


def _unsqueeze(x: Tensor, axes: Tensor, /) -> Tensor:
    selection: list[slice | None] = [slice(None)] * (x.ndim + len(axes))
    for axis in axes.tolist():
        selection[axis] = None
    return x[tuple(selection)]


def _gather(x: Tensor, indices: Tensor, /, *, axis: int = 0) -> Tensor:
    # A Python integer selects a view, whereas an array of indices makes a copy.
    selection = indices if indices.ndim else int(indices)
    return np.asarray(x[(*repeat(slice(None), axis % x.ndim), selection)])


_OPERATORS: dict[str, Operation] = {
    "Add": lambda a, b, /: a + b,
    "Concat": lambda *tensors, axis: np.concatenate(tensors, axis),
    "Constant": lambda *, value: value,
    "Div": _divide,
    "Flatten": lambda x, /, *, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Gather": _gather,
    "Gemm": _multiply_general,
    "Identity": lambda x, /: x,
    "MatMul": lambda a, b, /: a @ b,
    "Mul": lambda a, b, /: a * b,
    "ReduceMean": partial(_reduce, np.ndarray.mean),
    "ReduceSum": partial(_reduce, np.ndarray.sum),
    "Relu": lambda x, /: np.maximum(x, 0),
    "Reshape": _reshape,
    "Shape": lambda x, /, *, start=0, end=None: np.array(x.shape[start:end], np.int64),
    # Unlike 1 / (1 + exp(-x)), this cannot overflow.
    "Sigmoid": lambda x, /: (1 + np.tanh(x / 2)) / 2,
    "Slice": _slice,
    "Sub": lambda a, b, /: a - b,
    "Transpose": lambda x, /, *, perm=None: x.transpose(perm),
    "Unsqueeze": _unsqueeze,
}
