"""The recipe: a TOML file that configures speaker scoring. `recipes/` holds the bundled ones.

The field names in this module are hashed into model versions and calibration keys: do not rename them.
"""

import json
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from ivrasv.common.config import check_value_types
from ivrasv.common.files import deep_merge, read_toml
from ivrasv.errors import InputError
from ivrasv.voice.registry import format_validation_error

BUNDLED_RECIPES_DIRECTORY = Path(__file__).parent / "recipes"
_MAX_BASE_DEPTH = 8

type SegmentationModeName = Literal["txt", "nwd", "man"]


class _RecipeModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class SegmentationConfig(_RecipeModel):
    acoustic: Literal["gaussian", "neural"] | None = None  # None selects the pack's most accurate model.
    world: SegmentationModeName = "txt"
    enrolment: SegmentationModeName = "txt"
    test: SegmentationModeName = "txt"


class ExpertConfig(_RecipeModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    kind: str
    units: tuple[str, ...] | None = Field(None, min_length=1)  # None selects all units.
    weight: float = Field(1.0, ge=0)
    normaliser: str = "world"
    options: dict[str, Any] = {}


class CombinationConfig(_RecipeModel):
    # "utterance" divides the summed log-likelihood ratios by the total frame count. "token" divides each
    # token's ratio by that token's frame count.
    length: Literal["utterance", "token"] = "token"
    drop_outliers: int = Field(default=0, ge=0, le=3)


class MatrixConfig(_RecipeModel):
    choose: bool = False  # Whether the unit ranking biases the choice of passwords.
    weigh: bool = False  # Whether the unit ranking weights the token scores.
    shrinkage: float = Field(default=1.0, ge=0)  # The prior weight of the population's means, in scores.


class DecisionConfig(_RecipeModel):
    maker: str = "likelihood-ratio"
    recalibration: Path | None = None
    options: dict[str, Any] = {}


class Recipe(_RecipeModel):
    path: Path = Field(exclude=True)
    background: str
    # The directory of the recipe that sets `background`, which may be a base of this one.
    background_directory: Path = Field(BUNDLED_RECIPES_DIRECTORY, exclude=True)
    segmentation: SegmentationConfig = SegmentationConfig()
    experts: dict[str, ExpertConfig]
    combination: CombinationConfig = CombinationConfig()
    matrix: MatrixConfig = MatrixConfig()
    decision: DecisionConfig = DecisionConfig()

    @model_validator(mode="after")
    def _remove_disabled_experts(self) -> Self:
        """A recipe disables an expert of its base by setting the weight to 0."""
        for name in [name for name, config in self.experts.items() if not config.weight]:
            del self.experts[name]
        if not self.experts:
            raise ValueError("needs an expert with a weight above 0")
        return self

    @classmethod
    def load(cls, name: str | Path, **overrides: Any) -> Self:
        """Load the bundled recipe or the file `name`, and merge the tables in `overrides` over it."""
        path = _find_recipe_path(name, Path())
        tables = deep_merge(_read_with_bases(path, _MAX_BASE_DEPTH), overrides)
        if "background" not in tables:
            raise InputError(f'{path}: needs a `background`, or a first line such as base = "default".')
        try:
            check_value_types(cls, tables)
            return cls.model_validate(tables | {"path": path})
        except ValidationError as error:
            raise InputError(f"{path}: {format_validation_error(error)}") from None
        except ValueError as error:
            raise InputError(f"{path}: {error}") from None

    def serialise_model_config(self) -> str:
        """Return, as canonical JSON, the settings that a speaker model depends on."""
        expert_fields = {"__all__": {"kind", "units", "weight", "options"}}
        return self._serialise_fields(include={"experts": expert_fields, "matrix": {"shrinkage"}})

    def serialise_scoring_config(self) -> str:
        """Return, as canonical JSON, the settings that a score, and therefore a calibration, depends on."""
        return self._serialise_fields(exclude={"background": True, "decision": True, "matrix": {"choose"}})

    def _serialise_fields(self, **field_selection: Any) -> str:
        # Defaults are omitted, so that adding a key does not invalidate stored models and calibrations.
        tables = self.model_dump(mode="json", exclude_defaults=True, **field_selection)
        return json.dumps({name: table for name, table in tables.items() if table}, sort_keys=True)


def _find_recipe_path(name: str | Path, directory: Path) -> Path:
    bundled_names = sorted(path.stem for path in BUNDLED_RECIPES_DIRECTORY.glob("*.toml"))
    if str(name) in bundled_names:
        return BUNDLED_RECIPES_DIRECTORY / f"{name}.toml"
    if not (directory / name).is_file():
        raise InputError(f'"{name}" is not a recipe. Use {", ".join(bundled_names)} or a TOML file.')
    return directory / name


def _read_with_bases(path: Path, remaining_depth: int) -> dict[str, Any]:
    """Return the tables of the recipe at `path`, merged over those of its chain of bases."""
    tables = _resolve_paths(read_toml(path), path.parent)
    if "base" not in tables:
        return tables
    if not remaining_depth:
        raise InputError(f"{path}: base: the chain of bases is cyclic, or longer than {_MAX_BASE_DEPTH}.")
    try:
        base_path = _find_recipe_path(str(tables.pop("base")), path.parent)
    except InputError as error:
        raise InputError(f"{path}: base: {error}") from None
    return deep_merge(_read_with_bases(base_path, remaining_depth - 1), tables)


def _resolve_paths(tables: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Resolve file names against the `directory` of the recipe that contains them, which may be a base."""
    if "background" in tables:
        tables["background_directory"] = directory
    decision = tables.get("decision")
    if isinstance(decision, dict) and "recalibration" in decision:
        decision["recalibration"] = directory / str(decision["recalibration"])
    return tables
