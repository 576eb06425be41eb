"""Acting on a module when something else imports it."""

import importlib
import sys

from lightning_collguard._internals.compat.imports import when_imported


def test_an_action_waits_for_the_import_and_cannot_break_it(tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("VALUE = 1")
    monkeypatch.syspath_prepend(tmp_path)
    seen = []
    when_imported("imported_late", lambda module: module.missing)
    when_imported("imported_late", lambda module: seen.append(module.VALUE))
    assert seen == [] and "imported_late" not in sys.modules
    importlib.import_module("imported_late")
    when_imported("imported_late", lambda module: seen.append("at once"))
    del sys.modules["imported_late"]
    assert seen == [1, "at once"]
