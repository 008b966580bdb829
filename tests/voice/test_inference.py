import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from ivrasv.voice.experts.speaker_network import SpeakerNetwork
from ivrasv.voice.inference.graph import parse_graph
from ivrasv.voice.inference.program import Program

CHANNEL_COUNT = 6
SAME_PADS = [1, 1, 1, 1]


def make_tensor(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


CONSTANTS = {
    "kernel": make_tensor(CHANNEL_COUNT, CHANNEL_COUNT, 3, 3),
    "pointwise": make_tensor(CHANNEL_COUNT, CHANNEL_COUNT, 1, 1),
    "matrix": make_tensor(4, 7),
    "variance": make_tensor(CHANNEL_COUNT) ** 2,
    **{name: make_tensor(CHANNEL_COUNT, seed=seed) for seed, name in enumerate(["scale", "bias", "mean"])},
    "zero": np.array(0),
    "one": np.array([1]),
    "minus_one": np.array([-1]),
    "min_index": np.array([-(2**63)]),
    "shape": np.array([0, -1]),
    "matrix_shape": np.array([-1, 7]),
}
NORM_PARAMETERS = "scale bias mean variance"


def make_node(operator, inputs, output, **attributes):
    return helper.make_node(operator, inputs.split(), [output], **attributes)


def build_model(nodes):
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, None)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(constant, name) for name, constant in CONSTANTS.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)])


def compile_model(nodes):
    return Program(parse_graph(build_model(nodes).SerializeToString()))


def make_rectified_convolution(**attributes):
    return [make_node("Conv", "x kernel bias", "a", **attributes), make_node("Relu", "a", "y")]


SUPPORTED_GRAPHS = {
    "strides": make_rectified_convolution(pads=SAME_PADS, strides=[2, 3]),
    "dilated-height": make_rectified_convolution(pads=[2, 1, 2, 1], dilations=[2, 1], strides=[1, 2]),
    "dilated-width": make_rectified_convolution(pads=[1, 3, 1, 3], dilations=[1, 3], strides=[1, 2]),
    "shortcut-computed-after-convolution": [
        make_node("Conv", "x kernel", "a", pads=SAME_PADS, strides=[2, 2]),
        make_node("BatchNormalization", f"a {NORM_PARAMETERS}", "b", epsilon=0.5),
        make_node("Conv", "x pointwise bias", "c", strides=[2, 2]),
        make_node("Add", "c b", "d"),
        make_node("Relu", "d", "y"),
    ],
    "convolution-with-two-consumers": [
        make_node("Conv", "x pointwise", "a"),
        make_node("Relu", "a", "b"),
        make_node("Sub", "a b", "y"),
    ],
    "batch-normalisation": [make_node("BatchNormalization", f"x {NORM_PARAMETERS}", "y")],
    "gemm": [
        make_node("Reshape", "x matrix_shape", "a"),
        make_node("Gemm", "a matrix", "y", transB=1, alpha=0.5),
    ],
    "indexing": [
        make_node("Gather", "x zero", "a", axis=-2),
        make_node("Slice", "a minus_one min_index one minus_one", "b"),
        make_node("Unsqueeze", "b minus_one", "c"),
        make_node("Reshape", "c shape", "y"),
    ],
    "reductions": [
        make_node("Sigmoid", "x", "a"),
        make_node("ReduceSum", "a one", "b", keepdims=0),
        make_node("ReduceMean", "a", "c"),
        make_node("Div", "b c", "y"),
    ],
}


@pytest.mark.parametrize("nodes", SUPPORTED_GRAPHS.values(), ids=SUPPORTED_GRAPHS)
def test_program_matches_onnx_reference_evaluator(nodes):
    inputs = make_tensor(1, CHANNEL_COUNT, 9, 7)
    [expected] = ReferenceEvaluator(build_model(nodes)).run(None, {"x": inputs})

    [actual] = compile_model(nodes).run(inputs)

    assert (actual.shape, actual.dtype) == (expected.shape, np.float32)
    assert np.linalg.norm(actual - expected) <= 1e-3 * np.linalg.norm(expected)


def test_convolution_output_is_channels_last_in_memory():
    [output] = compile_model(SUPPORTED_GRAPHS["strides"]).run(make_tensor(1, CHANNEL_COUNT, 9, 7))

    assert output.transpose(0, 2, 3, 1).flags.c_contiguous


@pytest.mark.parametrize(
    ("nodes", "expected_message"),
    [
        ([make_node("Softmax", "x", "y")], "the operator Softmax is unsupported"),
        ([make_node("Relu", "x", "y", domain="example")], "the operator example.Relu is unsupported"),
        ([make_node("Relu", "x", "y", alpha=0.1)], "operator Relu is unsupported.*alpha"),
        ([make_node("Relu", "missing", "y")], "Relu reads undefined values.*missing"),
        ([make_node("Relu", "x", "a")], r"outputs \['y'\] are undefined"),
        ([make_node("Conv", "x x", "y")], "Conv needs constant parameters"),
        ([make_node("Conv", "x kernel", "y", pads=SAME_PADS)], "Conv must be followed by Relu"),
        (make_rectified_convolution(), r"Conv must have pads \(1, 1, 1, 1\)"),
        (make_rectified_convolution(pads=SAME_PADS, group=2), "Conv .* group 2"),
    ],
)
def test_unsupported_graph_is_rejected_at_load(nodes, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        compile_model(nodes)


def test_speaker_network_with_other_inputs_is_rejected():
    with pytest.raises(ValueError, match=r"inputs and outputs must be.*frames"):
        SpeakerNetwork(build_model([make_node("Relu", "x", "y")]).SerializeToString())


def test_corrupted_file_loads_or_raises_value_error():
    content = np.frombuffer(build_model(SUPPORTED_GRAPHS["indexing"]).SerializeToString(), np.uint8)
    rng = np.random.default_rng(0)
    rejection_count = 0
    for _ in range(300):
        corrupted = content.copy()
        corrupted[rng.integers(len(content), size=3)] = rng.integers(256, size=3)
        try:
            Program(parse_graph(corrupted.tobytes()))
        except ValueError:
            rejection_count += 1
    assert rejection_count
