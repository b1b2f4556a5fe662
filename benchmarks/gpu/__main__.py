"""Only the standard library is imported before the wheels that were sent along are in reach."""

import sys

from benchmarks.gpu import wheels

if sys.argv[1:2] == ["prepare"]:
    raise SystemExit(wheels.main(sys.argv[2:]))
with wheels.in_reach():
    try:
        from benchmarks.gpu.run import main
    except ModuleNotFoundError as error:
        raise SystemExit(
            f"{error}; install jaxllm, or send along what `python -m benchmarks.gpu prepare` gathers"
        ) from None
    try:
        raise SystemExit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        raise SystemExit("Interrupted. The rows that ended are kept; run it again to go on.") from None
