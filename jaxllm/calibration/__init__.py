"""Chooses int4 levels with the layers' real inputs in view. `calibrate.py` is the way in."""
