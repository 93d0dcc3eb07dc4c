"""The rules, one to a file. ``base.Rule`` is what they have in common."""
