"""For an engine whose every rank runs the same scheduler, and polls for its own copies.

Such an engine loads a prefix into its own prefix cache before it admits the request, and keeps the
pages of a copy locked until each rank says that the copy has ended.

    rank.py        `Rank`, which a shim makes in each process; start reading here
    place.py       which ranks share a daemon, and which part of an entry each has
    prefetches.py  from a lookup on one rank to a load on all of them
    line.py        when a hit has room in the engine's memory
    offloads.py    stores that the engine can give up on
    room.py        what these need to know of the engine's memory

What must stay true: whatever makes the engine take one branch or another is equal on all ranks.
Trouble on one rank shows only as a copy that fails, since the engine agrees on those.
"""
