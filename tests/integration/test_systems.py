import inspect
import platform

import pytest

from tunesemble import RunError, api, jobs

VERBS = [getattr(module, name) for module in (api, jobs) for name in module.__all__]


@pytest.mark.parametrize("verb", VERBS, ids=lambda verb: f"{verb.__module__}.{verb.__name__}")
def test_on_windows_every_verb_names_the_supported_systems_before_doing_anything(verb, monkeypatch, tmp_path):
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    monkeypatch.chdir(tmp_path)
    required = [p for p in inspect.signature(verb).parameters.values() if p.default is p.empty]
    with pytest.raises(RunError, match=r"runs on Linux and macOS\. On Windows, install it inside WSL 2"):
        verb(*["absent"] * len(required))
    assert list(tmp_path.iterdir()) == []
