"""A minimal ONNX speaker model, and recipes that use it."""

import hashlib

import numpy as np
from onnx import TensorProto, helper, numpy_helper

EMBEDDING_SIZE = 24


def build_tiny_network(seed=0, band_count=80):
    """Return a model of one random layer. The output `hidden` is per frame, and `embs` is its mean."""
    weights = np.random.default_rng(seed).normal(size=(band_count, EMBEDDING_SIZE)).astype(np.float32)
    nodes = [
        helper.make_node("MatMul", ["feats", "weights"], ["sums"]),
        helper.make_node("Relu", ["sums"], ["hidden"]),
        helper.make_node("ReduceMean", ["hidden"], ["embs"], axes=[1], keepdims=0),
    ]
    shapes = {"feats": [1, "t", band_count], "embs": [1, EMBEDDING_SIZE], "hidden": [1, "t", EMBEDDING_SIZE]}
    features, *outputs = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in shapes.items()
    )
    graph = helper.make_graph(
        nodes, "tiny", [features], outputs, [numpy_helper.from_array(weights, "weights")]
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    return model.SerializeToString()


def write_recipe(directory, pinned_content, **options):
    """Write a recipe based on `large` that pins the hash of `pinned_content`, unless that is None.

    The values of `options` are TOML text.
    """
    if pinned_content is not None:
        options["sha256"] = f'"{hashlib.sha256(pinned_content).hexdigest()}"'
    option_lines = [f"{key} = {value}" for key, value in options.items()]
    path = directory / "custom.toml"
    path.write_text("\n".join(['base = "large"', "[experts.large.options]", *option_lines]))
    return path
