"""With default settings: decode and start-up beside transformers, the cost of sampling, and peak memory."""

import json
import subprocess
import sys
from functools import partial

import jaxllm
from benchmarks.models import load, model_folder
from benchmarks.pairs import Ratio, alternate, rate

PROMPT = "Once upon a time"
_FIRST_TOKEN = {
    "jaxllm": "import jaxllm; print(jaxllm.generate(prompt, model=model, max_tokens=1, temperature=0).text)",
    "transformers": """
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer, network = AutoTokenizer.from_pretrained(model), AutoModelForCausalLM.from_pretrained(model)
ids = network.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=1, do_sample=False)
print(tokenizer.decode(ids[0, -1]))""",
}
# The prompts fill the whole KV pool, so that all of it is resident.
_PEAK_MEMORY = """
import json, resource
import jaxllm
from benchmarks.models import model_folder, weight_bytes
with jaxllm.LLM(model_folder(model), quantize=None if format == "bfloat16" else format, kv_cache_tokens=512) as llm:
    llm.generate([list(range(first, first + 240)) for first in (3, 4)], max_tokens=16, ignore_eos=True)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(json.dumps({"peak": peak, "weights": weight_bytes(llm), "pool": llm._runner._state.cache.nbytes}))"""


def compare_decode(model: str, pairs: int, tokens: int = 24) -> Ratio:
    """One stream's rate over that of transformers, in whichever of its default and float32 is faster here."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = model_folder(model)
    inputs = AutoTokenizer.from_pretrained(folder)(PROMPT, return_tensors="pt")
    settings = {"max_new_tokens": tokens, "min_new_tokens": tokens, "do_sample": False}
    networks = [AutoModelForCausalLM.from_pretrained(folder, dtype=dtype) for dtype in ("auto", "float32")]
    trials = [rate(partial(network.generate, **inputs, **settings), tokens) for network in networks]
    theirs = max(trials, key=lambda trial: max(trial(), trial()))
    with load(model, "bfloat16", prefix_cache=False) as llm:
        return alternate(_decoding(llm, tokens, temperature=0), theirs, pairs)


def compare_sampling(model: str, pairs: int, tokens: int = 32) -> Ratio:
    """The rate of greedy decoding over that with top_p=0.9. It uses int4, where sampling weighs the most."""
    with load(model, "int4", prefix_cache=False) as llm:
        return alternate(_decoding(llm, tokens, temperature=0), _decoding(llm, tokens, top_p=0.9), pairs)


def compare_start(model: str, pairs: int) -> Ratio:
    """Whole one-token scripts per second, over those of transformers."""
    folder = str(model_folder(model))
    scripts = [partial(_run, code, model=folder, prompt=PROMPT) for code in _FIRST_TOKEN.values()]
    for script in scripts:
        script()
    return alternate(*(rate(script, 1) for script in scripts), pairs)


def peak_memory(model: str, format: str) -> dict[str, int]:
    """Of a new process that loads the model and generates: its peak, its weights and its KV pool, in bytes."""
    return json.loads(_run(_PEAK_MEMORY, model=model, format=format))


def _decoding(llm: jaxllm.LLM, tokens: int, **sampling: float):
    work = partial(llm.generate, PROMPT, max_tokens=tokens, ignore_eos=True, **sampling)
    work()
    return rate(work, tokens)


def _run(code: str, **variables: str) -> str:
    command = [sys.executable, "-c", f"import sys; {', '.join(variables)} = sys.argv[1:]\n{code}", *variables.values()]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(result.stderr)
    return result.stdout
