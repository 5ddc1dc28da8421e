"""Which network interface and port the ranks of a node should talk over."""

import contextlib
import ipaddress
import os
import re
import socket
from pathlib import Path

import psutil

_NCCL = "NCCL_SOCKET_IFNAME"


def interface_variables(address: str) -> dict[str, str]:
    """Defaults that point gloo, NCCL and Torch's RPC at the interface that has this address.

    Left alone, gloo takes the host name's address, which is often loopback, and NCCL takes the
    first interface that it likes, which other nodes may not reach.
    """
    if (name := interface_of(address)) is None:
        return {}
    variables = {"GLOO_SOCKET_IFNAME": name, "TP_SOCKET_IFNAME": name}
    if not _is_configured_for_nccl():
        # With no "=" it is a prefix, and eth1 would match eth10. After a ":" NCCL reads a port.
        variables[_NCCL] = name.partition(":")[0] if ":" in name else f"={name}"
    return variables


def free_port() -> int:
    """On every address, since Torch's store listens on them all."""
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


def bypass_proxy(address: str) -> None:
    """Add to `no_proxy`, if this process has a proxy."""
    if any(name.lower() in ("http_proxy", "all_proxy") for name in os.environ):
        listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
        if listed != "*":
            hosts = dict.fromkeys(filter(None, [*listed.split(","), address]))
            os.environ.update(dict.fromkeys(["no_proxy", "NO_PROXY"], ",".join(hosts)))


def interface_of(address: str) -> str | None:
    """None for an address that this machine doesn't hold, as behind NAT."""
    held = {a.address: name for name, found in psutil.net_if_addrs().items() for a in found}
    with contextlib.suppress(ValueError):
        if address not in held and ipaddress.ip_address(address).is_loopback:
            address = "127.0.0.1"
    return held.get(address)


def _is_configured_for_nccl() -> bool:
    """A variable would override what an administrator has put in NCCL's files."""
    for path in (os.environ.get("NCCL_CONF_FILE") or "~/.nccl.conf", "/etc/nccl.conf"):
        with contextlib.suppress(OSError, RuntimeError):
            if re.search(rf"(?m)^{_NCCL}=", Path(path).expanduser().read_text(errors="replace")):
                return True
    return False
