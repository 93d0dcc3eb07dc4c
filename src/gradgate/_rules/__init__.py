"""The rules, one per file. Their base class is ``_core.rule.Rule``."""
