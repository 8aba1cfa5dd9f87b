"""The stock search: the peer's training under Ray Tune with ASHA, OptunaSearch and reused actors.

It gets tunesemble's space, first recipes and splits. Each checkpoint's weights and dev predictions are
saved, for AutoGluon's ensemble selection to choose from. time_to_score.py runs it, with the environment
that keeps Ray on this machine.
"""

import argparse
import json
import math
import os
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import optuna
import peer
import ray
import torch
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch
from safetensors.torch import save_file

from tunesemble.core.config.dimensions import Choices, Dimension
from tunesemble.core.config.study_file import load_study
from tunesemble.core.data.dataset import prepare
from tunesemble.core.metrics import METRICS
from tunesemble.search.space import Space
from tunesemble.search.tune.local_ray import private_home

# Tune takes one objective, and trials differ in their tasks. Knowing typical scores makes them comparable.
# A study of one task needs none.
TYPICAL = {"sst": 0.42, "quora": 0.77, "sts": 0.79}


def encode(key: str, value: Any) -> Any:
    return json.dumps(value) if key == "tasks" else value


def define_space(space: Space, trial: optuna.Trial) -> None:
    def suggest(key: str, dimension: Dimension) -> Any:
        if isinstance(dimension, Choices):
            value = trial.suggest_categorical(key, [encode(key, each) for each in dimension.values])
            return json.loads(value) if key == "tasks" else value
        return trial.suggest_float(key, dimension.low, dimension.high, log=dimension.log)

    space.draw(suggest)


def train(config: dict[str, Any], space: Space, data: dict, out: Path, seed: int, setup: peer.Setup) -> None:
    torch.set_num_threads(1)
    values = {key: json.loads(value) if key == "tasks" else value for key, value in config.items()}
    name = tune.get_context().get_trial_id()
    spec = space.spec(values | {"seed": (seed + int(name, 16)) % 2**32})
    splits = [data[task.name, spec.recipe.pairs] for task in spec.tasks]
    trainer = peer.PeerTrainer(spec, [split["train"] for split in splits], torch.device("cpu"), setup)
    rungs = space.study.search.checkpoints
    for rung in range(1, rungs + 1):
        while trainer.steps_done < math.ceil(len(trainer.plan) * rung / rungs):
            trainer.step()
        model, predictions, gaps = trainer.for_serving(), {}, []
        for place, (task, split) in enumerate(zip(spec.tasks, splits, strict=True)):
            sides, labels = split["dev"]
            predictions[task.name] = model.predict(place, sides)
            gaps.append(
                METRICS[task.metric].score(predictions[task.name], labels) - TYPICAL.get(task.name, 0)
            )
        save_file(model.state_dict(), out / f"{name}-{rung}.safetensors")
        np.savez(out / f"{name}-{rung}.npz", **predictions)
        (out / f"{name}-{rung}.json").write_text(spec.model_dump_json())
        tune.report({"gap": fmean(gaps)})


def main() -> None:
    started = time.time()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study")
    parser.add_argument("out", type=Path)
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--batches", choices=["grouped", "random"], default="grouped")
    options = parser.parse_args()
    if os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER") != "0":
        parser.error("Ray would listen beyond this machine. Run it through time_to_score.py.")
    study, _ = load_study(options.study, options.set)
    dataset = prepare(study.tasks, study.split)
    space = Space.of_dataset(study, dataset)
    tokenizer = peer.AutoTokenizer.from_pretrained(study.fixed.encoder)
    data = {
        (name, pairs): {
            role: (peer.tokenise(tokenizer, rows, pairs, study.fixed.max_length), rows["label"].to_numpy())
            for role, rows in (("train", each.train), ("dev", each.dev))
        }
        for name, each in dataset.tasks.items()
        for pairs in ("cross", "cosine")
    }
    options.out.mkdir(parents=True)
    first = [{key: encode(key, value) for key, value in values.items()} for _, values in space.listed()]
    sampler = optuna.samplers.TPESampler(
        seed=study.search.seed, n_startup_trials=4, multivariate=True, group=True
    )
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        with private_home(Path(scratch) / "home") as home:
            variables = {"HOME": home, "PYTHONPATH": str(Path(__file__).parent.absolute())}
            ray.init(
                address="local",
                include_dashboard=False,
                runtime_env={"env_vars": variables},
                _temp_dir=scratch,
            )
        tune.Tuner(
            tune.with_parameters(
                train,
                space=space,
                data=data,
                out=options.out.absolute(),
                seed=study.search.seed,
                setup=peer.Setup(grouped=options.batches == "grouped"),
            ),
            tune_config=tune.TuneConfig(
                metric="gap",
                mode="max",
                search_alg=OptunaSearch(partial(define_space, space), "gap", "max", first, sampler),
                scheduler=ASHAScheduler(max_t=study.search.checkpoints, grace_period=1, reduction_factor=2),
                num_samples=-1,
                max_concurrent_trials=os.cpu_count(),
                time_budget_s=study.search.time - (time.time() - started),
                reuse_actors=True,
            ),
            run_config=tune.RunConfig(storage_path=scratch, verbose=0),
        ).fit()
        ray.shutdown()


if __name__ == "__main__":
    main()
