"""A config keeps the id that the release gave it, and every config key keeps its name and default."""

import pytest
from released_ids import CONFIGS, file_id, merged, recipe_id
from released_project import RECORDED, breaks, recorded

IDS = recorded("ids")


@pytest.mark.parametrize("name", IDS["shipped"])
def test_a_shipped_config_and_a_users_copy_of_it_keep_their_id(name):
    assert file_id(RECORDED / "configs" / f"{name}.ini") == IDS["shipped"][name]
    assert recipe_id(name) == IDS["shipped"][name]


def test_the_starter_keeps_its_id():
    assert recipe_id() == IDS["starter"]


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_keeps_its_id_keys_and_defaults(name):
    assert breaks(recorded("configs")[name], merged(name)) == []
