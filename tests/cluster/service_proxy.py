"""A stand-in for kube-proxy: each new connection goes to one of the pods that are serving."""

import contextlib
import random
import socket
import socketserver
import threading


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with contextlib.suppress(OSError, IndexError):
            target = (random.choice(self.server.pods()).address, self.server.server_address[1])
            with socket.create_connection(target) as pod:
                threading.Thread(target=_copy, args=(self.request, pod), daemon=True).start()
                _copy(pod, self.request)


def _copy(source, sink):
    with contextlib.suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(2**16):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


class _RelayServer(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 128


@contextlib.contextmanager
def service_proxy(address, port, pods):
    with _RelayServer((address, port), _Relay) as server:
        server.pods = pods
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            yield
        finally:
            server.shutdown()
