"""The observer of ``gradgate diff``, which records one process. ``gradgate._diff`` compares."""
