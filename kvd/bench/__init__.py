"""Benchmarks, demos and trace replay.

`host`, `cuda` and `link` are the three forms of `kvd bench`; `disk` and `restart` are parts of the
first. `demo`, `demo_engines` and `replay` are further commands. The other modules support them.
"""
