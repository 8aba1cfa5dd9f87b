"""Runs Ray's AWS launcher on cluster.yaml against moto, an imitation of AWS: `make check-deploy`.

moto's machines do not exist, so `ssh` and `rsync` are replaced by programs that only take notes. Nor does it
enforce a policy's conditions, so the head's requests are compared with its role here.
"""

import ast
import json
import logging
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import boto3
from moto.server import ThreadedMotoServer
from ray.autoscaler._private.aws.node_provider import AWSNodeProvider

ROOT = Path(__file__).parents[2]
STACK, REGION = "tunesemble", "us-west-2"
FAKES = {
    "ssh": 'echo "$@" >> "$HOME/ssh.log"',
    "rsync": 'for f; do case $f in "$TMPDIR"/ray-bootstrap-*) cp "$f" "$HOME/head.json";; esac; done',
}


def use_moto(home, port):
    for name, script in FAKES.items():
        (home / name).write_text(f"#!/bin/sh\n{script}\n")
        (home / name).chmod(0o755)
    for name in [name for name in os.environ if name.startswith(("AWS_", "RAY_"))]:
        del os.environ[name]
    os.environ.update(
        HOME=str(home),
        TMPDIR=str(home),
        PATH=f"{home}{os.pathsep}{os.environ['PATH']}",
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}",
        AWS_ACCESS_KEY_ID="testing",
        AWS_SECRET_ACCESS_KEY="testing",
        AWS_DEFAULT_REGION=REGION,
        AWS_EC2_METADATA_DISABLED="true",
        RAY_USAGE_STATS_ENABLED="0",
    )


def fill_in(home):
    """What the manual asks of a user. Returns the path of the finished cluster.yaml."""
    ec2, stacks = boto3.client("ec2"), boto3.client("cloudformation")
    given = {
        "Bucket": "studies",
        "Vpc": ec2.describe_vpcs()["Vpcs"][0]["VpcId"],
        "YourAddress": "203.0.113.7/32",
    }
    stacks.create_stack(
        StackName=STACK,
        TemplateBody=(ROOT / "deploy/aws.yaml").read_text(),
        Parameters=[{"ParameterKey": key, "ParameterValue": value} for key, value in given.items()],
        Capabilities=["CAPABILITY_NAMED_IAM"],
    )
    [group] = stacks.describe_stacks(StackName=STACK)["Stacks"][0]["Outputs"]
    text = (ROOT / "cluster.yaml").read_text().replace("YOUR-SECURITY-GROUP-ID", group["OutputValue"])
    (home / "cluster.yaml").write_text(
        text.replace("YOUR-IMAGE-ID", ec2.describe_images()["Images"][0]["ImageId"])
    )
    return home / "cluster.yaml"


def ray(*arguments):
    command = [Path(sys.executable).with_name("ray"), *arguments, "--yes"]
    done = subprocess.run(command, cwd=ROOT, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def running():
    live = [{"Name": "instance-state-name", "Values": ["pending", "running"]}]
    return list(boto3.resource("ec2").instances.filter(Filters=live))


def requests_of_the_head(config):
    """Those of one worker's life, made by the class that the head's autoscaler uses."""
    provider, made = AWSNodeProvider(config["provider"], config["cluster_name"]), []
    for resource in (provider.ec2, provider.ec2_fail_fast):
        resource.meta.client.meta.events.register(
            "provide-client-params.ec2.*", lambda model, params, **_: made.append((model.name, dict(params)))
        )
    [worker] = provider.create_node(
        config["available_node_types"]["gpu"]["node_config"], {"kind": "worker"}, 1
    )
    assert worker in provider.non_terminated_nodes({}) and provider.internal_ip(worker)
    provider.set_node_tags(worker, {"ray-node-status": "up-to-date"})
    provider.terminate_nodes([worker])
    return made


def role_of(profile):
    return boto3.resource("iam").InstanceProfile(profile).roles[0]


def check_the_heads_role(requests):
    [policy] = role_of(f"{STACK}-head").policies.all()
    document = ast.literal_eval(policy.policy_document)  # moto keeps a stack's policy as Python prints it.
    rules = {rule["Sid"]: rule for rule in document["Statement"]}
    actions = (rule["Action"] for rule in rules.values())
    allowed = {each for action in actions for each in ([action] if isinstance(action, str) else action)}
    assert {f"ec2:{name}" for name, _ in requests} == {each for each in allowed if each.startswith("ec2:")}

    launch = dict(requests)["RunInstances"]
    [tagged] = launch["TagSpecifications"]
    assert tagged["ResourceType"] == "instance"
    tags = {f"aws:RequestTag/{tag['Key']}": tag["Value"] for tag in tagged["Tags"]}
    assert rules["LaunchNodesOfThisCluster"]["Condition"]["StringEquals"].items() <= tags.items()
    for group in launch["SecurityGroupIds"]:
        assert any(name.endswith(f"security-group/{group}") for name in rules["WhatALaunchUses"]["Resource"])
    assert rules["GiveWorkersTheirRole"]["Resource"] == role_of(launch["IamInstanceProfile"]["Name"]).arn


def main(home):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    use_moto(home, server.get_host_and_port()[1])
    config = fill_in(home)

    ray("up", config)
    [head] = running()
    assert head.iam_instance_profile["Arn"].endswith(f"/{STACK}-head")
    assert len(list(boto3.resource("iam").roles.all())) == 2, (
        "Ray has made its own, with rights to everything"
    )
    start = next(line for line in (home / "ssh.log").read_text().splitlines() if "ray start" in line)
    assert "RAY_AUTH_MODE=token" in start
    print("ray up: the head is launched with its role, set up, and started with a token.")

    check_the_heads_role(requests_of_the_head(json.loads((home / "head.json").read_text())))
    print("A worker is launched, tagged and ended. The head's role allows those EC2 actions and no other.")

    ray("down", config)
    assert not running()
    print("ray down: nothing is left running.")


if __name__ == "__main__":
    logging.disable(logging.INFO)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
