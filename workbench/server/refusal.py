"""The limits of the server, and the error with which it refuses a request."""

from typing import Any

from starlette.responses import JSONResponse

from workbench.errors import WorkbenchError

MOST_BODY_BYTES = 4 << 20
MOST_OPEN_CHOICES = 1024  # answers that are waiting or running, over all requests
MOST_CHOICES = 128  # in one request: its prompts times n
MOST_GRAMMAR_CHARACTERS = 65_536  # of a JSON schema or a regular expression, over all choices of one request
MOST_STOP_STRINGS = 16
LONGEST_STOP_STRING = 256
MOST_TOP_LOGPROBS = 20


class Refusal(WorkbenchError):
    """`param` names the field at fault. OpenAI's SDK retries on 429 and 5xx, so bad input must get another status."""

    def __init__(self, message: str, status: int = 400, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.status}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status)
