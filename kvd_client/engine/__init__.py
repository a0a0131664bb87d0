"""What the shim of any engine needs. Nothing here imports an engine or torch.

A shim translates. It turns its engine's objects into the plain data of this package, calls a
`RequestTracker` from the engine's scheduler, and carries the resulting jobs to its workers.

In the scheduler's process:

    request.py      the state of a request, and the allowed changes; start reading here
    tracker.py      `RequestTracker`, which a shim calls for each event in a request's life
    loads.py        from a lookup to an offer of tokens, and from the offer to a load job
    costs.py        whether a hit is worth loading
    bursts.py       one load for the requests that share a prefix
    stores.py       from computed tokens to a store job
    windows.py      which blocks of a sliding window to store
    endings.py      what the daemon's eviction policy hears of a request
    handoffs.py     tickets for disaggregated prefill
    lookups.py      open lookups, with their limits and deadlines
    holds.py        references on the engine blocks that the daemon may read or write
    outbox.py       jobs that wait for room, and go out in pieces
    planner.py      the arithmetic of tokens and blocks
    trace.py        what happened to a request, for its line in the log

In each worker:

    attachments.py  a rank's shard of the KV cache, attached to the daemon
    copies.py       copies under way, with their deadlines
    layerwise.py    loads that run beside the forward pass

`jobs.py` has what the two sides send each other, and `options.py` has the user's options.
`identity.py` makes a namespace's name, and `files.py` and `sampling.py` help to name the weights.
`nodes/` is for an engine whose ranks are on several nodes. `spmd/` takes the place of the tracker
and the workers for an engine that has a scheduler on every rank and no jobs between them.
"""
