"""A run directory that passes requests on to a daemon, can delay them, and repeats every reply."""

import threading

import msgspec
import zmq

from kvd_client import paths


class Relay:
    def __init__(self, daemon):
        self.run_dir = daemon.run_dir.with_suffix(".relay")
        self.run_dir.mkdir()
        (self.run_dir / paths.LIFELINE).symlink_to(daemon.run_dir / paths.LIFELINE)
        self.seen = []  # the types of all requests
        # A request of these types waits, with all that its client sends after it.
        self.delay = set()
        self.exceptions = 0  # how many such requests still pass
        self._target = f"ipc://{daemon.run_dir / paths.REQUESTS}"
        self._context = zmq.Context()
        self._context.linger = 0  # or what was sent to a dead daemon would block the end
        self._front = self._context.socket(zmq.ROUTER)
        self._front.bind(f"ipc://{self.run_dir / paths.REQUESTS}")
        self._running = True
        self._thread = threading.Thread(target=self._run)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._running = False
        self._thread.join()
        self._context.destroy(linger=0)

    def _run(self):
        poller, backs, queues = zmq.Poller(), {}, {}
        poller.register(self._front, zmq.POLLIN)
        while self._running:
            for socket, _ in poller.poll(2):
                if socket is not self._front:
                    reply = [socket.routing_id, socket.recv()]
                    self._front.send_multipart(reply)
                    self._front.send_multipart(reply)
                    continue
                client, data = socket.recv_multipart()
                if client not in backs:
                    backs[client], queues[client] = self._context.socket(zmq.DEALER), []
                    backs[client].routing_id, backs[client].reconnect_ivl = client, 10
                    backs[client].connect(self._target)
                    poller.register(backs[client], zmq.POLLIN)
                kind = msgspec.msgpack.decode(data)[1]["type"]
                queues[client].append((kind, data))
                self.seen.append(kind)
            for client, queue in queues.items():
                while queue and (queue[0][0] not in self.delay or self.exceptions):
                    self.exceptions -= queue[0][0] in self.delay and self.exceptions > 0
                    backs[client].send(queue.pop(0)[1])
