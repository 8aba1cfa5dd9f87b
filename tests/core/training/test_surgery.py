"""GEM against a QP solver, PCGrad against its formula, and dynamic task weights."""

import math

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from support.training import DEVICE, assert_close, make_trainer

from tunesemble.core.training.surgery import SURGERIES
from tunesemble.core.training.task_weights import DynamicWeights


def operate(name, gradients, weights=None, tasks=None):
    """The direction that is left once each task's gradient has been seen in turn."""
    vector = torch.zeros(len(gradients[0]), device=DEVICE)
    surgery = SURGERIES[name](vector, tasks or len(gradients))
    for task, gradient in enumerate(gradients):
        vector.copy_(torch.as_tensor(gradient, dtype=torch.float32))
        surgery.observe(task)
    surgery.combine(torch.tensor(weights or [1.0] * len(gradients), device=DEVICE))
    return vector.cpu().double().numpy()


def literal_pcgrad(gradients):
    projected = []
    for task, gradient in enumerate(gradients):
        for other, original in enumerate(gradients):
            if other != task:
                gradient = gradient - min(0, gradient @ original / (original @ original)) * original
        projected.append(gradient)
    return np.array(projected)


@pytest.mark.parametrize("seed", range(12))
def test_gem_solves_the_primal_qp(seed):
    random = np.random.default_rng(seed)
    directions = random.normal(size=(1 + seed % 4, 8))
    current = random.normal(size=8) - directions.sum(axis=0)
    solved = minimize(
        lambda x: (x - current) @ (x - current),
        current,
        constraints={"type": "ineq", "fun": lambda x: directions @ x},
        method="SLSQP",
        tol=1e-10,
    )
    assert (directions @ current).min() < 0
    lengths = 10 ** random.uniform(-3, 3, (len(directions), 1))  # They do not change the constraints.
    assert_close(operate("gem", [*(lengths * directions), current]), solved.x, 1e-3)


def test_gem_with_one_conflict_is_the_orthogonal_projection():
    assert_close(operate("gem", [[0, -2, 0], [3, 1, 1]]), [3, 0, 1])


def test_gem_leaves_agreeing_gradients_and_ignores_unusable_ones():
    assert operate("gem", [[1, 1], [math.inf, -1], [0, 0], [3, 1]], tasks=5).tolist() == [3, 1]


def test_gem_copes_with_parallel_gradients():
    assert_close(operate("gem", [[0, -1], [0, -3], [3, 1]]), [3, 0])


def test_gem_remembers_a_gradient_as_it_was_before_projection():
    # GradientMemory (1, 0), the projection of (1, 1), would find no conflict with the last gradient.
    assert_close(operate("gem", [[0, -1, 0], [1, 1, 0], [0, -2, 1]]), [1, -1, 1])


def test_gem_projects_the_encoders_gradient_and_gives_none_to_another_tasks_head(encoder):
    trainer = make_trainer(encoder, {"surgery": "gem", "sampling": "round_robin", "clip": None})
    gradient, projections = trainer.learner.gradient, 0
    for [(task, _)] in trainer.plan[:12]:
        trainer.step()
        projections += bool((trainer.surgery.gram[task] < 0).any())
        for name, piece in zip(trainer.learner.weights.names, gradient.pieces, strict=True):
            if name.startswith("heads."):
                assert bool(piece.any()) == name.startswith(f"heads.{task}.")
    assert projections


@pytest.mark.parametrize("seed", range(6))
def test_pcgrad_matches_its_formula(seed):
    random = np.random.default_rng(seed)
    gradients = random.normal(size=(2 + seed % 3, 5))
    gradients -= 0.9 * gradients.mean(axis=0)
    weights = random.uniform(0.5, 2, len(gradients))
    assert (gradients @ gradients.T).min() < 0
    expected = weights / weights.mean() @ literal_pcgrad(gradients)
    assert_close(operate("pcgrad", gradients, weights.tolist()), expected)


def test_pcgrad_copes_with_a_zero_gradient():
    assert operate("pcgrad", [[0, 0], [1, 2]]).tolist() == [1, 2]


def test_a_pcgrad_step_combines_the_gradients_of_every_task(encoder):
    trainer, plain = (
        make_trainer(encoder, {"surgery": s, "dropout": 0, "clip": None}) for s in ("pcgrad", "none")
    )
    gradients = []
    for task, rows in trainer.plan[0]:
        plain.learner.gradient.compute(plain.learner.forward(plain.batcher.batch(task, rows)).loss)
        gradients.append(plain.learner.gradient.vector.cpu().double().numpy())
    trainer.step()
    assert_close(trainer.learner.gradient.vector, literal_pcgrad(gradients).sum(axis=0))


def weigh(weighting, task, loss):
    return float(weighting.weigh(task, torch.tensor(loss, device=DEVICE)))


def test_dynamic_weights_favour_the_task_that_has_stalled_whatever_its_scale():
    weighting = DynamicWeights(torch.tensor([1.0, 3.0], device=DEVICE))
    history = [(weigh(weighting, 0, 50 * 0.97**step), weigh(weighting, 1, 0.01)) for step in range(100)]
    assert history[0] == pytest.approx((1, 3))
    falling, stalled = history[-1]
    assert falling < 0.5
    assert falling + stalled / 3 == pytest.approx(2)


def test_dynamic_weights_pass_over_a_loss_that_overflowed():
    hurt, spared = (DynamicWeights(torch.ones(2, device=DEVICE)) for _ in range(2))
    for step in range(30):
        assert math.isfinite(weigh(hurt, 0, math.nan if step % 2 else math.inf))
        assert weigh(hurt, 0, 0.9**step) == weigh(spared, 0, 0.9**step)
