"""The line that shows kernels being compiled."""

import os

import pytest
import rich.console

from opframe.runtime.progress import note_compilation, showing_compilations


@pytest.fixture(params=["terminal", "notebook"])
def watched(request, monkeypatch):
    monkeypatch.setattr(rich.console.Console, "is_terminal", request.param == "terminal")
    monkeypatch.setattr(rich.console, "_is_jupyter", lambda: request.param == "notebook")


def test_each_kernel_overwrites_the_last_and_the_line_ends_blank(watched, capsys):
    with showing_compilations():
        note_compilation("_winograd")
        note_compilation("copy")
    first = "Compiling a kernel for this machine: winograd"
    second = "Compiling a kernel for this machine: copy"
    assert capsys.readouterr() == ("", f"\r{first}\r\r{second}    \r\r{' ' * len(second)}\r")


def test_a_forked_child_and_an_eager_call_are_silent(watched, capsys, monkeypatch):
    note_compilation("copy")
    with showing_compilations():
        monkeypatch.setattr(os, "getpid", lambda: -1)
        note_compilation("copy")
        monkeypatch.undo()
    assert capsys.readouterr() == ("", "")


def test_a_log_file_gets_nothing(capsys, monkeypatch):
    monkeypatch.setattr(rich.console.Console, "is_terminal", False)
    with showing_compilations():
        note_compilation("copy")
    assert capsys.readouterr() == ("", "")
