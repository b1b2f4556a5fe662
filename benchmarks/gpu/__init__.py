"""Checks a card, then times large models on it. `plan.py` lists the rows, in the order in which they run."""
