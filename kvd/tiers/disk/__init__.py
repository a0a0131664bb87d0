"""The disk tier: a log of segments, of which the oldest goes first.

Start with `tier.py`. docs/disk.md has the format of the files.
"""
