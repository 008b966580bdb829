"""The background: the world models and bundled cohort that `ivrasv train background` fits for a recipe."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from safetensors import SafetensorError

from ivrasv.errors import InputError
from ivrasv.voice.arrays import Tree, decode_text, deserialise_tree, encode_text, serialise_tree
from ivrasv.voice.ensemble import ExpertEnsemble
from ivrasv.voice.model import SpeakerModel
from ivrasv.voice.recipe import BUNDLED_RECIPES_DIRECTORY, Recipe

BACKGROUND_FORMAT = 1
BACKGROUNDS_DIRECTORY = "backgrounds"  # Relative to a language pack.
TRAINING_HINT = "Fit it with `ivrasv train background`."
_VERSION_HEX_DIGITS = 16


@dataclass(frozen=True, eq=False, repr=False)
class Background:
    signatures: dict[str, str]  # By expert name.
    worlds: dict[str, Tree]  # By expert name.
    members: Sequence[SpeakerModel]

    @cached_property
    def content(self) -> bytes:
        """The bytes of the background's file."""
        return serialise_tree(
            {
                "format": np.array(BACKGROUND_FORMAT),
                "signatures": {name: encode_text(signature) for name, signature in self.signatures.items()},
                "worlds": self.worlds,
                "members": {f"{index:04}": model.to_tree() for index, model in enumerate(self.members)},
            }
        )

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            tree = deserialise_tree(path.read_bytes())
        except OSError as error:
            raise InputError(
                f"{path}: cannot read the background: {error.strerror}. {TRAINING_HINT}"
            ) from None
        except SafetensorError:
            raise InputError(f"{path}: the background is corrupt. {TRAINING_HINT}") from None
        if tree.get("format") != BACKGROUND_FORMAT:
            raise InputError(f"{path}: is not a background of format {BACKGROUND_FORMAT}. {TRAINING_HINT}")
        signatures = {name: decode_text(signature) for name, signature in tree["signatures"].items()}
        members = [SpeakerModel.from_tree(member) for member in tree["members"].values()]
        return cls(signatures, tree.get("worlds", {}), members)

    def load_world_models(self, ensemble: ExpertEnsemble) -> None:
        """Load each expert's world model into it, after checking that the signatures match."""
        for name, expert in ensemble.experts.items():
            if self.signatures.get(name) != expert.signature:
                raise InputError(
                    f'{ensemble.recipe.path}: the background was not fitted for the expert "{name}". '
                    f"{TRAINING_HINT}"
                )
            expert.load(self.worlds.get(name, {}))

    def compute_version(self, *configs: str) -> str:
        """Return a hash of this background and the serialised recipe settings in `configs`."""
        return hashlib.sha256("\n".join([self._digest, *configs]).encode()).hexdigest()[:_VERSION_HEX_DIGITS]

    def compute_world_version(self, expert_name: str) -> str:
        """Return a hash of one expert's world model, independent of the rest of the background."""
        content = serialise_tree(self.worlds.get(expert_name, {}))
        return hashlib.sha256(content).hexdigest()[:_VERSION_HEX_DIGITS]

    @cached_property
    def _digest(self) -> str:
        return hashlib.sha256(self.content).hexdigest()


def get_output_path(recipe: Recipe, pack_directory: Path, unit_set: str) -> Path:
    """Return the path that training writes to: in the pack for a bundled recipe, or beside the recipe."""
    is_bundled = recipe.path.parent == BUNDLED_RECIPES_DIRECTORY
    directory = pack_directory / BACKGROUNDS_DIRECTORY if is_bundled else recipe.path.parent
    return directory / f"{recipe.background}-{unit_set}.safetensors"


def find_background_path(recipe: Recipe, pack_directory: Path, unit_set: str) -> Path:
    """Search beside the recipe, beside the base recipe that names the background, and in the pack.

    If no file exists, return the path that training would write to.
    """
    output_path = get_output_path(recipe, pack_directory, unit_set)
    candidate_paths = (
        output_path,
        recipe.background_directory / output_path.name,
        pack_directory / BACKGROUNDS_DIRECTORY / output_path.name,
    )
    return next(filter(Path.exists, candidate_paths), output_path)
