"""Nothing that the release made public is removed or changed. Additions are free."""

import subprocess
import sys
from importlib.metadata import entry_points

import pytest
from released_project import breaks, recorded
from released_surface import MODELS, commands, python_names, reports, weights


@pytest.fixture(scope="module")
def fields():
    return reports()


def test_commands_keep_their_arguments_and_flags():
    assert breaks(recorded("commands"), commands()) == []


@pytest.mark.slow
def test_both_ways_to_start_it_work():
    assert [script.value for script in entry_points(group="console_scripts", name="runner")] == ["runner.cli:main"]
    done = subprocess.run([sys.executable, "-m", "runner", "--help"], capture_output=True, text=True, check=True)
    assert "finetune" in done.stdout


def test_python_names_keep_their_places_and_signatures():
    assert breaks(recorded("python"), python_names()) == []


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_built_in_model_keeps_its_weights_names_shapes_and_order(name):
    assert breaks(recorded("weights")[name], weights(name)) == []


@pytest.mark.slow
@pytest.mark.parametrize("label", recorded("fields"))
def test_json_and_stored_files_keep_their_fields(fields, label):
    assert [field for field in recorded("fields")[label] if field not in fields[label]] == []
