"""Who may use the server.

Any web page that the user opens can send requests to 127.0.0.1. A browser marks those with `Origin` or
`Sec-Fetch-Site`, so requests with such a mark are refused. A page can also point its own domain name at 127.0.0.1 (DNS
rebinding), and then counts as the same origin. Its requests carry that name as their `Host`, so a server without an
API key answers only to the names of this machine's loopback interface.
"""

import hmac
import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from workbench.addresses import KEY_VARIABLE, is_loopback
from workbench.server.refusal import Refusal


class AccessControl:
    """An ASGI middleware that stands before every route."""

    def __init__(self, app: ASGIApp, api_key: str) -> None:
        self._app = app
        self._api_key = api_key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope), scope["path"])
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    def _refusal(self, headers: Headers, path: str) -> Refusal | None:
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":  # "none": typed in the address bar
            return Refusal("Web pages may not use this server. Call it from a program, with no Origin header.", 403)
        if not self._api_key:
            if is_loopback(re.sub(r":\d+$", "", headers.get("host", "")).strip("[]")):
                return None
            return Refusal(f"The Host must be 127.0.0.1 or localhost, unless the server has a {KEY_VARIABLE}.", 403)
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if path == "/health" or (scheme.lower() == "bearer" and hmac.compare_digest(key.encode(), self._api_key)):
            return None
        return Refusal("The API key is missing or wrong. Send it in the header 'Authorization: Bearer KEY'.", 401)
