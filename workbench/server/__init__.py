"""The OpenAI protocol over HTTP, on top of the scheduler: `workbench serve`. `docs/server.md` describes it.

To follow a request, read `app.py` (the routes), `bodies.py` (what a client may send), `engine_thread.py` (the one
thread that runs the engine) and `replies.py` (what goes back).
"""
