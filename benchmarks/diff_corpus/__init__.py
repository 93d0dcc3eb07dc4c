"""Pairs of runs for `gradgate diff`, each with the verdict that it should get."""
