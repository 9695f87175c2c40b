"""Who may see the page: someone with its token, who came by a loopback name.

The token is new at each start. Browsers send a cookie to every port of a host, so the page keeps the token in
its own port's storage, and its cookie opens only the empty page and its script. Only GET is answered, and a
content security policy allows only the page's own script.
"""

import secrets

from flask import Flask, Response, after_this_request, render_template, request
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
    cookie_value = secrets.token_urlsafe(24)

    @app.before_request
    def admit() -> ResponseReturnValue | None:
        # Any port will do, since a tunnel changes it. Another name means a site that points itself here.
        host = request.headers.get("Host", "").lower()
        name, _, port = host.rpartition(":") if host.rpartition(":")[2].isdecimal() else (host, "", "")
        if name not in _HOSTS:
            return Response(
                "This page answers only to localhost and 127.0.0.1.\n", 403, mimetype="text/plain"
            )
        asked = request.args.get("token")
        bearer = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if request.path.startswith("/api/"):
            is_admitted = _is_same(asked, token) or _is_same(bearer, token)
            return None if is_admitted else ({"error": "The token is missing or wrong."}, 401)
        cookie = f"runyard-{port}"
        if _is_same(asked, token):

            @after_this_request
            def remember(response: Response) -> Response:
                response.set_cookie(cookie, cookie_value, httponly=True, samesite="Lax")
                return response

            return None
        if _is_same(bearer, token) or (asked is None and _is_same(request.cookies.get(cookie), cookie_value)):
            return None
        kept = [pair for pair in request.args.items(multi=True) if pair[0] != "token"]
        return render_template("token.html", kept=kept, is_wrong=bool(asked)), 401

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(_HEADERS)
        if request.path.startswith("/api/"):
            response.headers["Content-Security-Policy"] = _INERT
        return response


def _is_same(given: str | None, right: str) -> bool:
    return secrets.compare_digest((given or "").strip().encode(errors="replace"), right.encode())
