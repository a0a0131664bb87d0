"""The pool's memory, and copies between it and the memory of engines.

`rectangles` turns an engine's layout into copy descriptors. A `Mapping` is one engine's memory,
opened in the daemon, and runs those descriptors: `host` implements it for host memory, and `cuda`
for NVIDIA GPUs.
"""
