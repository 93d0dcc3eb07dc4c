"""``gradgate diff``, apart from its observer, which is in ``torch/_diff``. It needs no framework.

``plan`` decides which runs to make, ``merging`` joins what their processes saw into a ``Run``, and
``comparison`` judges two runs. ``recording`` stores the runs of one command.
"""
