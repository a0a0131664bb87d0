"""The peer tier: pulls blocks from other daemons, and serves theirs.

Start with `tier.py` for the side that asks, and `holder.py` for the side that answers.
"""
