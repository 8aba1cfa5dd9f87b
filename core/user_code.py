"""Plugins: single files of the user's code. Study folders and exports keep copies, known by checksum."""

import ast
import hashlib
import linecache
import os
import sys
import traceback
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import decode_source, find_spec
from pathlib import Path
from types import ModuleType

from tunesemble.core.errors import InputError, RunError
from tunesemble.core.registry import OURS, PLUGIN_MODULE, REGISTRIES

TRUST_VARIABLE = "TUNESEMBLE_TRUST_CODE"
ONE_FILE = "A plugin is one file, and imports only installed libraries."

# Whether stored code may run: all of it, or that with these checksums.
type Trust = bool | Collection[str]


def plugin_file(sha256: str) -> str:
    """In a study folder or an export."""
    return f"plugins/{sha256[:16]}.py"


@dataclass(frozen=True)
class Plugin:
    name: str  # of its file, without the folder
    source: bytes

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.source).hexdigest()

    @property
    def record(self) -> dict[str, str]:
        return {"name": self.name, "sha256": self.sha256}

    def units(self) -> list[tuple[str, str]]:
        """What it has registered, as ("metric", its name) and so on."""
        return [(each.what, name) for each in REGISTRIES for name in each.by_origin[self.sha256]]

    def imports(self) -> set[str]:
        """The top-level modules that it names, besides the standard library and ours."""
        names = set()
        for node in ast.walk(ast.parse(self.source)):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.module:
                names.add(node.module)
        return {name.partition(".")[0] for name in names} - {OURS, *sys.stdlib_module_names}

    def use(self) -> None:
        """Its names mean its units from now on."""
        self.load()
        for registry in REGISTRIES:
            registry.use(self.sha256)

    def describe(self, error: BaseException) -> str:
        """With the last line of this plugin that the error passed through."""
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == self._shown_as]
        lines += [error.lineno] if isinstance(error, SyntaxError) else []
        kind = "" if isinstance(error, InputError | RunError) else f"{type(error).__name__}: "
        cause = (error.msg if isinstance(error, SyntaxError) else str(error)).strip().partition("\n")[0]
        return f"{self.name}{f', line {lines[-1]}' if lines else ''}: {kind}{cause.rstrip('.')}."

    @property
    def _shown_as(self) -> str:
        return f"{self.name} ({self.sha256[:8]})"

    def load(self) -> None:
        """Runs it, once in a process. From the bytes that were checked, since a file could change."""
        if (name := PLUGIN_MODULE + self.sha256) in sys.modules:
            return
        module = sys.modules[name] = ModuleType(name)
        try:
            code = compile(self.source, self._shown_as, "exec", dont_inherit=True)
            lines = decode_source(self.source).splitlines(keepends=True)
            linecache.cache[self._shown_as] = len(self.source), None, lines, self._shown_as  # for tracebacks
            exec(code, vars(module))
        except BaseException as error:
            del sys.modules[name]
            for registry in REGISTRIES:
                registry.forget(self.sha256)
            if isinstance(error, KeyboardInterrupt):
                raise
            needs_more = isinstance(error, ImportError) or getattr(error, "name", None) == "__file__"
            raise InputError(f"plugins: {self.describe(error)}{f' {ONE_FILE}' * needs_more}") from None


def run_listed(entries: Sequence[str]) -> list[Plugin]:
    """Runs the files or modules that a study lists."""
    plugins = list({plugin.sha256: plugin for plugin in map(_find, entries)}.values())
    owners: dict[tuple[str, str], Plugin] = {}
    for plugin in plugins:
        plugin.use()
        _refuse_neighbours(plugin)
        if not plugin.units():
            raise InputError(f"plugins: {plugin.name} registers no metric, head or regulariser of its own.")
        for unit in plugin.units():
            if (other := owners.setdefault(unit, plugin)) is not plugin:
                raise InputError(f"plugins: {other.name} and {plugin.name} both have the {' '.join(unit)}.")
    return plugins


def is_module_name(entry: str) -> bool:
    return not entry.endswith(".py") and all(map(str.isidentifier, entry.split(".")))


def _find(entry: str) -> Plugin:
    path = Path(entry)
    if is_module_name(entry):
        try:
            spec = find_spec(entry)
        except (ImportError, ValueError):
            spec = None
        if not (spec and spec.origin and spec.origin.endswith(".py")):
            raise InputError(f"plugins: there is no Python module {entry!r}. A file's name ends in .py.")
        path = Path(spec.origin)
    try:
        return Plugin(path.name, path.read_bytes())
    except OSError as error:
        raise InputError(f"plugins: cannot read {path}: {error.strerror}.") from None


def _refuse_neighbours(plugin: Plugin) -> None:
    """Python finds modules in the working directory or beside a script. Workers and servers would not."""
    from importlib.metadata import packages_distributions

    nearby = {Path.cwd().resolve(), Path(sys.path[0]).resolve()}
    for name in sorted(plugin.imports()):
        spec = find_spec(name)
        places = spec and (spec.submodule_search_locations or [spec.origin or ""])
        if (
            any(Path(p).parent.resolve() in nearby for p in places or ())
            and name not in packages_distributions()
        ):
            raise InputError(
                f"plugins: {plugin.name} imports {name}, which would not travel with it. {ONE_FILE}"
            )


def read_stored(
    records: Iterable[Mapping[str, str]], read: Callable[[str], bytes], url: Callable[[str], str]
) -> list[Plugin]:
    """From a study folder or an export. Nothing is run."""
    plugins = []
    for record in records:
        file, plugin = plugin_file(record["sha256"]), None
        with suppress(FileNotFoundError):
            plugin = Plugin(record["name"], read(file))
        if plugin is None or plugin.sha256 != record["sha256"]:
            raise RunError(
                f"{url(file)}, the copy of {record['name']}, is missing or does not match its checksum. "
                "Restore it, or run the study again."
            )
        plugins.append(plugin)
    return plugins


def load_stored(
    plugins: Sequence[Plugin], trust: Trust, url: Callable[[str], str], how_to_agree: str
) -> None:
    """Runs all of them, or none unless each is trusted."""
    trusts_all = trust is True or os.environ.get(TRUST_VARIABLE) == "1"
    trusted = () if isinstance(trust, bool) else trust
    if not trusts_all and (strange := [plugin for plugin in plugins if plugin.sha256 not in trusted]):
        files = ", ".join(url(plugin_file(plugin.sha256)) for plugin in strange)
        raise InputError(
            f"This needs to run Python code that came with it: {files}. Code can do anything that you can, "
            f"so read it first. Then {how_to_agree}set {TRUST_VARIABLE}=1."
        )
    for plugin in plugins:
        plugin.load()


def _marker(sha256: str) -> Path:
    return Path(
        os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tunesemble", "own-plugins", sha256
    )


def remember(plugins: Iterable[Plugin]) -> None:
    """Notes that this user has started a study with these, so that its folder opens without a question."""
    for plugin in plugins:
        with suppress(OSError):  # Then it will be asked.
            _marker(plugin.sha256).parent.mkdir(parents=True, exist_ok=True)
            _marker(plugin.sha256).touch()


def is_users_own(plugin: Plugin) -> bool:
    return PLUGIN_MODULE + plugin.sha256 in sys.modules or os.path.exists(_marker(plugin.sha256))  # noqa: PTH110
