"""Reads the graph of an ONNX file with a minimal Protocol Buffers parser.

The `onnx` package would add about 0.14 s and 20 MB to the start-up of every process.
"""

import struct
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Tensor = NDArray[Any]
type _Fields = dict[int, list[Any]]

# Field numbers and enumerations from onnx.proto.
_MODEL_GRAPH = 7
_GRAPH_NODE, _GRAPH_INITIALIZER, _GRAPH_INPUT, _GRAPH_OUTPUT = 1, 5, 11, 12
_VALUE_INFO_NAME = 1
_NODE_INPUT, _NODE_OUTPUT, _NODE_OP_TYPE, _NODE_ATTRIBUTE, _NODE_DOMAIN = 1, 2, 4, 5, 7
_ATTRIBUTE_NAME, _ATTRIBUTE_TYPE = 1, 20
_ATTRIBUTE_FLOAT, _ATTRIBUTE_INT, _ATTRIBUTE_STRING, _ATTRIBUTE_TENSOR, _ATTRIBUTE_INTS = 2, 3, 4, 5, 8
_TYPE_FLOAT, _TYPE_INT, _TYPE_STRING, _TYPE_TENSOR, _TYPE_INTS = 1, 2, 3, 4, 7
_TENSOR_DIMS, _TENSOR_DATA_TYPE, _TENSOR_NAME, _TENSOR_RAW_DATA = 1, 2, 8, 9
_DTYPES = {1: "<f4", 7: "<i8"}

_WIRE_TYPE_VARINT, _WIRE_TYPE_LENGTH_DELIMITED, _WIRE_TYPE_FIXED32 = 0, 2, 5
_MAX_VARINT_BYTES = 10


@dataclass(frozen=True, eq=False)
class Node:
    """One operator call. An omitted optional input has the name ""."""

    operator: str
    inputs: tuple[str, ...]
    output: str
    attributes: dict[str, Any]


@dataclass(frozen=True, repr=False)
class Graph:
    """The nodes are in execution order. The constants are read-only views of the file's content."""

    nodes: list[Node]
    constants: dict[str, Tensor]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


def parse_graph(content: bytes) -> Graph:
    """Return the graph of an ONNX model. Raise `ValueError` if `content` is malformed or unsupported."""
    try:
        graph = _parse_message(_parse_message(memoryview(content))[_MODEL_GRAPH][0])
        tensors = map(_parse_message, graph[_GRAPH_INITIALIZER])
        constants = {_decode_text(tensor[_TENSOR_NAME][0]): _parse_tensor(tensor) for tensor in tensors}
        nodes = [_parse_node(_parse_message(node)) for node in graph[_GRAPH_NODE]]
        inputs = tuple(name for name in _parse_names(graph[_GRAPH_INPUT]) if name not in constants)
        return Graph(nodes, constants, inputs, _parse_names(graph[_GRAPH_OUTPUT]))
    except IndexError, TypeError, struct.error:
        raise ValueError("a required protobuf field is missing or has the wrong wire type") from None


def _parse_names(value_infos: list[memoryview]) -> tuple[str, ...]:
    return tuple(_decode_text(_parse_message(info)[_VALUE_INFO_NAME][0]) for info in value_infos)


def _parse_node(node: _Fields) -> Node:
    name_parts = map(_decode_text, [*node[_NODE_DOMAIN], node[_NODE_OP_TYPE][0]])
    operator = ".".join(filter(None, name_parts))
    if len(node[_NODE_OUTPUT]) != 1:
        raise ValueError(f"the operator {operator} with {len(node[_NODE_OUTPUT])} outputs is unsupported")
    attributes = {
        _decode_text(attribute[_ATTRIBUTE_NAME][0]): _parse_attribute(attribute, operator)
        for attribute in map(_parse_message, node[_NODE_ATTRIBUTE])
    }
    inputs = tuple(map(_decode_text, node[_NODE_INPUT]))
    return Node(operator, inputs, _decode_text(node[_NODE_OUTPUT][0]), attributes)


def _parse_attribute(attribute: _Fields, operator: str) -> Any:
    attribute_type = attribute[_ATTRIBUTE_TYPE][0]
    if attribute_type == _TYPE_FLOAT:
        return struct.unpack("<f", attribute[_ATTRIBUTE_FLOAT][0])[0]
    if attribute_type == _TYPE_INT:
        return int(attribute[_ATTRIBUTE_INT][0])
    if attribute_type == _TYPE_STRING:
        return _decode_text(attribute[_ATTRIBUTE_STRING][0])
    if attribute_type == _TYPE_TENSOR:
        return _parse_tensor(_parse_message(attribute[_ATTRIBUTE_TENSOR][0]))
    if attribute_type == _TYPE_INTS:
        return tuple(map(int, attribute[_ATTRIBUTE_INTS]))
    raise ValueError(f"the operator {operator} has an attribute of the unsupported type {attribute_type}")


def _parse_tensor(tensor: _Fields) -> Tensor:
    data_type = tensor[_TENSOR_DATA_TYPE][0]
    if data_type not in _DTYPES or not tensor[_TENSOR_RAW_DATA]:
        raise ValueError(f"a tensor must be float32 or int64 and have raw_data, got data type {data_type}")
    return np.frombuffer(tensor[_TENSOR_RAW_DATA][0], _DTYPES[data_type]).reshape(tensor[_TENSOR_DIMS])


def _decode_text(content: memoryview) -> str:
    return str(content, "utf-8")


def _parse_message(message: memoryview) -> _Fields:
    """Return the values of each field, by field number."""
    fields: _Fields = defaultdict(list)
    offset = 0
    while offset < len(message):
        tag, offset = _parse_varint(message, offset)
        field_number, wire_type = divmod(tag, 8)
        value, offset = (4, offset) if wire_type == _WIRE_TYPE_FIXED32 else _parse_varint(message, offset)
        has_payload = wire_type in (_WIRE_TYPE_LENGTH_DELIMITED, _WIRE_TYPE_FIXED32)
        if wire_type == _WIRE_TYPE_VARINT:
            fields[field_number].append(value)
        elif has_payload and 0 <= value <= len(message) - offset:
            fields[field_number].append(message[offset : offset + value])
            offset += value
        else:
            raise ValueError(
                f"protobuf field {field_number} of wire type {wire_type} is unsupported or truncated"
            )
    return fields


def _parse_varint(message: memoryview, offset: int) -> tuple[int, int]:
    """Return the signed 64-bit integer at `offset`, and the offset that follows it."""
    value = 0
    for index, byte in enumerate(message[offset : offset + _MAX_VARINT_BYTES]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return (value + 2**63) % 2**64 - 2**63, offset + index + 1
    raise ValueError(f"the protobuf varint at offset {offset} is unterminated")
