"""What is kept of a call that has ended: nothing of its text, nor of its error's message, which may quote that."""

import json
import logging
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxllm.api.rpc.outcomes import REQUEST_ID_KEY
from jaxllm.base.errors import JaxllmError
from jaxllm.engine.outputs import Timing, Usage

log = logging.getLogger(__name__)

_LOGGED_ID_CHARS = 200


@dataclass
class HttpCall:
    """A request over HTTP has its id from the start, so that an error which comes before any call has one too."""

    verb: str
    scheme: str
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    answering: bool = False  # a 200 has been sent, whatever follows


@dataclass(frozen=True)
class Record:
    id: str
    method: str  # an RPC's name, a route, or "other"
    headers: Mapping[str, str]
    http: HttpCall | None
    failure: type[JaxllmError] | None
    began: float  # by time.monotonic
    seconds: float = 0.0
    finished: Sequence[tuple[Usage, Timing]] = ()

    @property
    def outcome(self) -> str:
        """The code of the error's class, so that the labels of the metrics stay few and fixed."""
        return self.failure.code if self.failure else "ok"

    @property
    def caller_id(self) -> str:
        return self.headers.get(REQUEST_ID_KEY, "")[:_LOGGED_ID_CHARS]

    @property
    def first_token(self) -> float:
        return min(timing.first_token for _, timing in self.finished)

    def tokens(self, kind: str) -> int:
        return sum(getattr(usage, kind) for usage, _ in self.finished)

    def log(self, trace: Mapping[str, str]) -> None:
        """Only a JSON log has the fields, and `trace` among them."""
        fields: dict[str, Any] = {"method": self.method, "outcome": self.outcome, "seconds": round(self.seconds, 3)}
        if self.finished:
            fields["first_token"] = round(self.first_token, 3)
            fields |= {kind: self.tokens(kind) for kind in ("prompt_tokens", "cached_tokens", "completion_tokens")}
        line = f"request={self.id}"
        for name, value in fields.items():
            line += f" {name}={value:.3f}" if isinstance(value, float) else f" {name}={value}"
        if self.caller_id:
            line += f" caller_request={json.dumps(self.caller_id)}"
            fields["caller_request_id"] = self.caller_id
        log.info("%s", line, extra={"fields": {"request_id": self.id, **fields, **trace}})
