"""Makes an export an MLflow model. It carries tunesemble's own code, so no package index is asked for it."""

import sys
from importlib import metadata
from pathlib import Path
from typing import Any

import pandas as pd

from tunesemble.core.errors import InputError, RunError
from tunesemble.core.own_code import copy_code
from tunesemble.ensembling.export.manifest import check_code
from tunesemble.ensembling.export.serving import Export, class_values, probability_columns
from tunesemble.reports.tracking.tracker import import_mlflow

# What loading an export and predicting import.
REQUIREMENTS = (
    "fsspec",
    "mlflow",
    "numpy",
    "pandas",
    "psutil",
    "pyarrow",
    "pydantic",
    "rich",
    "safetensors",
    "scipy",
    "tokenizers",
    "torch",
)


class _Served:
    def __init__(self, export: Export) -> None:
        self.export = export

    def predict(self, model_input: pd.DataFrame, params: dict[str, Any] | None = None) -> pd.DataFrame:
        try:
            return self._predict(model_input, params or {})
        except (InputError, RunError) as error:
            raise _for_the_client(error) from error

    def _predict(self, model_input: pd.DataFrame, params: dict[str, Any]) -> pd.DataFrame:
        """MLflow keeps only the columns in the signature, so rows are matched by order, not by an id."""
        task, cutoff = self.export.task(params.get("task") or None), params.get("abstain_below", 0.0)
        if missing := [column for column in task.text if column not in model_input]:
            raise InputError(f"The task {task.name!r} needs the column {missing[0]!r}.")
        texts = model_input[list(task.text)].fillna("").to_numpy().tolist()
        table = self.export.predict(texts, task.name, abstain_below=cutoff)
        if cutoff:  # A server would write a missing text as NaN, which is not JSON.
            table["prediction"] = table["prediction"].astype(object).where(table["prediction"].notna(), None)
        return table.drop(columns="id").set_axis(model_input.index)


def _for_the_client(error: Exception) -> Exception:
    """MLflow's server passes on the message of its own exceptions only. Python callers still catch ours."""
    from mlflow.exceptions import INTERNAL_ERROR, INVALID_PARAMETER_VALUE, MlflowException

    ours, code = (
        (InputError, INVALID_PARAMETER_VALUE) if isinstance(error, InputError) else (RunError, INTERNAL_ERROR)
    )
    return type(ours.__name__, (MlflowException, ours), {})(str(error), code)


def _load_pyfunc(path: str) -> _Served:
    """MLflow calls this by name. A process has one tunesemble: the installed one, or its first export's.

    That one reads every earlier format, and refuses a later one.
    """
    export = Export(path)
    check_code(export.storage, export.manifest)
    return _Served(export)


def add_mlflow_model(path: Path) -> None:
    mlflow = import_mlflow()
    from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

    export = Export(path, trust_code=True)  # A draft that has just been written.
    tasks = export.tasks.values()
    columns = dict.fromkeys(column for task in tasks for column in task.text)
    inputs: list[Any] = [
        ColSpec("string", column, required=all(column in task.text for task in tasks)) for column in columns
    ]
    probabilities = dict.fromkeys(column for task in tasks for column in probability_columns(task))
    kinds = {
        "double" if not task.classes else "long" if class_values(task).dtype != object else "string"
        for task in tasks
    }
    outputs: list[Any] = [
        ColSpec(kinds.pop() if len(kinds) == 1 else mlflow.types.schema.AnyType(), "prediction")
    ]
    outputs += [ColSpec("double", column, required=False) for column in probabilities]
    signature = mlflow.models.ModelSignature(
        Schema(inputs),
        Schema(outputs),
        ParamSchema([ParamSpec("task", "string", ""), ParamSpec("abstain_below", "double", 0.0)]),
    )

    model = mlflow.models.Model(signature=signature)
    environments = {"conda_env": "conda.yaml", "python_env": "python_env.yaml"}
    mlflow.pyfunc.add_to_model(model, loader_module=__name__, code="code", **environments)
    model.save(path / "MLmodel")
    extras = {name for member in export.members.values() for name in member.spec.requirements}
    if modules := {module for plugin in export.plugins for module in plugin.imports()}:
        providers = metadata.packages_distributions()
        extras |= {name.lower() for module in modules for name in providers.get(module, ())}
    _write_environment(path, sorted({*REQUIREMENTS, *extras}))
    copy_code(path / "code")


def _write_environment(path: Path, requirements: list[str]) -> None:
    # Without a local label such as +cpu, which no index serves.
    pins = [f"{name}=={metadata.version(name).partition('+')[0]}" for name in requirements]
    python = "{}.{}.{}".format(*sys.version_info)
    (path / "requirements.txt").write_text("\n".join(pins) + "\n")
    (path / "python_env.yaml").write_text(
        f"python: {python}\nbuild_dependencies: [pip]\ndependencies: [-r requirements.txt]\n"
    )
    (path / "conda.yaml").write_text(
        f"name: tunesemble-export\nchannels: [conda-forge]\n"
        f"dependencies:\n- python={python}\n- pip\n- pip: [-r requirements.txt]\n"
    )
