"""Checks the pods of deploy/kuberay.yaml against Kubernetes' own schema: `make check-deploy`."""

from pathlib import Path

import yaml
from kubernetes_validate import validate

KUBERNETES = "1.34"

if __name__ == "__main__":
    spec = yaml.safe_load((Path(__file__).parents[2] / "deploy/kuberay.yaml").read_text())["spec"]
    for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {}} | group["template"]
        validate(pod, KUBERNETES, strict=True)
    print(f"The head's and the workers' pods fit the schema of Kubernetes {KUBERNETES}.")
