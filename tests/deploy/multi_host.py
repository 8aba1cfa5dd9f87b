"""A search on a head and workers that share no disk, while the workers fail: `make check-hosts`.

This script is the user's machine, and also runs S3 and MLflow. Ray is started as docs/clusters.md says,
except that the dashboard listens on the head's address, for want of an SSH server. The GPUs are logical.
"""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from hosts import SWITCH, Host, isolate

OUT = "s3://studies/hosts"
TRACKING = f"http://{SWITCH}:5000"
CUT_SECONDS = 60
# Long enough for a trial to give up, and too short for Ray to give up on its node.
BLIP_SECONDS = 15
SEARCH = {"trials": 4, "checkpoints": 10, "prune": False}
RECIPE = {"epochs": 30}
STARTED = time.time()


def tell(text):
    print(f"{time.time() - STARTED:4.0f} s  {text}", flush=True)


class Cluster:
    def __init__(self, bucket_keys):
        self.environment = bucket_keys | {"RAY_USAGE_STATS_REPORT_URL": ""}
        made = subprocess.run(
            ["ray", "get-auth-token", "--generate"], capture_output=True, text=True, check=True
        )
        self.copy_token = f"mkdir .ray; echo {made.stdout} > .ray/auth_token"
        self.head = Host("head", 2, self.environment | {"MLFLOW_TRACKING_URI": TRACKING})
        self.head.run(
            f"{self.copy_token}; echo 'provider: {{type: local}}' > ray_bootstrap_config.yaml; "
            f"ray start --head --disable-usage-stats --num-cpus=0 --dashboard-host={self.head.address}"
        )
        self.dashboard = f"http://{self.head.address}:8265"

    def add_worker(self, number):
        worker = Host(f"worker{number}", 10 + number, self.environment)
        worker.run(
            f"{self.copy_token}; ray start --address={self.head.address}:6379 --num-cpus=1 --num-gpus=1"
        )
        tell(f"{worker.name} has joined from {worker.address}.")
        return worker


def trial_processes(worker):
    return re.findall(r"(\d+) ray::(?:Worker|ResourceTrainable)", worker.run("ps -eo pid,args"))


def search_through_faults(cluster, study):
    """Returns the checkpoints that were seen on the way, and the trials that were interrupted."""
    from support.real_servers import wait_for
    from support.studies import command

    from tunesemble import jobs
    from tunesemble.core.store.folder import StudyFolder

    killed, cut = cluster.add_worker(1), cluster.add_worker(2)
    job = command("submit", study, "--address", cluster.dashboard, "--out", OUT).stdout.strip()
    tell(f"Submitted {job}.")
    folder, seen = StudyFolder(OUT), {}

    def has_ended():
        seen.update(folder.checkpoints() | seen)
        return jobs.status(job, address=cluster.dashboard)["state"] not in ("pending", "running")

    def under_way():
        return [trial.number for trial in folder.trials() if trial.checkpoints and not trial.outcome]

    def wait_while_running(condition):
        wait_for(lambda: condition() or has_ended(), pause=1)
        assert not has_ended(), "the job ended too soon"

    try:
        wait_while_running(lambda: len(under_way()) == 2)
        interrupted, [before] = under_way(), trial_processes(cut)
        killed.cut_off()
        cut.cut_off()
        time.sleep(BLIP_SECONDS)
        killed.reconnect()
        cut.reconnect()
        tell(f"Amid trials {interrupted}, both workers were cut off for {BLIP_SECONDS} s.")
        stalled = len(folder.checkpoints())
        wait_while_running(
            lambda: set(trial_processes(cut)) - {before} and len(folder.checkpoints()) > stalled + 2
        )

        interrupted = sorted({*interrupted, *under_way()})
        killed.power_off()
        cut.cut_off()
        back = time.time() + CUT_SECONDS
        tell(f"They have gone on. Now {killed.name} is killed and {cut.name} is cut off.")
        wait_while_running(lambda: time.time() > back - CUT_SECONDS / 2)
        cluster.add_worker(3)
        wait_for(lambda: has_ended() or time.time() > back, pause=1)
        time.sleep(max(0, back - time.time()))
        assert not trial_processes(cut), "a trial lives on without its head"
        cut.reconnect()
        tell(f"{cut.name} is connected again.")
        wait_for(has_ended, seconds=1200, pause=2)
    finally:
        log = "\n".join(jobs.logs(job, address=cluster.dashboard))
        print(log, file=sys.stderr)
    assert jobs.status(job, address=cluster.dashboard)["state"] == "succeeded"
    assert "so a worker does that" in log and "without a GPU" not in log
    assert f"The node {killed.address} has left" in log
    tell("The job has succeeded, and a worker made the export.")
    return seen, interrupted


def check_results(cluster, study, seen, interrupted):
    import pandas as pd
    from support.faults import assert_recorded_once, undisturbed_weights
    from support.studies import command

    from tunesemble.core.store.folder import StudyFolder

    command("jobs", "pull", "--address", cluster.dashboard, "--out", "/tmp/pulled")
    pulled = StudyFolder("/tmp/pulled")
    assert [trial.state for trial in pulled.trials()] == ["complete"] * SEARCH["trials"]
    made = pulled.checkpoints()
    assert len(made) == SEARCH["trials"] * SEARCH["checkpoints"] and seen.items() <= made.items()
    tell(f"Pulled. All {len(made)} checkpoints are there, and none was made twice.")

    again = undisturbed_weights("/tmp/pulled", "/tmp/undisturbed", interrupted)
    assert again == {name: each.weights_sha256 for name, each in made.items() if each.trial in interrupted}
    tell("The interrupted trials have the weights of undisturbed ones.")

    command(
        "predict", "/tmp/pulled", study.with_name("topic-test.csv"), "--task", "topic", "-o", "/tmp/new.csv"
    )
    here, there = pd.read_csv("/tmp/new.csv"), pd.read_csv("/tmp/pulled/predictions/topic.csv")
    assert len(here) == 20 and here["prediction"].equals(there["prediction"])
    assert json.loads(Path("/tmp/pulled/summary.json").read_text())["holdout_openings"] == 1
    tell("The copy predicts what the cluster did.")

    assert_recorded_once(StudyFolder(OUT), TRACKING)
    tell("MLflow has each trial and checkpoint once.")


def main():
    isolate()
    from support.real_servers import Server, is_listening, s3_server
    from support.studies import make_encoder, write_study

    (data := Path("/tmp/servers")).mkdir()
    os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false")
    store = [f"--backend-store-uri=sqlite:///{data}/mlflow.db", f"--artifacts-destination={data}/artifacts"]
    mlflow = Server(
        ["mlflow", "server", f"--host={SWITCH}", "--workers=1", *store], None, data / "mlflow.log"
    )
    with s3_server(data, SWITCH) as (keys, _):
        os.environ.update(keys)
        study = write_study(
            "/tmp/study",
            make_encoder(Path("/tmp/encoder")),
            recipe=RECIPE,
            search=SEARCH,
            space={"learning_rate": [1e-3, 3e-3]},
            resources={"gpus_per_trial": 1},
        )
        mlflow.wait_until(lambda: is_listening(SWITCH, 5000))
        cluster = Cluster(keys)
        check_results(cluster, study, *search_through_faults(cluster, study))


if __name__ == "__main__":
    main()
