"""Each regulariser's gradient against autograd on the formula, and what it costs in passes."""

import pytest
import torch
from support.encoder_families import make_family
from support.training import assert_close, first_batch, make_trainer, named_values, run
from torch.func import functional_call

from tunesemble.core.models.minbert.encoder import Encoder
from tunesemble.core.training.graphs import SWITCH

# Without clipping, the gradient that a step used is still there after it.
PLAIN = {"tasks": ["topic"], "clip": None, "schedule": "constant"}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return make_family(tmp_path_factory.mktemp("bert"), "bert")


class Formula(torch.nn.Module):
    """A trainer's model on one batch, as a function of a flat vector of weights."""

    def __init__(self, trainer, batch):
        super().__init__()
        self.learner, self.model, self.batch = trainer.learner, trainer.learner.model, batch

    def forward(self, shift):
        return self.learner.output(self.batch, self.model.encoder.embed(self.batch.inputs) + shift)

    def logits(self, vector, shift=0):
        weights = self.learner.weights
        pieces = [DenseGradient.apply(piece) for piece in weights.split(vector)]
        return functional_call(
            self, {f"model.{n}": p for n, p in zip(weights.names, pieces, strict=True)}, shift
        )

    def loss(self, vector):
        return torch.nn.functional.cross_entropy(self.logits(vector), self.batch.labels)


class DenseGradient(torch.autograd.Function):
    """The words get a sparse gradient, which cannot flow back into a flat vector."""

    @staticmethod
    def forward(ctx, values):
        return values.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.to_dense()


def gradient_of(function, vector):
    vector = vector.clone().requires_grad_()
    return torch.autograd.grad(function(vector), vector)[0]


def symmetric_kl(first, second):
    p, q = (torch.distributions.Categorical(logits=logits) for logits in (first, second))
    return (torch.distributions.kl_divergence(p, q) + torch.distributions.kl_divergence(q, p)).mean()


def learn_once(trainer):
    """The formula for one more batch, the weights before it, and the gradient that the trainer took."""
    batch, before = first_batch(trainer), trainer.learner.weights.values.clone()
    trainer.learn([batch])
    return Formula(trainer, batch), before, trainer.learner.gradient.vector


def smart_shift(trainer):
    trainer.generator.manual_seed(0)
    shift = trainer.regularisers[0].worst_shift(trainer.learner.forward(first_batch(trainer)))
    trainer.generator.manual_seed(0)
    return shift


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("ascent", [{}, {"smart.steps": 3, "smart.eta": 0.02}])
def test_smarts_shift_is_within_epsilon_and_beats_a_random_one(encoder, precision, ascent):
    settings = PLAIN | {"smart.lambda": 1, "smart.epsilon": 0.01}
    shift = smart_shift(make_trainer(encoder, settings | ascent | {"precision": precision}))
    assert shift.abs().max() == pytest.approx(0.01)
    exact = make_trainer(encoder, settings)
    formula = Formula(exact, first_batch(exact))
    torch.manual_seed(0)
    corners = [0.01 * torch.randn_like(shift).sign() for _ in range(5)]  # As long as a shift can be.
    worst, *random = (symmetric_kl(formula(tried), formula(0)) for tried in (shift, *corners))
    assert worst > 5 * max(random)


def test_smart_adds_the_divergence_at_its_shift(encoder):
    trainer = make_trainer(encoder, PLAIN | {"smart.lambda": 30, "smart.epsilon": 0.05})
    shift = smart_shift(trainer)
    formula, before, taken = learn_once(trainer)
    term = gradient_of(lambda w: symmetric_kl(formula.logits(w, shift), formula.logits(w)), before)
    assert_close(taken - gradient_of(formula.loss, before), 30 * term, 1e-3)


def test_perturbation_adds_the_loss_uphill(encoder):
    trainer = make_trainer(encoder, PLAIN | {"perturbation.lambda": 0.7, "perturbation.epsilon": 0.003})
    formula, before, taken = learn_once(trainer)
    plain = gradient_of(formula.loss, before)
    uphill = before + 0.003 * plain.sign()
    assert formula.loss(uphill) > formula.loss(before)
    assert_close(taken, plain + 0.7 * gradient_of(formula.loss, uphill))


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_perturbation_restores_the_weights_exactly(encoder, precision):
    settings = {"perturbation.lambda": 1, "perturbation.epsilon": 0.1, "precision": precision}
    trainer = make_trainer(encoder, PLAIN | settings)
    learner = trainer.learner
    before = [tensor.clone() for tensor in (learner.weights.values, *learner.model.parameters())]
    clean = learner.forward(first_batch(trainer))
    learner.gradient.compute(clean.loss)
    plain = learner.gradient.vector.clone()
    trainer.regularisers[0].adjust_gradient(clean)
    assert not torch.equal(learner.gradient.vector, plain)
    assert all(map(torch.equal, before, (learner.weights.values, *learner.model.parameters())))


def output_distance(formula, weights, teacher):
    return symmetric_kl(formula.logits(weights), formula.logits(teacher))


def euclidean_distance(formula, weights, teacher):
    return torch.linalg.vector_norm(weights - teacher)


def kl_distance(formula, weights, teacher):
    sizes = [parameter.numel() for parameter in formula.learner.weights.parameters]
    ours, theirs = ([t.log_softmax(0) for t in v.cpu().double().split(sizes)] for v in (weights, teacher))
    return sum((p.exp() * (p - q)).sum() for p, q in zip(ours, theirs, strict=True))


@pytest.mark.parametrize("beta", [0, 0.8])
@pytest.mark.parametrize(
    ("form", "ratio", "distance"),
    [("outputs", 20, output_distance), ("euclidean", 3, euclidean_distance), ("kl", 1e3, kl_distance)],
)
def test_bregman_adds_the_distance_to_a_teacher_one_step_behind(encoder, form, ratio, distance, beta):
    settings = {"bregman.form": form, "bregman.ratio": ratio, "bregman.beta": beta}
    trainer = make_trainer(encoder, PLAIN | settings)
    teacher = run(trainer, 0)
    for _ in range(3):
        teacher = beta * teacher + (1 - beta) * trainer.learner.weights.values
        trainer.step()
    formula, before, taken = learn_once(trainer)
    term = gradient_of(lambda weights: distance(formula, weights, teacher), before)
    assert_close(taken - gradient_of(formula.loss, before), ratio * term, 2e-3)


@pytest.mark.parametrize("form", ["outputs", "euclidean", "kl"])
def test_bregman_adds_nothing_while_the_teacher_equals_the_weights(encoder, form):
    """On outputs this needs the teacher to share the dropout masks; the Euclidean root must not give NaN."""
    taught = run(make_trainer(encoder, PLAIN | {"bregman.form": form, "bregman.ratio": 1}), 1)
    assert torch.equal(taught, run(make_trainer(encoder, PLAIN), 1))


@pytest.mark.parametrize(
    ("values", "per_step"),
    [
        ({}, 1),
        ({"smart.lambda": 0, "smart.steps": 3, "bregman.ratio": 0, "perturbation.lambda": 0}, 1),
        ({"bregman.ratio": 1, "bregman.form": "euclidean"}, 1),
        ({"bregman.ratio": 1, "bregman.form": "kl"}, 1),
        ({"surgery": "gem"}, 1),
        ({"bregman.ratio": 1}, 2),
        ({"perturbation.lambda": 1}, 2),
        ({"smart.lambda": 1}, 3),
        ({"smart.lambda": 1, "smart.steps": 3}, 5),
        ({"frozen": True}, 0),
        ({"frozen": True, "adapter": "bottleneck", "bregman.ratio": 1, "perturbation.lambda": 1}, 0),
        ({"frozen": True, "adapter": "pal", "adapter_size": 12}, 1),
    ],
)
def test_passes_through_the_encoder(encoder, monkeypatch, values, per_step):
    monkeypatch.setenv(SWITCH, "0")
    trainer, passes, forward = make_trainer(encoder, values), [], Encoder.forward
    monkeypatch.setattr(Encoder, "forward", lambda *a, **k: passes.append(1) or forward(*a, **k))
    run(trainer, 2)
    assert len(passes) == 2 * per_step


def test_a_zero_strength_is_the_plain_step(encoder):
    zeros = {"smart.lambda": 0, "smart.epsilon": 0.1, "perturbation.lambda": 0, "perturbation.epsilon": 0.1}
    trainer = make_trainer(encoder, zeros | {"bregman.ratio": 0, "bregman.beta": 0.5})
    assert trainer.regularisers == []
    assert torch.equal(run(trainer, 4), run(make_trainer(encoder), 4))


@pytest.mark.parametrize("key", ["smart.lambda", "bregman.ratio", "perturbation.lambda"])
def test_regularisers_leave_the_batches_and_dropout_as_they_were(encoder, key):
    """So a faint one learns what the plain recipe does, and any other difference is its own doing."""
    faint, plain = make_trainer(encoder, {key: 1e-12}), make_trainer(encoder)
    run(faint, 4), run(plain, 4)
    assert_close(named_values(faint)["encoder.words"], named_values(plain)["encoder.words"], 1e-5)
