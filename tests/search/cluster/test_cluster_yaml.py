"""cluster.yaml, with the defaults that Ray fills in, and the files in deploy/. Nothing is contacted."""

import re
import tomllib
from pathlib import Path

import pytest
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler._private.util import prepare_config, validate_config

from tunesemble.search.cluster.autoscaler import launchable_workers

ROOT = Path(__file__).parents[3]


@pytest.fixture
def config():
    return prepare_config(yaml.safe_load((ROOT / "cluster.yaml").read_text()))


def test_it_fits_rays_schema(config):
    validate_config(config)
    assert all((ROOT / source).is_file() for source in config["file_mounts"].values())


def test_trials_go_to_gpu_workers_that_scale_to_zero(config, tmp_path, monkeypatch):
    kinds = config["available_node_types"]
    assert kinds["head"]["resources"] == {"CPU": 0} and kinds["gpu"]["min_workers"] == 0
    (tmp_path / "ray_bootstrap_config.yaml").write_text(yaml.safe_dump(config))
    monkeypatch.setenv("HOME", str(tmp_path))
    assert launchable_workers() == [{"CPU": 4, "GPU": 1}]


def test_it_exposes_nothing_of_rays(config):
    assert config["auth_mode"] == "token"
    assert "0.0.0.0" not in str(config)
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]
    assert all(kind["node_config"]["SecurityGroupIds"] for kind in config["available_node_types"].values())


def test_it_installs_the_versions_that_the_tests_run_on(config):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for role in ("head", "worker"):
        commands = " ".join(config[f"{role}_setup_commands"])
        assert '--python "$(cat .python-version)"' in commands
        assert "--constraint constraints.txt" in commands and "ray-wheels" not in commands
        assert re.findall(r"ray==\S+", commands)[0] in (ROOT / "constraints.txt").read_text().split()
        assert set(re.findall(r"--extra (\S+)", commands)) <= set(extras)


def test_the_head_may_hand_the_workers_their_role_and_no_other(config):
    stack = yaml.safe_load((ROOT / "deploy/aws.yaml").read_text())["Resources"]
    roles = {
        profile["InstanceProfileName"]["Fn::Sub"].replace("${AWS::StackName}", config["cluster_name"]): role[
            "Ref"
        ]
        for profile in (stack[name]["Properties"] for name in ("HeadProfile", "WorkerProfile"))
        for role in profile["Roles"]
    }
    head, worker = (
        roles[config["available_node_types"][kind]["node_config"]["IamInstanceProfile"]["Name"]]
        for kind in ("head", "gpu")
    )
    rules = stack[head]["Properties"]["Policies"][0]["PolicyDocument"]["Statement"]
    passed = [rule["Resource"] for rule in rules if "iam:PassRole" in rule["Action"]]
    assert passed == [{"Fn::GetAtt": [worker, "Arn"]}] and "Policies" not in stack[worker]["Properties"]


def test_rays_autoscaler_reads_the_kuberay_manifest():
    manifest = yaml.safe_load((ROOT / "deploy/kuberay.yaml").read_text())
    manifest["metadata"]["namespace"] = "default"
    head, gpu = _derive_autoscaling_config_from_ray_cr(manifest)["available_node_types"].values()
    assert (head["resources"]["CPU"], gpu["resources"]["GPU"], gpu["min_workers"]) == (0, 1, 0)
    assert manifest["spec"]["enableInTreeAutoscaling"] and manifest["spec"]["authOptions"] == {
        "mode": "token"
    }
    assert f"ray=={manifest['spec']['rayVersion']}" in (ROOT / "constraints.txt").read_text().split()


def test_the_image_is_given_all_that_the_package_is_built_from():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = {*project["tool"]["setuptools"]["package-dir"].values(), project["project"]["readme"]}
    assert {f"!{name}" for name in needed} <= set(
        (ROOT / "deploy/Dockerfile.dockerignore").read_text().split()
    )


@pytest.mark.parametrize("file", ["docs/clusters.md", "deploy/Dockerfile"])
def test_the_python_that_is_named_is_the_projects(file):
    named = re.findall(r"(?:Python |python:)(3\.\d+)", (ROOT / file).read_text())
    assert set(named) == {(ROOT / ".python-version").read_text().strip()}
