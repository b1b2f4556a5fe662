"""`jaxllm serve` on a runner that says what the prompt tells it to, a byte at a time, to stage any answer."""

import sys
from collections import deque
from types import SimpleNamespace

import numpy as np

from jaxllm.cli.main import main
from jaxllm.engine.constraints.constraint import allows
from jaxllm.engine.step import PAGE_SIZE, SAMPLE, Description, Limits
from jaxllm.runner.opening import open_tokenizer

FAIL = "\a"  # in its place, the logits are not finite
TEMPLATE = """\
{% if tools %}<tools>{{ tools | tojson }}</tools> Call them in <tool_call> tags.{% endif %}
{% for m in messages %}[{{ m.role }}]{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}
{{- m.content or "" }}
{%- for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
{%- if m.role == "tool" %} for {{ m.tool_call_id }}{% endif %}{% endfor %}
{%- if add_generation_prompt %}[assistant]{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""


def say(text):
    """For a user's message. The last of these counts."""
    return f"SAY:{text.encode().hex()}."


class Parrot:
    description = Description("1x1", "parrot", "cpu", None)

    def __init__(self, opened, serving):
        self.limits = Limits(pages=4096, max_context=4096, max_running=8, max_step_tokens=2048)
        self.memory = np.zeros((self.limits.pages, PAGE_SIZE), np.int32)
        self.steps, self.previous = deque(), None
        tokenizer = open_tokenizer(opened)
        self.end = tokenizer.eos_token_id
        self.spellings = [tokenizer.token_bytes(token) for token in range(opened.config.vocab_size)]

    def submit(self, step):
        self.steps.append(step)

    def collect(self):
        step, owners = self.steps.popleft(), []
        for table, start, stop in zip(step.page_tables, step.starts, step.starts[1:], strict=False):
            for token, position in zip(step.tokens[start:stop], step.positions[start:stop], strict=True):
                known = token if token >= 0 else self.previous["token"][-1 - token]
                self.memory[table[position // PAGE_SIZE], position % PAGE_SIZE] = known
                owners.append((table, position))
        self.previous = samples = np.zeros(len(step.rows), SAMPLE)
        for row, sample in zip(step.rows, samples, strict=True):
            table, position = owners[row["index"]]
            byte = self.next_byte(b"".join(self.spellings[t] for t in self.memory[table].ravel()[: position + 1]))
            wanted = [self.spellings.index(byte) if byte else self.end, *range(len(self.spellings))]
            sample["token"] = next(t for t in wanted if not row["mask"] or allows(step.masks[row["mask"] - 1], t))
            sample["logprob"] = np.nan if byte == FAIL.encode() else -1
        return samples

    def next_byte(self, context):
        script = (
            bytes.fromhex(context.rpartition(b"SAY:")[2].partition(b".")[0].decode()) if b"SAY:" in context else b""
        )
        said = context.rpartition(b"[assistant]")[2]
        if said.startswith(b"<think></think>"):
            said, script = said.removeprefix(b"<think></think>"), script.rpartition(b"</think>")[2]
        return script[len(said) : len(said) + 1]

    def close(self):
        pass


if __name__ == "__main__":
    sys.modules["jaxllm.runner.build"] = SimpleNamespace(build_runner=Parrot)
    main(["serve", *sys.argv[1:]])
