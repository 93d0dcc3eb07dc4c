"""The log of a run, and the page that ``gradgate report`` makes of it."""
