"""The tokens that a request may draw at each position, by its grammar and its `min_tokens`."""

from collections.abc import Collection, Sequence
from contextlib import suppress

import numpy as np

from jaxllm.base.errors import InvalidArgument
from jaxllm.engine.constraints.constraint import Constraint, allows, mask_of


class Masks:
    def __init__(
        self, constraint: Constraint | None, min_tokens: int, end_tokens: Collection[int], vocab_size: int
    ) -> None:
        self.constraint, self._min_tokens, self._end_tokens = constraint, min_tokens, end_tokens
        self._vocab_size = vocab_size
        self._ends: np.ndarray | None = None

    def at(self, generated: int) -> np.ndarray | None:
        """For the next token, which follows so many. None allows all."""
        return self._mask(self.constraint, generated)

    def along(self, generated: int, draft: Sequence[int]) -> list[np.ndarray | None]:
        """For the next token, and for the one after each of a draft's, up to the first that could not be drawn."""
        masks = [self.at(generated)]
        constraint = self.constraint and self.constraint.fork()
        with suppress(InvalidArgument):  # the answer may never go that way
            for token in draft:
                if constraint:
                    if token in self._end_tokens or not allows(constraint.mask(), token):
                        break
                    constraint.accept(token)
                    if constraint.complete:
                        break
                masks.append(self._mask(constraint, generated + len(masks)))
        return masks

    def _mask(self, constraint: Constraint | None, generated: int) -> np.ndarray | None:
        if self._ends is None:
            self._ends = mask_of([token for token in self._end_tokens if token < self._vocab_size], self._vocab_size)
        early = generated < self._min_tokens
        if constraint is None:
            return ~self._ends if early else None
        mask = constraint.mask()
        if early and (going_on := mask & ~self._ends).any():  # a stop token may be text of the grammar
            return going_on
        if constraint.accepting:
            mask = mask | self._ends
        if not mask.any():
            raise InvalidArgument("no token can continue this answer, and none may end it; leave out ignore_eos")
        return mask
