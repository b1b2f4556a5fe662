import random

import pytest

from jaxllm.text.stream import TextStream


def pieces(tokenizer, prompt, ids, stop=()):
    stream = TextStream(tokenizer, prompt, stop)
    return [*map(stream.push, ids), stream.finish()], stream.stopped


@pytest.mark.parametrize("name", ["sentencepiece", "unigram", "llama 2", "bytes"])
def test_any_split_of_a_text_joins_up(load, texts, name):
    """Also where the prompt ends inside a character, or is only BOS."""
    tokenizer, rng = load(name), random.Random(0)
    for text in texts:
        ids = tokenizer.encode(text)
        cut = rng.randint(0, len(ids))
        before = tokenizer.decode(ids[:cut], skip_special_tokens=True).rstrip("\ufffd")
        after = "".join(pieces(tokenizer, ids[:cut], ids[cut:])[0])
        assert before + after == tokenizer.decode(ids, skip_special_tokens=True)
        assert "\ufffd" not in after


def test_the_space_between_prompt_and_completion(load):
    tokenizer = load("sentencepiece")
    hello, both = tokenizer.encode("Hello"), tokenizer.encode("Hello world")
    assert "".join(pieces(tokenizer, hello, both[len(hello) :])[0]) == " world"
    assert "".join(pieces(tokenizer, both[:1], both[1:])[0]) == "Hello world"


def test_random_ids_decode_as_in_transformers(load, oracle):
    """Broken characters, special tokens and ids that the tokenizer lacks."""
    ours, theirs, rng = load("bytes"), oracle(), random.Random(0)
    for _ in range(300):
        ids = rng.choices(range(len(theirs) + 20), k=12)
        assert "".join(pieces(ours, [0], ids)[0]) == theirs.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("name", ["sentencepiece", "bytes"])
@pytest.mark.parametrize(
    ("text", "stop", "expected"),
    [
        ("ABCDEFGHIJ", ["DEF"], "ABC"),
        ("ABCDEFGHIJ", ["HI", "B"], "A"),
        ("ABCDE", ["DEF"], "ABCDE"),
        ("aaab", ["aab"], "a"),
        ("你好😀!", ["😀"], "你好"),
        ("Hello world</s>fox", ["</s>", "world!"], "Hello world"),
    ],
)
def test_stop_strings(load, name, text, stop, expected):
    tokenizer = load(name)
    out, stopped = pieces(tokenizer, [], tokenizer.encode(text), stop)
    assert ("".join(out), stopped) == (expected, next((one for one in stop if text.startswith(expected + one)), None))


@pytest.mark.parametrize("name", ["sentencepiece", "bytes"])
def test_stops_hold_back_no_more_and_no_less_than_they_must(load, name):
    tokenizer, rng = load(name), random.Random(0)
    alphabet = ["a", "the", " ", "e", "th", "😀"]
    for _ in range(400):
        stops = ["".join(rng.choices(alphabet, k=rng.randint(1, 4))) for _ in range(rng.randint(1, 3))]
        ids = tokenizer.encode("".join(rng.choices(alphabet, k=15)), add_special_tokens=False)
        stream, emitted = TextStream(tokenizer, [], stops), ""
        for count, token_id in enumerate(ids, 1):
            emitted += stream.push(token_id)
            text = tokenizer.decode(ids[:count]).rstrip("\ufffd")
            assert bool(stream.stopped) == any(stop in text for stop in stops)
            if stream.stopped:
                first = min(text.index(stop) + len(stop) for stop in stops if stop in text)
                text = text[: min(first - len(stop) for stop in stops if text[:first].endswith(stop))]
                break
            held = min(i for i in range(len(text) + 1) if any(stop.startswith(text[i:]) for stop in stops))
            assert emitted == text[:held]
        assert emitted + stream.finish() == text


def test_a_stop_string_does_not_reach_into_the_prompt(load):
    tokenizer = load("bytes")
    out, stopped = pieces(tokenizer, tokenizer.encode("ABC"), tokenizer.encode("DEF"), ["CD"])
    assert ("".join(out), stopped) == ("DEF", None)
