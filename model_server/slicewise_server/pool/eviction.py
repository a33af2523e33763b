"""This module chooses the member to evict. It is the policy known as Greedy-Dual-Size-Frequency, with decay."""

from collections.abc import Mapping

from slicewise_server.pool.member import Member

# A member that is in use keeps its place this many times as long as its load took, and at least for a moment. So with
# more busy members than fit, each gets its turn, and at least half of the time goes to answering.
_TURN_PER_LOAD = 1
_SHORTEST_TURN_SECONDS = 0.1


def choose_victim(sizes: Mapping[Member, int], now: float) -> Member | None:
    """`sizes` has the bytes that each candidate would free. Returns None if all are in use, and in their turn."""

    def value(member: Member) -> float:
        # 10 recent requests for a model of 100 MB that loads in 0.5 s save 0.05 s for each MB that it holds.
        return member.demand(now) * member.load_seconds / sizes[member]

    def has_had_its_turn(member: Member) -> bool:
        return now - member.opened_at > max(_TURN_PER_LOAD * member.load_seconds, _SHORTEST_TURN_SECONDS)

    idle = [member for member in sizes if not member.running]
    return min(idle or filter(has_had_its_turn, sizes), key=value, default=None)
