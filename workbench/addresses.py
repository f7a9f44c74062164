"""What the server and the load client both need to know about addresses and API keys."""

import ipaddress
import os

from workbench.errors import WorkbenchError

KEY_VARIABLE = "WORKBENCH_API_KEY"


def api_key() -> str:
    """Return the key from the environment, or "". An argument would show in process lists and in results."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise WorkbenchError(f"{KEY_VARIABLE} may hold only printable ASCII characters. Set it again.")
    return key


def is_loopback(host: str) -> bool:
    """Say whether a host's name or address can only mean this machine."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
