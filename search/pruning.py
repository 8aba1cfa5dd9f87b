"""Whether a trial goes on past a rung. A search looks for experts, so being good at one task is enough."""

import math

from tunesemble.core.store.records import Trial, signed_score

SURVIVING_SHARE = 0.5
FEWEST_RIVALS = 3


def reason_to_prune(trial: Trial, trials: list[Trial]) -> str | None:
    """Judges the trial's latest checkpoint against those made at the same rung before it.

    Later ones are left out, so the verdict is the same whenever it is reached, also after a crash.
    """
    if not trial.checkpoints or trial.is_baseline:
        return None
    latest, recipe = trial.checkpoints[-1], trial.spec.recipe
    rung, warmup = latest.rung, recipe.warmup if recipe.schedule == "linear" else 0.0
    # The search is measured against its first trial, and an encoder is judged by its own first.
    first = next(t for t in trials if not t.is_baseline and t.spec.recipe.encoder == recipe.encoder)
    if rung is None or not warmup < rung < 1 or trial.number == first.number:
        return None
    arrived = [
        other
        for other in trials
        if other.number != trial.number
        and any(c.rung == rung and c.created < latest.created for c in other.checkpoints)
    ]
    # Each task is one more chance to pass, so each one's share shrinks with their number.
    share = 1 - (1 - SURVIVING_SHARE) ** (1 / len(trial.spec.tasks))
    standings = []
    for task in trial.spec.tasks:
        own = trial.best(task)
        assert own is not None
        rivals = [signed_score(best, task) for other in arrived if (best := other.best(task, rung))]
        ahead = sum(rival > signed_score(own, task) for rival in rivals)
        if len(rivals) < FEWEST_RIVALS or ahead < math.ceil(share * (len(rivals) + 1)):
            return None
        standings.append(f"place {ahead + 1} of {len(rivals) + 1} for {task.name}")
    return f"at {rung:.0%} of its steps: {', '.join(standings)}"
