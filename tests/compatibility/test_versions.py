"""A changed hash makes every deployment rebuild its speaker models and lose their adaptation."""

import pytest

from ivrasv.voice.recipe import Recipe
from ivrasv.voice.verifier import Verifier
from tests.support.compatibility import find_differences, read_release_json

RELEASED_VERSIONS = read_release_json("versions.json")


@pytest.mark.parametrize("name", RELEASED_VERSIONS)
def test_bundled_recipe_has_released_version_hashes(name):
    recipe, unit_set = name.split("/")

    verifier = Verifier.load(recipe, "en", unit_set)

    # The values are stored, but the attributes' names are not, so the hashes are looked up by value.
    strings = {value for attribute in dir(verifier) if isinstance(value := getattr(verifier, attribute), str)}
    assert verifier.version == RELEASED_VERSIONS[name]["verifier_version"]
    assert [kind for kind, digest in RELEASED_VERSIONS[name].items() if digest not in strings] == []


def test_large_recipe_has_released_hash_inputs():
    """This recipe has no version until it is fitted to an external model, so its fields are pinned."""
    fields = Recipe.load("large").model_dump(mode="json")

    assert find_differences(read_release_json("large-recipe.json"), fields) == []
