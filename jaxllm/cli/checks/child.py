"""The process that runs a part: it reads a task from each line of its input, and answers with a line."""

import faulthandler
import json
import logging
import logging.handlers
import os
import pkgutil
import resource
import sys
import traceback
from typing import Any

from jaxllm.cluster.launch import die_with_parent


def main() -> None:
    die_with_parent()  # or it would hold the card until its task ends
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints goes to the log
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable(all_threads=False)
    heard = logging.handlers.BufferingHandler(sys.maxsize)
    heard.setLevel(logging.WARNING)
    logging.root.handlers = [heard, logging.StreamHandler()]
    logging.captureWarnings(True)
    for line in sys.stdin:
        function, arguments, seconds = json.loads(line)
        faulthandler.dump_traceback_later(seconds, exit=True)
        row = _row(function, arguments)
        faulthandler.cancel_dump_traceback_later()
        warnings = list(dict.fromkeys(record.getMessage().strip()[:800] for record in heard.buffer))
        print(json.dumps(row | {"warnings": warnings[:20]}), file=answers, flush=True)


def _row(function: str, arguments: dict[str, Any]) -> dict[str, Any]:
    try:
        figures = dict(pkgutil.resolve_name(function)(**arguments))
    except Exception as error:  # compilers and drivers raise all kinds
        frames = "".join(traceback.format_tb(error.__traceback__, -6))
        return {"status": "failed", "detail": f"{type(error).__name__}: {error!s:.2000}\n{frames}".strip()}
    return {"status": figures.pop("status", "ok"), "detail": figures.pop("detail", ""), "figures": figures}


if __name__ == "__main__":
    main()
