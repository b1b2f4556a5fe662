"""Divides workers among replicas. A replica keeps the workers that it has, so a change at one leaves the rest alone."""

from collections.abc import Callable, Sequence

from jaxllm.cluster.members import Assignment, Member

Group = list[Member]
Assign = Callable[[Sequence[Member]], Assignment | None]  # the best mesh of some workers, if they hold the model


def arrange(groups: Sequence[Group], workers: Sequence[Member], wanted: int | None, assign: Assign) -> list[Group]:
    """The next workers of each replica, in the order of `groups`, then those of new ones. A group may be empty.

    There are `wanted` replicas if so many fit. With None, there are as many as are ample.
    """
    arranged = [_seated([member for member in group if member in workers], assign) for group in groups]

    def good(group: Sequence[Member]) -> bool:
        if not (assignment := assign(group)) or wanted:
            return bool(assignment)
        accelerated = any(_accelerated(member) for other in arranged for member in other)
        return assignment.ample and accelerated <= _accelerated(assignment.members[0])  # CPUs would hold requests up

    def free() -> Group:
        """The strongest first."""
        found = [member for member in workers if not any(member in group for group in arranged)]
        return sorted(found, key=lambda m: (not _accelerated(m), -_memory(m), m.name))

    while sum(map(bool, arranged)) < (wanted or len(workers)):
        offered = free() + _surplus(arranged, good)
        new = next(filter(good, (offered[:count] for count in range(1, len(offered) + 1))), None)
        if not (new := _seated(new or ([] if any(arranged) else offered), assign)):
            break
        arranged = [[member for member in group if member not in new] for group in arranged]
        if [] not in arranged:
            arranged.append([])
        arranged[arranged.index([])] = new

    seated = sum(map(len, arranged))
    grown = {index: list(group) for index, group in enumerate(arranged) if group}
    for member in free() if grown else ():
        min(grown.values(), key=lambda group: (len(group), sum(map(_memory, group)))).append(member)
    for index, group in grown.items():
        before, after = assign(arranged[index]), assign(group)
        if before and after and after.cost < before.cost:
            arranged[index] = after.members
    grew = sum(map(len, arranged)) > seated
    return arrange(arranged, workers, wanted, assign) if grew else arranged  # a larger group may have more to spare


def _seated(group: Sequence[Member], assign: Assign) -> Group:
    return assignment.members if (assignment := assign(group)) else []


def _surplus(groups: Sequence[Group], good: Callable[[Sequence[Member]], bool]) -> Group:
    """The workers that replicas could do without, from the largest first."""
    left, surplus = [list(group) for group in groups], []
    while spare := [group for group in left if len(group) > 1 and good(group[:-1])]:
        surplus.append(max(spare, key=len).pop())
    return surplus


def _memory(member: Member) -> int:
    return sum(member.hardware.memories)


def _accelerated(member: Member) -> bool:
    return member.hardware.platform != "cpu"
