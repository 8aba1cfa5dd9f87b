"""Which files the first release wrote among the user's. It kept no record, so they are recognised."""

import codecs
from typing import Any

from tunesemble.core.store.storage import Storage, file_name

_MLFLOW_FILES = ("MLmodel", "conda.yaml", "python_env.yaml", "requirements.txt")
_MODULES = {
    "": """
        __init__ __main__ api cli cli_jobs cli_options jobs pipeline predicting stages starter
    """,
    "core/": """
        __init__ adapters attention batcher cost dataset dimensions dropout encoder errors examples files
        flat_weights folder folder_setup hardware heads inference intervals labels learner lease metrics
        model optimiser own_code packing predictions pretrained pretrained_weights processes recipe
        recipe_rules records regularisers sampling schedules schema sources splits starter_columns
        starter_files starter_hints starter_tasks starter_text storage stored_model study study_file surgery
        tables task task_weights token_store tokens training trial
    """,
    "ensembling/": """
        __init__ arrays blend calibration combiners committee contest distill ensemble export fitting folds
        greedy losses optimism pool prediction_files sample scoring selection serving stacking thresholds
        verdict
    """,
    "reports/": """
        __init__ answer_contents answer_errors answer_quality answer_search answer_settings answer_trust
        blocks evidence importance mlflow_model mlflow_record mlflow_ui mlflow_view page plots preflight
        progress spreadsheet status summary terminal tracking
    """,
    "search/": """
        __init__ autoscaler budget cluster defaults driver job_client job_entry jobs launch local_ray nodes
        parcel placement proposer pruning results retention sampler shared_encoders space tuning worker
    """,
}


def export_files(manifest: dict[str, Any]) -> set[str]:
    code = [f"{package}{name}.py" for package, names in _MODULES.items() for name in names.split()]
    return {
        *_MLFLOW_FILES,
        *(f"code/tunesemble/{file}" for file in (*code, "reports/page.css", "reports/page.html")),
        *(f"members/{name}.safetensors" for name in manifest["members"]),
        *(f"tokens/{entry['spec']['tokenizer']}/tokenizer.json" for entry in manifest["members"].values()),
    }


def report_files(study: Storage) -> set[str]:
    """Tables in the report's form: a byte-order mark and a quoted header. A user's copy of one is too."""
    start = codecs.BOM_UTF8 + b'"'
    return {name for name in study.files("report") if study.read(f"report/{name}").startswith(start)}


def prediction_files(study: Storage) -> set[str]:
    """One for each task with a test file, in the form that `predict` writes."""
    data = study.read_json("study.json")["data"]
    names = {f"{file_name(task)}.csv" for task, facts in data.items() if facts["rows"]["test"]}
    return {
        name
        for name in names & study.files("predictions")
        if study.read(f"predictions/{name}").startswith(b'"id","prediction"')
    }
