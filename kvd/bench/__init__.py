"""Benchmarks, demos and trace replay.

`host`, `cuda` and `link` are the three forms of `kvd bench`; `disk` and `restart` are parts of the
first. `demo`, `demo_vllm` and `replay` are the other commands. The remaining modules support them.
"""
