import pytest

from ivrasv.errors import InputError
from ivrasv.voice.recipe import Recipe


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("", 'needs a `background`, or .* base = "default"'),
        ('base = "DEFAULT"', 'base: "DEFAULT" is not a recipe'),
        pytest.param("base = " + "[" * 5000, "is not TOML", id="deep"),
        pytest.param("base = " + "1" * 5000, "is not TOML", id="long"),
    ],
)
def test_recipe_invalid_file_reports_path_and_cause(write_file, recipe, message):
    with pytest.raises(InputError, match=rf"custom\.toml: {message}"):
        Recipe.load(write_file(recipe, "custom.toml"))
