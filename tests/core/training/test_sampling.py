"""The order of batches, by observed frequencies; and the schedules."""

import numpy as np
import pytest

from tunesemble.core.config.recipe import Recipe
from tunesemble.core.training.sampling import SCHEMES, plan_steps
from tunesemble.core.training.schedules import SCHEDULES


def plan(sizes, joint=False, **values):
    return plan_steps(Recipe(**{"batch_size": 4, "epochs": 1} | values), sizes, joint)


def order(sizes, **values):
    return np.array([task for step in plan(sizes, **values) for task, _ in step])


def test_sequential_and_round_robin():
    assert order([12, 3, 5], sampling="sequential", epochs=2).tolist() == [0, 0, 0, 1, 2, 2] * 2
    assert order([12, 3, 5], sampling="round_robin", epochs=2).tolist() == [0, 1, 2] * 4


def test_proportional_mixes_each_epochs_batches():
    epochs = order([3600, 400], sampling="proportional", epochs=2).reshape(2, -1)
    assert epochs.sum(axis=1).tolist() == [100, 100]
    np.testing.assert_allclose(epochs.reshape(4, -1).mean(axis=1), 0.1, atol=0.03)
    assert not np.array_equal(*epochs)


def test_annealed_chances_fall_from_the_sizes_to_their_fifth_root():
    batches = np.array([90, 9, 1])
    tasks = SCHEMES["annealed"](batches, 2000, np.random.default_rng(0))
    for part, power in zip(np.split(tasks, 20), np.linspace(0.98, 0.22, 20), strict=True):
        expected = batches**power / (batches**power).sum()
        np.testing.assert_allclose(np.bincount(part) / len(part), expected, atol=0.015)


@pytest.mark.parametrize("sampling", SCHEMES)
def test_rows_are_used_equally_often_in_full_batches(sampling):
    sizes = [50, 13, 3]
    batches = [batch for step in plan(sizes, sampling=sampling, epochs=5) for batch in step]
    assert len(batches) == 5 * (13 + 4 + 1)
    for task, size in enumerate(sizes):
        rows = np.array([rows for own, rows in batches if own == task])
        assert rows.shape[1] == min(4, size)
        assert np.ptp(np.bincount(rows.flatten(), minlength=size)) <= 1


@pytest.mark.parametrize("sampling", SCHEMES)
def test_the_plan_follows_the_seed(sampling):
    def rows(seed):
        return np.array([step[0][1] for step in plan([40, 20], sampling=sampling, seed=seed)])

    assert np.array_equal(rows(1), rows(1))
    assert not np.array_equal(rows(1), rows(2))


def test_max_rows_caps_an_epoch_and_later_epochs_take_new_rows():
    steps = plan([100, 8], sampling="proportional", max_rows=20, epochs=5)
    assert np.bincount([step[0][0] for step in steps]).tolist() == [5 * 5, 5 * 2]
    assert sorted(row for ((task, rows),) in steps if task == 0 for row in rows) == list(range(100))


def test_a_joint_step_has_a_batch_of_every_task():
    assert [[task for task, _ in step] for step in plan([20, 4, 4], joint=True)] == [[0, 1, 2]] * 3


def test_linear_warms_up_then_decays_and_wastes_no_step():
    shares = [SCHEDULES["linear"](Recipe(warmup=0.3), step, 10, []) for step in range(10)]
    np.testing.assert_allclose(shares, [1 / 4, 2 / 4, 3 / 4, *(np.arange(7, 0, -1) / 7)])
    assert SCHEDULES["linear"](Recipe(warmup=0.99), 0, 1, []) == 1


def test_plateau_halves_at_each_checkpoint_that_sets_no_record():
    history = [0.5, 0.6, 0.55, 0.58, 0.7, 0.7]
    shares = [SCHEDULES["plateau"](Recipe(), 0, 10, history[:seen]) for seen in range(7)]
    assert shares == [1, 1, 1, 0.5, 0.25, 0.25, 0.125]
