"""The runtime inside a Flask app: its loop runs on one thread, and views call it by portal.

It serves itself two requests on loopback with a scripted model, and exits. Under a server that
forks, enter `running` in each worker, after the fork.
"""

import threading
from contextlib import ExitStack, contextmanager

import httpx
from anyio.from_thread import start_blocking_portal
from flask import Flask, Response, abort, request
from werkzeug.serving import make_server

from runtime import (
    Agent,
    InvalidInputError,
    OverloadedError,
    SessionBusyError,
    SessionRuntimeError,
    open_runtime,
)
from runtime.testing import ScriptedModel

# Your authentication. Tenant and user come from it, never from what a caller claims.
ACCOUNTS = {"Bearer token-a": ("acme", "ann")}
STATUS = {InvalidInputError: 400, SessionBusyError: 409, OverloadedError: 429}


@contextmanager
def running(agent, storage):
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(open_runtime(agent, storage=storage)) as rt,
    ):
        yield rt


def create_app(rt):
    app = Flask(__name__)
    portal = rt.portal

    def session(name):
        tenant, user = ACCOUNTS.get(request.headers.get("Authorization")) or abort(401)
        return portal.call(lambda: rt.scope(tenant=tenant, user=user).session(name))

    @app.post("/chats/<name>")
    def send(name):
        return portal.call(session(name).send, request.get_data(as_text=True)).text

    @app.post("/chats/<name>/stream")
    def stream(name):
        # The turn starts before the response does, so that a refusal gets its status.
        opening = portal.call(session(name).stream, request.get_data(as_text=True))
        stack = ExitStack()
        turn = stack.enter_context(portal.wrap_async_context_manager(opening))

        def pieces():
            text = portal.call(turn.text)
            while (piece := portal.call(anext, text, None)) is not None:
                yield piece

        response = Response(pieces(), mimetype="text/plain")
        response.call_on_close(stack.close)  # It cancels the turn if the client has left.
        return response

    @app.errorhandler(SessionRuntimeError)
    def refuse(error):
        return type(error).__name__, STATUS.get(type(error), 503)

    return app


def visit(port):
    url, headers = f"http://127.0.0.1:{port}/chats/support", {"Authorization": "Bearer token-a"}
    with httpx.Client(headers=headers, trust_env=False) as client:
        print(client.post(url, content="I am Ann.").raise_for_status().text)
        with client.stream("POST", f"{url}/stream", content="Who am I?") as response:
            for piece in response.raise_for_status().iter_text():
                print(piece, end="", flush=True)
        print()


if __name__ == "__main__":
    model = ScriptedModel(lambda prompt: f"You first said: {prompt.messages[1].text}")
    with running(Agent(model, system="Be brief."), "memory://") as rt:
        server = make_server("127.0.0.1", 0, create_app(rt), threaded=True)
        server.daemon_threads = False  # Requests end before the runtime closes.
        thread = threading.Thread(target=server.serve_forever)
        thread.start()
        try:
            visit(server.port)
        finally:
            server.shutdown()
            thread.join()
