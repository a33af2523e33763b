from hypothesis import given, settings
from hypothesis import strategies as st

from slicewise_server.scheduling.continuous import Scheduler, Sequence
from slicewise_server.step import BLOCK_TOKENS


def advance(scheduler):
    step = scheduler.next_step()
    scheduler.done(step)
    for sequence, chunk in step.items():
        sequence.tokens += [len(sequence.tokens) % 3] * chunk.wants_logits
    return step


def test_a_long_prompt_holds_up_neither_a_stream_nor_a_short_prompt():
    scheduler, (stream, long, short) = Scheduler(1000, 8, 64), (Sequence([size] * size) for size in (1, 4000, 20))
    scheduler.waiting.append(stream)
    advance(scheduler)
    scheduler.waiting += [long, short]
    assert {each: len(chunk.tokens) for each, chunk in advance(scheduler).items()} == {stream: 1, long: 44, short: 20}


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 1), st.integers(1, 70), st.integers(1, 50)), max_size=12))
def test_in_a_small_cache_all_finish_and_each_reads_only_its_own_past(requests):
    scheduler, stored = Scheduler(8, 4, 8), {}
    ends = {Sequence([token] * length): length + more for token, length, more in requests}
    scheduler.waiting += ends
    while scheduler.waiting or scheduler.running:
        for sequence, chunk in advance(scheduler).items():
            for place in range(chunk.start + len(chunk.tokens)):
                slot, past = (
                    (chunk.blocks[place // BLOCK_TOKENS], place % BLOCK_TOKENS),
                    hash(tuple(sequence.tokens[: place + 1])),
                )
                stored |= {slot: past} if place >= chunk.start else {}
                assert stored[slot] == past
            if len(sequence.tokens) == ends[sequence]:
                scheduler.remove(sequence)
    assert (scheduler.waiting, scheduler.running, scheduler.blocks.free) == ([], [], 8)
