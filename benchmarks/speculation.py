"""What speculation gains on prompts that the model answers freely: python -m benchmarks.speculation [PART]...

widths   the time of a step of a few tokens, over that of one
kinds    one stream, by the kind of request, with lookups and with a draft model
streams  16 chats at once, with lookups
delay    two processes with a core each and 1 ms of delay each way (needs root)
"""

import argparse
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import jaxllm
from benchmarks.models import FORMATS, MODELS, load, model_folder, stored
from benchmarks.network import namespaces
from benchmarks.pairs import Ratio, in_turn, rate
from benchmarks.processes import Answers, answer, processes
from benchmarks.prompts import KINDS

PARTS = ("widths", "kinds", "streams", "delay")
WIDTHS = (1, 2, 4, 6, 8, 16)
STREAMS, STREAM_TOKENS = 16, 64
SMALL = {"prefix_cache": False, "kv_cache_tokens": 4096}


def ways(arguments: argparse.Namespace, names: Sequence[str] = ()) -> dict[str, dict]:
    drafting = {"speculate": True, "draft_model": str(model_folder(arguments.draft))}
    known = {"plain": {"speculate": False}, "lookups": {"speculate": True}, "draft": drafting}
    return {name: known[name] | SMALL for name in ("plain", *(names or arguments.ways))}


def widths(arguments: argparse.Namespace, format: str) -> None:
    """Scoring a prompt gives each of its tokens a row of logits, as checking a draft does."""
    with load(arguments.model, format, **SMALL) as llm:
        llm._runner.compile_all()
        step = partial(llm.generate, max_tokens=1, temperature=0, echo=True, logprobs=0)
        found = in_turn({width: rate(partial(step, list(range(9, 9 + width))), 1) for width in WIDTHS}, 21)
    ratios = {width: Ratio.of(found[1], found[width]) for width in WIDTHS[1:]}
    print(f"  1: {1000 / ratios[2].first:.0f} ms; " + "; ".join(f"{width}: {ratio}" for width, ratio in ratios.items()))


def compare(
    title: str, sides: Mapping[str, Callable[..., Answers]], rounds: Sequence[list[str]], **options: object
) -> None:
    """Each round has its own prompts, which every side answers."""

    def turns(side: Callable[..., Answers]) -> Iterator[Answers]:
        return (side(prompts, options | {"seed": seed}) for seed, prompts in enumerate(rounds))

    found = in_turn({name: turns(side).__next__ for name, side in sides.items()}, len(rounds))
    plain = found.pop("plain")
    for name, answers in found.items():
        gain = Ratio.of(*([one.rate for one in side] for side in (answers, plain)))
        drafted, accepted = (sum(getattr(one, count) for one in answers) for count in ("drafted", "accepted"))
        same = all(ours.token_ids == theirs.token_ids for ours, theirs in zip(answers, plain, strict=True))
        outcome = f"{accepted} of {drafted} drafted tokens accepted; {'the same text' if same else 'ANOTHER TEXT'}"
        print(f"  {title}, {name}: {gain} of {gain.second:.1f} tokens/s; {outcome}")


def one_stream(arguments: argparse.Namespace, sides: Mapping[str, Callable[..., Answers]]) -> None:
    for kind in arguments.kinds:
        rounds = [[prompt] for prompt in KINDS[kind][: arguments.rounds]]
        compare(kind, sides, rounds, max_tokens=arguments.tokens, temperature=arguments.temperature)


def on_one_host(part: str, arguments: argparse.Namespace, format: str) -> None:
    with ExitStack() as stack:
        sides = {}
        for name, options in ways(arguments, ["lookups"] if part == "streams" else ()).items():
            llm: jaxllm.LLM = stack.enter_context(load(arguments.model, format, **options))
            llm._runner.compile_all()
            sides[name] = partial(answer, llm)
        if part == "kinds":
            return one_stream(arguments, sides)
        rounds = [KINDS["chat"][:STREAMS]] * arguments.rounds
        compare(f"{STREAMS} chats", sides, rounds, max_tokens=STREAM_TOKENS, temperature=arguments.temperature)


def delay(arguments: argparse.Namespace, model: Path) -> None:
    with namespaces(2, delay_ms=1) as hosts, processes(2, hosts) as ask:

        def side(name: str, prompts: list[str], options: dict) -> Answers:
            return Answers(*ask("answer", name, prompts, options)[0])

        for name, options in (named := ways(arguments)).items():
            ask("load", name, model, options | {"mesh": arguments.mesh})
            ask("compile", name)
        one_stream(arguments, {name: partial(side, name) for name in named})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", default=PARTS)
    parser.add_argument("--model", choices=MODELS, default="1.7b")
    parser.add_argument("--draft", choices=MODELS, default="135m")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=["int8"])
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--ways", nargs="+", choices=("lookups", "draft"), default=["lookups", "draft"])
    parser.add_argument("--mesh", default="1x2", help="for the part with delay")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}")
    sys.stdout.reconfigure(line_buffering=True)
    for part in arguments.parts:
        for format in arguments.formats:
            print(f"{part}: {MODELS[arguments.model]} in {format}")
            if part == "widths":
                widths(arguments, format)
            elif part != "delay":
                on_one_host(part, arguments, format)
            elif os.geteuid():
                print("  Left out, since it needs root.")
            else:
                delay(arguments, stored(arguments.model, format))


if __name__ == "__main__":
    main()
