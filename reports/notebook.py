"""What a Jupyter notebook shows: the terminal's views as HTML, and a display that updates in place."""

import sys
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from html import escape
from importlib import import_module
from typing import Any

# Without these classes a notebook would typeset whatever lies between two dollar signs in a user's text.
FRAME = '<div class="tex2jax_ignore mathjax_ignore">{}</div>'
CELL = '<{tag} style="text-align: left; white-space: pre-wrap">{text}</{tag}>'


def in_kernel() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class Display:
    """One output of the running cell, made at the first `show`."""

    def __init__(self) -> None:
        self.handle: Any = None
        self.text = ""

    def show(self, text: str) -> None:
        if self.handle is None:
            self.handle = sys.modules["IPython"].display.DisplayHandle()
            self.handle.display({"text/plain": text}, raw=True)
        elif text != self.text:
            self.handle.update({"text/plain": text}, raw=True)
        self.text = text


class Page:
    """What a view says, gathered in place of being printed."""

    def __init__(self) -> None:
        self.html: list[str] = []
        self.lines: list[str] = []

    def say(self, text: str) -> None:
        self.lines.append(text)
        if text.strip():
            self.html.append(f"<p>{escape(text.strip())}</p>")

    def table(self, headers: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        self.lines += [" | ".join(row) for row in (headers, *rows)]
        body = "".join(_row("td", row) for row in rows)
        self.html.append(f"<table><thead>{_row('th', headers)}</thead><tbody>{body}</tbody></table>")


def _row(tag: str, cells: Iterable[str]) -> str:
    return f"<tr>{''.join(CELL.format(tag=tag, text=escape(cell)) for cell in cells)}</tr>"


class Result(dict[str, Any]):
    """A verb's result, which a notebook shows as the command would print it."""

    def __init__(self, result: dict[str, Any], view: str) -> None:
        super().__init__(result)
        self._view = view

    def _page(self) -> Page:
        from tunesemble.reports.terminal import gathered

        with gathered() as page:
            import_module(f"tunesemble.reports.views.{self._view}").show(self)
        return page

    def _repr_html_(self) -> str:
        return FRAME.format("".join(self._page().html))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text("\n".join(self._page().lines))


def shown_as[**P](view: str) -> Callable[[Callable[P, dict[str, Any]]], Callable[P, dict[str, Any]]]:
    """Outside a notebook the result stays a plain dict, which any serialiser takes."""

    def decorate(verb: Callable[P, dict[str, Any]]) -> Callable[P, dict[str, Any]]:
        @wraps(verb)
        def shown(*arguments: P.args, **options: P.kwargs) -> dict[str, Any]:
            result = verb(*arguments, **options)
            return Result(result, view) if in_kernel() else result

        return shown

    return decorate
