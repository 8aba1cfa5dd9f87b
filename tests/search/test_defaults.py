"""What a search does unasked: baselines, length, wider ranges, the shortlist and fitting into the time."""

import json

import pytest
from support.encoder_families import make_family
from support.faults import open_folder
from support.studies import write_study

import tunesemble
from tunesemble.core.config.recipe import Recipe
from tunesemble.core.config.training_length import suited_epochs
from tunesemble.core.models.pretrained import ENCODER_PATHS
from tunesemble.core.store.records import Checkpoint, Outcome, Trial
from tunesemble.core.training.cost import forward_passes
from tunesemble.pipeline import Plan
from tunesemble.search import shortlist
from tunesemble.search.durations import Durations
from tunesemble.search.proposer import Proposer
from tunesemble.search.shortlist import ENGLISH, FORMER_DEFAULT, MULTILINGUAL

SMALL, MIDDLE, LARGE = (candidate.name for candidate in ENGLISH)
ROWS = {"topic": {"train": 144, "dev": 60}}


@pytest.fixture
def auto(tmp_path, encoder, monkeypatch):
    """One task, and all else left to the defaults. The hub's names lead to a random encoder."""
    names = [FORMER_DEFAULT, *(candidate.name for candidate in (*ENGLISH, *MULTILINGUAL))]
    monkeypatch.setenv(ENCODER_PATHS, json.dumps(dict.fromkeys(names, str(encoder))))
    file = write_study(tmp_path / "data", encoder)
    study = json.loads(file.read_text())
    file.write_text(json.dumps({"tasks": {"topic": study["tasks"]["topic"]}, "split": study["split"]}))
    return file


def proposer_of(study, out, **changes):
    plan = Plan(study, out, {"search.trials": 200} | changes)
    with plan.opened(plan.space.encoders(), searching=True) as (folder, _):
        return Proposer(plan.with_larger_encoders(folder)[1])


def play(proposer, count, score, row_seconds=lambda recipe: 1e-3, left=None):
    """Trials that end at once, with the score that `score` gives their recipe."""
    trials = []
    for _ in range(count):
        proposal = proposer.next(trials, Durations(trials, ROWS, left) if left else None)
        recipe = proposal.spec.recipe
        checkpoint = Checkpoint(
            **{"trial": proposal.number, "step": 1, "rung": 1, "progress": 1, "created": proposal.number},
            **{"train_losses": {}, "train_seconds": 1, "weights_sha256": "", "weights_bytes": 1},
            scores={"topic": score(recipe)},
            row_seconds={"topic": row_seconds(recipe)},
        )
        trials.append(Trial(proposal, [checkpoint], Outcome(state="complete")))
    return trials


@pytest.mark.parametrize(
    ("rows", "epochs"),
    [([200], 8), ([2700], 3), ([7500], 2), ([7500, 1000], 8), ([10**6], 0.5), ([10**7], 0.05)],
)
def test_length_follows_the_rows(rows, epochs):
    assert suited_epochs(Recipe(), {str(place): count for place, count in enumerate(rows)}) == epochs


@pytest.mark.slow
def test_the_shortlist_follows_time_and_language(auto, tmp_path, monkeypatch):
    def listed(**changes):
        return [
            each["name"] for each in tunesemble.check(auto, out=tmp_path / "out", set=changes)["encoders"]
        ]

    monkeypatch.setattr(shortlist, "training_seconds", lambda *_: 10.0)
    assert [listed(**{"search.time": time}) for time in (30, 100, 200)] == [
        [SMALL],
        [SMALL, MIDDLE],
        [SMALL, MIDDLE, LARGE],
    ]
    assert listed(**{"search.seeds": 2}) == [SMALL]
    assert listed(**{"recipe.encoder": SMALL}) == []
    table = auto.with_name("topic.csv")
    table.write_text(table.read_text().replace(" w1", " das ist nicht w1"))
    assert listed() == [candidate.name for candidate in MULTILINGUAL]


def test_a_study_of_the_first_release_keeps_its_encoder(auto, tmp_path):
    folder = open_folder(auto, tmp_path / "out")
    manifest = {key: value for key, value in folder.manifest.items() if key != "encoders"}
    folder.storage.write_json("study.json", manifest | {"format": 1})
    for _ in range(2):  # The second time it has format 2.
        assert proposer_of(auto, tmp_path / "out").next([]).spec.recipe.encoder == FORMER_DEFAULT


def test_cheap_models_come_first_and_the_best_encoder_gets_most_trials(auto, tmp_path):
    trials = play(
        proposer_of(auto, tmp_path / "out"), 20, lambda recipe: 0.5 + 0.1 * (recipe.encoder == MIDDLE)
    )
    recipes = [trial.spec.recipe for trial in trials]
    assert [(recipe.encoder, recipe.epochs) for recipe in recipes[:8]] == [
        *((name, 0) for name in (SMALL, "TF-IDF", MIDDLE, LARGE)),
        *((name, 8) for name in (SMALL, SMALL, MIDDLE, LARGE)),
    ]
    assert recipes[5].learning_rate == recipes[4].learning_rate / 2
    assert {recipe.head_init for recipe in recipes[4:8]} == {"fitted"}
    assert [recipe.encoder for recipe in recipes[8:]].count(MIDDLE) == 8


def test_baselines_are_outside_the_budget_and_not_in_an_ablation(auto, tmp_path):
    proposer = proposer_of(auto, tmp_path / "out", **{"search.trials": 1, "recipe.encoder": SMALL})
    trials = play(proposer, 3, lambda recipe: 0.5)
    assert [trial.proposal.origin for trial in trials] == ["baseline", "baseline", "given"]
    assert proposer.next(trials) is None
    assert proposer_of(auto, tmp_path / "out", **{"search.seeds": 2}).next([]).origin == "given"


def test_an_encoder_that_cannot_be_had_is_left_out(auto, tmp_path, encoder, monkeypatch, capsys):
    (tmp_path / "empty").mkdir()
    places = {SMALL: str(encoder), MIDDLE: str(tmp_path / "empty"), LARGE: str(encoder)}
    monkeypatch.setenv(ENCODER_PATHS, json.dumps(places))
    assert proposer_of(auto, tmp_path / "out").space.shortlist == [SMALL, LARGE]
    assert f"Going on without {MIDDLE}" in capsys.readouterr().err


def test_a_default_range_widens_towards_the_best_and_the_users_own_does_not(auto, tmp_path):
    def farthest(**changes):
        proposer = proposer_of(auto, tmp_path / "out", **{"recipe.encoder": SMALL} | changes)
        trials = play(proposer, 30, lambda recipe: (recipe.learning_rate or 0) + recipe.epochs * 1e-5)
        return (
            max(t.spec.recipe.learning_rate for t in trials[2:])
            / proposer.space.dimensions["learning_rate"].high
        )

    assert farthest() > 1.5
    assert farthest(**{"space.learning_rate": {"low": 1e-4, "high": 1e-3, "log": True}}) <= 1


def test_trials_are_shortened_to_the_time_left_and_slow_encoders_passed_over(auto, tmp_path):
    seconds = {SMALL: 0.005, MIDDLE: 1.0, LARGE: 0.018, "TF-IDF": 1e-4}
    trials = play(
        proposer_of(auto, tmp_path / "out"), 10, lambda r: 0.5, lambda r: seconds[r.encoder], left=60
    )
    tuned = [trial.spec.recipe for trial in trials if trial.is_searched]
    # An epoch of LARGE takes 144 x .018 x 3 x 2 = 16 s, after 4 s for dev.
    assert [(recipe.encoder, recipe.epochs) for recipe in tuned[:3]] == [(SMALL, 8), (SMALL, 8), (LARGE, 3)]
    assert MIDDLE not in {recipe.encoder for recipe in tuned}
    # The shortened recipe counts as tried.
    assert [trial.proposal.origin for trial in trials].count("given") == 3


@pytest.fixture
def deep(auto, tmp_path, monkeypatch):
    """The same study, with an encoder that has layers to freeze."""
    folder = make_family(tmp_path / "deep", "bert", num_hidden_layers=4)
    monkeypatch.setenv(ENCODER_PATHS, json.dumps(dict.fromkeys([SMALL, MIDDLE, LARGE], str(folder))))
    return auto


def test_layers_are_frozen_before_a_trial_is_shortened(deep, tmp_path):
    def first(left, **changes):
        proposer = proposer_of(deep, tmp_path / "out", **{"recipe.encoder": SMALL} | changes)
        trials = play(proposer, 6, lambda r: 0.5, lambda r: 0.01, left)
        assert [trial.proposal.origin for trial in trials].count("given") <= 2  # Each counts as tried.
        return trials[2].spec.recipe.frozen_layers, trials[2].spec.recipe.epochs

    # A pass over train takes 144 x .01 x 2 = 2.9 s, and dev 2.4 s in all. The trials have 24, 12.5 and 6.75.
    assert [first(left) for left in (75, 45, 25, 15)] == [(0, 8), (0.5, 8), (0.75, 8), (0.75, 4)]
    assert first(45, **{"recipe.frozen_layers": 0}) == (0, 4)
    assert first(45, **{"search.recipes": [{"frozen_layers": 0}]}) == (0, 8)
    assert first(45, **{"space.frozen_layers": [0, 0.5]}) == (0, 8)


def test_an_encoder_that_needs_fine_tuning_gets_no_heads_without_time_for_that(deep, tmp_path):
    def encoders(left):
        trials = play(proposer_of(deep, tmp_path / "out"), 6, lambda r: 0.5, lambda r: 0.01, left)
        return {trial.spec.recipe.encoder for trial in trials if trial.is_baseline} - {"TF-IDF"}

    assert encoders(25) == {SMALL, MIDDLE, LARGE}
    assert encoders(6) == {SMALL, MIDDLE}


def test_an_encoder_is_listed_if_its_upper_layers_can_be_trained_in_time(deep, tmp_path, monkeypatch):
    monkeypatch.setattr(shortlist, "training_seconds", lambda spec, *_: forward_passes(spec))
    for changes, expected in [({}, [SMALL, MIDDLE, LARGE]), ({"recipe.frozen_layers": 0}, [SMALL])]:
        found = tunesemble.check(deep, out=tmp_path / "out", set={"search.time": 150} | changes)
        assert [each["name"] for each in found["encoders"]] == expected
