"""Requests of several kinds, for a model to answer freely. The code and the texts in them come with Python."""

import colorsys
import fnmatch
import inspect
import textwrap
from pydoc_data.topics import topics


def _code(function: object, change: str) -> str:
    return f"{change} Reply with the whole function.\n\n```python\n{inspect.getsource(function)}```"


def _passage(topic: str, paragraph: int) -> str:
    """A paragraph of the language reference, and more up to 80 words, each on one line."""
    text = ""
    for part in topics[topic].split("\n\n")[paragraph:]:
        if len(text.split()) < 80:
            text += " ".join(part.split()) + "\n\n"
    return text.strip()


def _text(topic: str, paragraph: int, word: str, mistake: str) -> str:
    passage = _passage(topic, paragraph).replace(word, mistake)
    return f"Correct the spelling mistakes in this text. Reply with the whole corrected text.\n\n{passage}"


KINDS = {
    "edit code": [
        _code(colorsys.rgb_to_hsv, "Rename maxc to largest and minc to smallest."),
        _code(textwrap.indent, "Add type hints."),
        _code(fnmatch.filter, "Rename pat to pattern."),
    ],
    "edit text": [
        _text("objects", 1, "represented", "reprezented"),
        _text("exceptions", 1, "exceptional", "exeptional"),
        _text("debugger", 3, "debugger", "debuger"),
    ],
    "write code": [
        "Write a Python function that merges two sorted lists into one sorted list.",
        "Write a Python class for a bank account, with deposit, withdraw and a balance that cannot go below zero.",
        "Write a JavaScript function that counts how often each word occurs in a string.",
    ],
    "chat": [
        "Why is the sky blue, and why are sunsets red?",
        "I have a job interview tomorrow and I am nervous. What can I do tonight?",
        "What are the advantages and disadvantages of living in a big city?",
        "How do vaccines work?",
        "Plan a weekend in Lisbon for two people who like food and walking.",
        "What caused the fall of the Roman Empire?",
        "How do I keep a basil plant alive indoors?",
        "Explain inflation to a teenager.",
        "Tell me a short story about a lighthouse keeper.",
        "What should I think about before adopting a dog?",
        "How does a bicycle stay upright?",
        "Give me advice on learning to play the piano as an adult.",
        "What is the difference between weather and climate?",
        "How can I sleep better?",
        "Why do cats purr?",
        "Describe how bread rises.",
    ],
}
