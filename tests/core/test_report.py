"""What `help(gradgate.Report)` shows."""

import pydoc
import re

from support.logs import report

from gradgate import Report


def test_help_describes_every_field_and_no_other():
    shown = pydoc.render_doc(Report, renderer=pydoc.plaintext)
    section = shown.partition("Attributes:")[2].partition("Examples:")[0]
    described = re.findall(r"^ \| {6}(\w+): \S", section, re.MULTILINE)
    attributes = {name for name in vars(Report) if name[0] != "_"} - {"as_dict"}
    assert sorted(described) == sorted(report().as_dict()) == sorted(attributes)
