"""Resolves the component names in a recipe to built-in objects or to other packages' entry points."""

from functools import wraps
from importlib.metadata import EntryPoint, entry_points
from typing import Any, Literal

from pydantic import ValidationError, validate_call

from ivrasv.errors import InputError

type ComponentGroup = Literal["features", "experts", "normalisers", "deciders"]

BUILT_IN_COMPONENTS: dict[ComponentGroup, dict[str, str]] = {
    "features": {
        "mean-subtracted": "ivrasv.voice.experts.features:compute_cmn_features",
        "plain": "ivrasv.voice.experts.features:compute_plain_features",
        "static": "ivrasv.voice.experts.features:compute_static_features",
    },
    "experts": {
        "word-hmm": "ivrasv.voice.experts.word_hmm:WordHmmExpert",
        "word-vector": "ivrasv.voice.experts.supervectors:SupervectorExpert",
        "network": "ivrasv.voice.experts.bundled:BundledNetworkExpert",
        "onnx": "ivrasv.voice.experts.onnx_expert:OnnxExpert",
    },
    "normalisers": {
        "world": "ivrasv.voice.normalisers:Normaliser",
        "speaker": "ivrasv.voice.normalisers:ZNormaliser",
        "cohort": "ivrasv.voice.normalisers:TopCohortNormaliser",
        "neighbours": "ivrasv.voice.neighbours:NeighbourNormaliser",
    },
    "deciders": {
        "likelihood-ratio": "ivrasv.voice.decision:LikelihoodRatioDecider",
        "threshold": "ivrasv.voice.decision:FixedThresholdDecider",
    },
}


def load_component(group: ComponentGroup, name: str) -> Any:
    """Import and return the class or function `name`. A built-in name takes precedence over a plug-in."""
    entry_point_group = f"ivrasv.{group}"
    built_ins = BUILT_IN_COMPONENTS[group]
    if name in built_ins:
        return EntryPoint(name, built_ins[name], entry_point_group).load()
    plugins = entry_points(group=entry_point_group)
    if name not in plugins.names:
        available_names = ", ".join([*built_ins, *sorted(plugins.names)])
        raise InputError(
            f'"{name}" is not one of the {group}. Use {available_names}, or install its package.'
        )
    return plugins[name].load()


def create_component(
    group: ComponentGroup, name: str, location: str, /, *arguments: Any, **options: Any
) -> Any:
    """Instantiate the class `name`, validating `options` against the annotations of its `__init__`.

    `location` identifies the recipe's table in error messages.
    """
    component_class = load_component(group, name)

    # Pydantic validates calls to functions, not to classes, so this function takes the signature of __init__.
    @validate_call(config={"arbitrary_types_allowed": True})
    @wraps(component_class.__init__)
    def construct(_self: None, /, *validated_arguments: Any, **validated_options: Any) -> Any:
        return component_class(*validated_arguments, **validated_options)

    try:
        return construct(None, *arguments, **options)
    except ValidationError as error:
        raise InputError(f"{location}.options.{format_validation_error(error)}") from None


def format_validation_error(error: ValidationError) -> str:
    """Return the first failure in `error` as "key: reason."."""
    failure = error.errors()[0]
    is_unknown_key = failure["type"] in ("extra_forbidden", "unexpected_keyword_argument")
    reason = "is not a known key" if is_unknown_key else failure["msg"].removeprefix("Value error, ")
    key = ".".join(map(str, failure["loc"])) or "the recipe"
    return f"{key}: {reason}."
