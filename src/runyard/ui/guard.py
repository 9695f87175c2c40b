"""Who may see the page: someone with its token, who came by a loopback name.

The token is new at each start, and moves from the address to a cookie. Only GET is answered, and a content
security policy allows only the page's own script.
"""

import secrets
import urllib.parse

from flask import Flask, Response, make_response, redirect, render_template, request
from flask.typing import ResponseReturnValue

_HOSTS = ("127.0.0.1", "localhost", "[::1]")
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data:; object-src 'none'; base-uri 'none'; "
    "form-action 'self'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "private, no-cache",
}
# A run's SVG file, opened in a tab of its own, must not act as one of the page's.
_INERT = "sandbox allow-downloads; default-src 'none'; style-src 'unsafe-inline'; img-src 'self' data:"


def protect(app: Flask, token: str) -> None:
    def is_right(given: str | None) -> bool:
        return secrets.compare_digest((given or "").strip().encode(errors="replace"), token.encode())

    @app.before_request
    def admit() -> ResponseReturnValue | None:
        # Any port will do, since a tunnel changes it. Another name means a site that points itself here.
        host = request.headers.get("Host", "").lower()
        name, _, port = host.rpartition(":") if host.rpartition(":")[2].isdecimal() else (host, "", "")
        if name not in _HOSTS:
            return Response(
                "This page answers only to localhost and 127.0.0.1.\n", 403, mimetype="text/plain"
            )
        cookie = f"runyard-{port}"  # browsers share cookies among a host's ports
        if is_right(request.args.get("token")):
            return None if request.path.startswith("/api/") else _remembering(cookie, token)
        bearer = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if is_right(request.cookies.get(cookie)) or is_right(bearer):
            return None
        if request.path.startswith("/api/"):
            return {"error": "The token is missing or wrong."}, 401
        kept = [pair for pair in request.args.items(multi=True) if pair[0] != "token"]
        return render_template("token.html", kept=kept, is_wrong="token" in request.args), 401

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(_HEADERS)
        if request.path.startswith("/api/"):
            response.headers["Content-Security-Policy"] = _INERT
        return response


def _remembering(cookie: str, token: str) -> Response:
    """Moves the token from the address to a cookie, so that addresses can be copied without it."""
    query = urllib.parse.urlencode([pair for pair in request.args.items(multi=True) if pair[0] != "token"])
    path = "/" + urllib.parse.quote(request.path.lstrip("/"))
    response = make_response(redirect(f"{path}?{query}" if query else path))
    response.set_cookie(cookie, token, httponly=True, samesite="Lax")
    return response
