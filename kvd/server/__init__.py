"""The sockets for this node's clients, and handlers that validate requests and call the manager.

`local.py` has the sockets and sessions, and `requests.py` leads from a request to its handler.
"""
