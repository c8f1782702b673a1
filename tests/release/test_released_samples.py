"""A task is given the samples and the random numbers that the release gave it."""

import numpy as np
import pytest
from released_project import RECORDED, breaks, recorded
from released_samples import BUILT_IN_TASKS, OWN_TASKS, batches, draws, held_out_boxes


@pytest.mark.parametrize("name", OWN_TASKS)
def test_a_users_task_sees_the_same_order_and_draws(name):
    assert breaks(recorded("draws")[name], draws(name)) == []


@pytest.mark.parametrize("name", BUILT_IN_TASKS)
def test_a_built_in_task_sees_the_same_batches_of_the_same_data(name):
    arrays, facts = batches(name)
    assert breaks(recorded("data")["tasks"][name], facts) == []
    with np.load(RECORDED / "batches" / f"{name}.npz") as released:
        for key, expected in released.items():
            assert arrays[key].shape == expected.shape, key
            if key.startswith("pixels"):
                # Means of 4x4 pixels, from 0 to 255. Processors round a resize differently, by a level here and there.
                errors = np.abs(arrays[key].astype(int) - expected)
                assert errors.max() <= 3, key
                assert errors.mean((1, 2, 3)).max() <= 0.6, key
            else:
                relative = 0.01 if key.startswith("loss") else 1e-5
                np.testing.assert_allclose(arrays[key], expected, rtol=relative, atol=1e-4, err_msg=key)


def test_a_detection_set_holds_out_the_same_images():
    assert held_out_boxes() == recorded("data")["held-out boxes"]
