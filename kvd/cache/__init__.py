"""The pool's index, slots, pins and eviction: plain data, with no I/O and no clock.

Start with `core.py`. Other folders use its `BlockCache`, the read-only calls of `view.py` and the
handles of `blocks.py`. The table behind them is private.
"""
