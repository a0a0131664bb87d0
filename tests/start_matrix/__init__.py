"""Starts vLLM with the connector for popular models on three kinds of GPU, with no GPU.

    PYTHONPATH=tests python -m start_matrix [--write] [--card CARD] [names]

vLLM decides most of what the connector sees from the model's config and the GPU's compute
capability: the attention backend, the block size, the cache groups and their layout. None of
that needs a kernel, so it can run on any machine.

    models.py     the rows: model configs and flags
    cards.py      the columns
    fake_gpu.py   makes this process look, to vLLM, as if it had a card
    absent.py     stands in for the GPU libraries and compiled extensions
    engine.py     vLLM's engine core around a worker whose tensors hold no memory
    start.py      one start, and what it shows
    results.py    how a start can end
    runner.py     a process for each card, which forks for each start
    table.py      the table in docs/models.md
"""
