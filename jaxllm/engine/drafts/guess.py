"""A draft with its chances, and the record of hits and misses that those come from."""

from dataclasses import dataclass, field

_MEMORY = 12  # about how many of the latest outcomes a chance reflects


@dataclass
class Guess:
    tokens: list[int] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)  # that a token is right, and all before it too

    @property
    def chance(self) -> float:
        """That the whole of it is right."""
        return self.chances[-1] if self.chances else 1.0

    def add(self, token: int, chance: float) -> None:
        """`chance` is the token's own, given that those before it are right."""
        self.chances.append(self.chance * chance)
        self.tokens.append(token)


class HitRates(list[float]):
    """How often one request's guesses were right, for each grade of how sure the guesser was."""

    def record(self, grade: int, right: bool) -> None:
        self[grade] += (right - self[grade]) / _MEMORY
