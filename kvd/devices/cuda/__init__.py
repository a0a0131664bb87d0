"""Copies between the pool and engines on NVIDIA GPUs.

The daemon imports this package only when an engine first attaches GPU memory. Start reading at
`device`, which keeps a `Gpu` for each GPU in use and opens a `CudaMapping` for each engine. Copies
go through that GPU's `Copier` to the native loop in native/loop.c.
"""
