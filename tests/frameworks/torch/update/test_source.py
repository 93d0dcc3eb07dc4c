"""Editors and debuggers can show the gate's code."""

import inspect

from gradgate.torch import Gate


def test_inspect_finds_the_source_of_gate():
    assert inspect.getsource(Gate).startswith("class Gate")
