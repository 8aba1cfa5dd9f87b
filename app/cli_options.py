"""Arguments and options that several commands share."""

from typing import Annotated

import typer

Study = Annotated[str, typer.Argument(metavar="STUDY", help="A study file.")]
Folder = Annotated[str, typer.Argument(metavar="DIR", help="A study folder.")]
Export = Annotated[str, typer.Argument(metavar="EXPORT", help="An export folder.")]
File = Annotated[str, typer.Argument(metavar="FILE", help="A table with the task's text columns.")]
Out = Annotated[
    str | None, typer.Option("--out", metavar="DIR", help="The study folder; by default runs/NAME.")
]
Set = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a dotted key of the study.")
]
From = Annotated[
    str | None,
    typer.Option("--from", metavar="DIR", help="An earlier study, whose best recipes are tried first."),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Task = Annotated[str | None, typer.Option("--task", "-t", help="Needed if the export has several.")]
Encoding = Annotated[str, typer.Option(help="The file's text encoding.")]
Header = Annotated[bool | None, typer.Option("--header/--no-header", help="Whether the file has a header.")]
Quotes = Annotated[
    bool | None, typer.Option("--quotes/--no-quotes", help="Whether double quotes enclose values.")
]
Sheet = Annotated[str | None, typer.Option(metavar="NAME", help="The sheet of a workbook to read.")]
TrustCode = Annotated[bool, typer.Option("--trust-code", help="Run the plugins that the export carries.")]
Holdout = Annotated[
    bool, typer.Option(help="--no-holdout leaves the holdout sealed while you are still iterating.")
]
