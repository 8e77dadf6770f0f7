import socket

from tectum.runtime.addresses import LOOPBACK, free_ports


def test_a_port_is_offered_once_and_can_be_listened_on():
    # Of 500 ports that were merely closed again, some would almost surely repeat.
    ports = [port for _ in range(250) for port in free_ports(2)]
    assert len(set(ports)) == 500
    with socket.create_server((LOOPBACK, ports[0])) as listener:
        assert listener.getsockname() == (LOOPBACK, ports[0])
