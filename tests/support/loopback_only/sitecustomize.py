"""Refuses, and notes, any attempt to leave loopback. Every Python that a test starts loads this."""

import ipaddress
import os
import socket
import sys


def is_loopback(host):
    host = host.decode() if isinstance(host, bytes) else host
    if host in (None, "", "localhost", socket.gethostname()):
        return True
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    return address.is_loopback or address.is_unspecified


def refuse_other_hosts(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if not is_loopback(host):
        with open(os.environ["LOOPBACK_REFUSALS"], "a") as log:
            log.write(f"{event} {host} by {sys.argv[:1]}\n")
        raise PermissionError(f"tests talk only to loopback, not to {host}")


sys.addaudithook(refuse_other_hosts)
