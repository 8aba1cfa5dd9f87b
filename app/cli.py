"""The command line. Results go to standard output and progress to standard error."""

import json
import signal
import sys
import warnings
from functools import cache
from importlib import import_module
from typing import Annotated, Any

import typer

from tunesemble import api, cli_jobs
from tunesemble.cli_options import (
    Encoding,
    Export,
    File,
    Folder,
    From,
    Header,
    Holdout,
    Json,
    Out,
    Quotes,
    Set,
    Sheet,
    Study,
    Task,
    TrustCode,
)
from tunesemble.core.errors import InputError, RunError
from tunesemble.core.garbage import collect_rarely, quick_exit

app = typer.Typer(
    help="Search hyperparameters for fine-tuning BERT on your text tasks, and export the best ensemble.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print(result: dict[str, Any], as_json: bool, view: str) -> None:
    if as_json:
        print(json.dumps(result, indent=1))
        return
    import_module(f"tunesemble.reports.views.{view}").show(result)


@app.command()
def demo(out: Out = None, changes: Set = None, as_json: Json = False) -> None:
    """Run the whole flow on a bundled sample with a tiny encoder."""
    _print(api.demo(out=out, set=changes or ()), as_json, "summary")


@app.command()
def init(
    data: Annotated[str, typer.Argument(metavar="DATA_DIR", help="A folder of labelled tables.")],
    out: Annotated[
        str, typer.Option("--out", "-o", metavar="FILE", help="The study file to write.")
    ] = "study.yaml",
    encoding: Encoding = "utf-8",
    header: Header = None,
    quotes: Quotes = None,
    sheet: Sheet = None,
) -> None:
    """Propose a study file for a folder of tables."""
    print(api.init(data, out=out, encoding=encoding, header=header, quotes=quotes, sheet=sheet))


@app.command()
def check(
    study: Study, out: Out = None, changes: Set = None, from_: From = None, as_json: Json = False
) -> None:
    """Validate a study and describe its data."""
    _print(api.check(study, out=out, set=changes or (), from_=from_), as_json, "check")


@app.command()
def train(study: Study, out: Out = None, changes: Set = None, as_json: Json = False) -> None:
    """Train one recipe in this process, without Ray."""
    _print(api.train(study, out=out, set=changes or ()), as_json, "training")


@app.command()
def run(
    study: Study,
    out: Out = None,
    changes: Set = None,
    from_: From = None,
    holdout: Holdout = True,
    as_json: Json = False,
) -> None:
    """Search, ensemble and export. Run again to resume or extend."""
    _print(api.run(study, out=out, set=changes or (), from_=from_, holdout=holdout), as_json, "summary")


@app.command()
def search(
    study: Study, out: Out = None, changes: Set = None, from_: From = None, as_json: Json = False
) -> None:
    """Run trials until the budget is spent."""
    _print(api.search(study, out=out, set=changes or (), from_=from_), as_json, "status")


@app.command()
def ensemble(
    folder: Folder,
    combiner: Annotated[str | None, typer.Option(help="Force this combiner; or auto, or all.")] = None,
    max_members: Annotated[int | None, typer.Option(help="Most checkpoints for one task.")] = None,
    max_total: Annotated[int | None, typer.Option(help="Most checkpoints in all.")] = None,
    max_cost: Annotated[
        float | None, typer.Option(help="Most work for a row, as a multiple of the best single model's.")
    ] = None,
    cascade: Annotated[bool | None, typer.Option(help="Later members see only rows in doubt.")] = None,
    folds: Annotated[int | None, typer.Option(help="Folds of dev.")] = None,
    as_json: Json = False,
) -> None:
    """Choose each task's ensemble, without training."""
    result = api.ensemble(
        folder,
        combiner=combiner,
        max_members=max_members,
        max_total=max_total,
        max_cost=max_cost,
        cascade=cascade,
        folds=folds,
    )
    _print(result, as_json, "selection")


@app.command()
def export(folder: Folder, holdout: Holdout = True, as_json: Json = False) -> None:
    """Export the ensemble, score it and predict the test files."""
    _print(api.export(folder, holdout=holdout), as_json, "summary")


@app.command()
def distill(
    folder: Folder,
    changes: Set = None,
    unlabelled: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="A table with more text for the student.")
    ] = None,
    student: Annotated[
        bool | None,
        typer.Option("--student/--no-student", help="Take the student whatever dev says, or train none."),
    ] = None,
    holdout: Holdout = True,
    encoding: Encoding = "utf-8",
    header: Header = None,
    quotes: Quotes = None,
    sheet: Sheet = None,
    as_json: Json = False,
) -> None:
    """Export the best one model: a checkpoint, an average of checkpoints, or a student."""
    result = api.distill(
        folder,
        set=changes or (),
        unlabelled=[*(unlabelled or ())],
        student=student,
        holdout=holdout,
        encoding=encoding,
        header=header,
        quotes=quotes,
        sheet=sheet,
    )
    _print(result, as_json, "distillation")


@app.command()
def refit(folder: Folder, as_json: Json = False) -> None:
    """Train the chosen ensemble again on every labelled row."""
    result = api.refit(folder)
    print(json.dumps(result, indent=1) if as_json else result["export"])


@app.command()
def convert(
    export: Export,
    to: Annotated[str, typer.Option(metavar="FORM", help="onnx or transformers.")],
    out: Annotated[str, typer.Option("--out", "-o", metavar="DIR", help="The new folder to write.")],
    int8: Annotated[bool, typer.Option("--int8", help="Quantise, if dev shows that little is lost.")] = False,
    max_loss: Annotated[float | None, typer.Option(help="Most dev score that int8 may lose; 0.01.")] = None,
    task: Task = None,
    study: Annotated[
        str | None, typer.Option(metavar="DIR", help="The study, if the export no longer lies in it.")
    ] = None,
    trust_code: TrustCode = False,
    as_json: Json = False,
) -> None:
    """Write an export for onnxruntime or transformers."""
    result = api.convert(
        export, to, out=out, int8=int8, max_loss=max_loss, task=task, study=study, trust_code=trust_code
    )
    _print(result, as_json, "conversion")


@app.command()
def report(folder: Folder) -> None:
    """Write report.html for a study, finished or not."""
    print(api.report(folder))


@app.command()
def status(folder: Folder, as_json: Json = False) -> None:
    """Show the trials and each task's leader."""
    _print(api.status(folder), as_json, "status")


@app.command()
def ui(
    folder: Folder,
    port: Annotated[int, typer.Option(min=1, max=65535)] = 5000,
    browser: Annotated[bool, typer.Option(help="Open the page in a browser.")] = False,
) -> None:
    """Serve the MLflow UI on this study."""
    api.ui(folder, port=port, browser=browser)


@app.command()
def predict(
    export: Export,
    file: File,
    task: Task = None,
    out: Annotated[str, typer.Option("--out", "-o", help="The CSV to write; - is standard output.")] = "-",
    submission: Annotated[
        str | None, typer.Option(help="Write the CS224N format instead: sst, para or sts.")
    ] = None,
    abstain_below: Annotated[
        float, typer.Option(metavar="P", help="Leave a prediction blank if its probability is under P.")
    ] = 0.0,
    trust_code: TrustCode = False,
    encoding: Encoding = "utf-8",
    header: Header = None,
    quotes: Quotes = None,
    sheet: Sheet = None,
) -> None:
    """Predict every row of a file, in input order."""
    api.predict(
        export,
        file,
        task,
        out=out,
        submission=submission,
        abstain_below=abstain_below,
        trust_code=trust_code,
        encoding=encoding,
        header=header,
        quotes=quotes,
        sheet=sheet,
    )


@app.command()
def evaluate(
    export: Export,
    file: File,
    task: Task = None,
    against: Annotated[
        str | None, typer.Option(metavar="EXPORT", help="Compare with this export, row by row.")
    ] = None,
    trust_code: TrustCode = False,
    encoding: Encoding = "utf-8",
    header: Header = None,
    quotes: Quotes = None,
    sheet: Sheet = None,
    as_json: Json = False,
) -> None:
    """Score an export on a labelled file, with a 95% interval."""
    _print(
        api.evaluate(
            export,
            file,
            task,
            against=against,
            trust_code=trust_code,
            encoding=encoding,
            header=header,
            quotes=quotes,
            sheet=sheet,
        ),
        as_json,
        "evaluation",
    )


cli_jobs.register(app)


@cache  # A command may read one file several times.
def _warn_once(text: str) -> None:
    from tunesemble.reports.terminal import say

    say(f"Warning: {text}", stderr=True)


@quick_exit()
def main() -> None:
    collect_rarely()
    warnings.showwarning = lambda message, *_, **__: _warn_once(str(message))
    # A scheduler's SIGTERM is handled like Ctrl-C, for which typer exits with 130.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        app()
    except (InputError, RunError) as error:
        from tunesemble.reports.terminal import say
        from tunesemble.search.job_record import record_job_error

        record_job_error(error)
        say(f"Error: {error}", stderr=True)
        sys.exit(2 if isinstance(error, InputError) else 1)
