"""ZMQ sockets on the event loop, request dispatch and supervised tasks."""
