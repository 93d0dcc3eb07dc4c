"""The update pipeline, with a file for each stage. Start with ``pipeline``."""
