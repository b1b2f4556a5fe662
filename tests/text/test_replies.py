"""What a reply says of itself is true, for random tokens of every kind of vocabulary, whole and streamed."""

import json
import random
from types import SimpleNamespace

import numpy as np
import pytest

from jaxllm.engine.intake import Intake
from jaxllm.engine.outputs import join_chunks, merge_chunks
from jaxllm.engine.step import SAMPLE
from jaxllm.serve.dialects.dialect import Answering, read_request
from jaxllm.serve.dialects.openai_request import ChatBody, CompletionBody

LAYOUTS = ["bytes", "opt", "qwen", "sentencepiece", "sentencepiece legacy", "llama 2", "unigram", "normalizing"]


def random_request(rng, tokenizer, texts, chat):
    """A body, and the tokens that the model will write."""
    vocab = tokenizer._backend.get_vocab_size()
    script = tokenizer.encode(rng.choice(texts)[:40], add_special_tokens=False)
    for _ in range(rng.randint(0, 4)):
        stray = rng.choice([rng.randrange(vocab + 2), rng.choice(sorted(tokenizer.special_ids))])
        script.insert(rng.randint(0, len(script)), stray)
    script = script or [vocab - 1]
    written, prompt = (
        tokenizer.decode(script, skip_special_tokens=True),
        "a" * rng.randint(0, 1) + rng.choice(texts)[:40],
    )
    body = {"max_tokens": rng.randint(0, len(script)), "ignore_eos": rng.random() < 0.7, "return_token_ids": True}
    if rng.random() < 0.5:
        body["stop"] = [
            written[(at := rng.randint(0, len(written))) : at + rng.randint(1, 4)] + rng.choice(["", "~"]) or "~"
        ]
    if rng.random() < 0.2:
        body["stop_token_ids"] = [rng.choice(script)]
    if chat:
        return body | {"messages": [{"role": "user", "content": prompt}], "logprobs": True, "top_logprobs": 1}, script
    ids = tokenizer.encode(prompt + "a")
    prompt = ids[: rng.randint(1, len(ids))] if rng.random() < 0.5 or not prompt.strip() else prompt
    return body | {"prompt": prompt, "echo": rng.random() < 0.6, "logprobs": 1}, script


def play(generation, script):
    chunks, length = [], generation.prompt_length
    generation.sink = chunks.append
    scored = generation.prompt_length - 1 if generation.sampling.echo else 0
    if generation.max_length == length:
        generation.receive(0, max(length - 1, 1), np.zeros(scored, SAMPLE))
    for index, token in enumerate(script):
        if not generation.done:
            samples = np.zeros(1 + scored * (not index), SAMPLE)
            samples["token"], samples["logprob"], samples["top_ids"] = token, -1.0 - index, 7
            generation.receive(0, len(generation.tokens), samples)
    return chunks


def answers(values, script, intake, rng):
    """The reply, and the stream's choices joined."""
    kind = ChatBody if "messages" in values else CompletionBody
    body, generations, _ = read_request(json.dumps(values).encode(), kind, "m", intake)
    chunks = play(generations[0], script)
    answering = Answering("", "m", generations, intake.tokenizer)
    whole = json.loads(body.reply(answering).whole([join_chunks(chunks)]))
    reply, streamed = body.model_copy(update={"stream": True}).reply(answering), {}
    while chunks:
        piled, chunks = chunks[: (count := rng.randint(1, 3))], chunks[count:]
        (choice,) = json.loads(reply.event(0, merge_chunks(piled))[6:])["choices"]
        streamed["text"] = streamed.get("text", "") + choice.get("delta", {}).get("content", choice.get("text"))
        for name, part in choice["logprobs"].items():
            streamed.setdefault(name, []).extend(part)
    return whole, streamed, generations[0]


@pytest.mark.parametrize("chat", [False, True], ids=["text", "chat"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_reply_agrees_with_its_text(load, texts, layout, chat):
    tokenizer, rng = load(layout, chat_template="[{{ messages[0].content }}]"), random.Random(layout)
    vocab = tokenizer._backend.get_vocab_size() + 2
    config = SimpleNamespace(vocab_size=vocab, num_hidden_layers=1, eos_token_ids=(tokenizer.eos_token_id or 2,))
    for _ in range(300):
        values, script = random_request(rng, tokenizer, texts, chat)
        whole, streamed, generation = answers(values, script, Intake(config, tokenizer, 999), rng)
        (choice,), prompt = whole["choices"], generation.tokens[: generation.prompt_length]
        text, ids = choice["message"]["content"] if chat else choice["text"], choice["token_ids"]
        assert streamed == {"text": text, **choice["logprobs"]}, values
        counts = [whole["usage"][f"{name}_tokens"] for name in ("prompt", "completion", "total")]
        assert counts == [len(prompt), len(ids), len(prompt) + len(ids)] and ids == script[: len(ids)]

        ended = bool(ids) and ids[-1] in generation.end_tokens
        new, stops = text.removeprefix(generation.echo), values.get("stop", [])
        assert not any(stop in new for stop in stops), values
        if choice["finish_reason"] == "length":
            assert len(ids) == values["max_tokens"] and not ended
        elif not ended:
            assert stops[0] in tokenizer.decode(prompt + ids, skip_special_tokens=True), values
        if chat:
            entries = choice["logprobs"]["content"]
            assert [entry["logprob"] for entry in entries] == [-1.0 - index for index in range(len(ids))]
            assert b"".join(bytes(entry["bytes"]) for entry in entries).decode(errors="replace") == text, values
            continue
        if values["echo"] and isinstance(values["prompt"], str):
            assert text.startswith(values["prompt"])
        elif values["echo"] and choice["finish_reason"] == "length" and not tokenizer.special_ids & {*ids}:
            whole_text = tokenizer.decode(prompt + ids)
            assert text.replace(" ", "") == whole_text.replace(" ", ""), values  # SentencePiece drops a first space
        check_offsets(choice["logprobs"], text, prompt * values["echo"], ids, tokenizer, ended, layout, values)


def check_offsets(logprobs, text, prompt, ids, tokenizer, ended, layout, values):
    offsets, tokens = logprobs["text_offset"], logprobs["tokens"]
    assert len(offsets) == len(tokens) == len(logprobs["token_logprobs"]) == len(prompt) + len(ids)
    assert offsets == sorted(offsets) and all(0 <= offset <= len(text) for offset in offsets), values
    normalizes = layout in ("qwen", "normalizing") and isinstance(values["prompt"], str)
    ends = [*offsets[1:], len(text)][: len(offsets)]
    for index, (token, spelled, start, stop) in enumerate(zip(prompt + ids, tokens, offsets, ends, strict=True)):
        if top := logprobs["top_logprobs"][index]:
            assert top[spelled] == logprobs["token_logprobs"][index]
        silent = token in tokenizer.special_ids or (ended and index == len(tokens) - 1)
        if normalizes and index < len(prompt):
            continue  # the token stands for other characters than it spells
        if spelled.startswith("bytes:"):
            held, first = text[start : start + 1], bytes.fromhex(spelled[8:10])
            assert silent or held in ("", "\ufffd") or first in held.encode(), (values, index)
        elif not (silent or spelled.startswith("token_id:")):
            cut_short = spelled.startswith(text[start:])
            assert cut_short or text[start:stop].rstrip("\ufffd") == spelled.rstrip("\ufffd"), (values, index)
