"""The running daemon: `wiring.py` puts its parts together, and `serve.py` runs the process."""
