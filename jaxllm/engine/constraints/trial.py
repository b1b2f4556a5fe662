"""A script that compiles the grammar on its standard input, and writes it back in Lark's notation.

llguidance follows a grammar's references by recursion, and cannot be interrupted. A long chain of them would overflow
the stack and end the server. So a grammar is tried here first, with a smaller stack than it will have there.
"""

import contextlib
import resource
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import gbnf_to_lark

STACK_BYTES = 2**21
MEMORY_BYTES = 2**30
INVALID = 3  # the exit status, with the reason as the output


def main() -> int:
    for limit, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, MEMORY_BYTES)):
        with contextlib.suppress(ValueError, OSError):  # it is lower already
            resource.setrlimit(limit, (most, most))
    text = sys.stdin.buffer.read().decode()
    try:
        text = gbnf_to_lark(text) if "--gbnf" in sys.argv else text
    except Exception as error:  # it raises no narrower type
        problem = str(error)
    else:
        threading.stack_size(STACK_BYTES)
        failed, messages = ThreadPoolExecutor(1).submit(LLMatcher.validate_grammar_with_warnings, text).result()
        problem = messages[0] if failed else ""
    sys.stdout.buffer.write((problem or text).encode(errors="replace"))
    return INVALID if problem else 0


if __name__ == "__main__":
    sys.exit(main())
