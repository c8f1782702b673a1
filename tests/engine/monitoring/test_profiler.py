"""`--profile`."""

import json
from pathlib import Path

import pytest
from checks import assert_same_run


@pytest.mark.slow
@pytest.mark.parametrize(("slow", "limit"), [("TOY_SAMPLE_SECONDS", "Data"), ("TOY_STEP_SECONDS", "Compute")])
def test_profile_names_the_limit_and_changes_nothing(project, slow, limit):
    result = project("train", "--profile", "--json", **{slow: "0.05" if limit == "Compute" else "0.01"})
    run = json.loads(result.stdout)
    assert f"{limit} is the limit" in result.stderr
    events = json.loads(Path(run["dir"], "artifacts/profile/trace.json").read_text())["traceEvents"]
    assert any(event.get("name") == "aten::addmm" for event in events)
    assert_same_run(run, project.train(flags=["--root", "plain"]))
