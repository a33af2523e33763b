from hypothesis import given, settings
from hypothesis import strategies as st

from slicewise_server.scheduling.continuous import Scheduler, Sequence
from slicewise_server.step import BLOCK_TOKENS


def advance(scheduler):
    step = scheduler.next_step()
    for sequence in scheduler.launched(step):
        sequence.resolve(0)
    return step


def test_a_long_prompt_holds_up_neither_a_stream_nor_a_short_prompt():
    scheduler = Scheduler(1000, 8, 64)
    stream, long, short = (Sequence([size] * size, 10) for size in (1, 4000, 20))
    scheduler.waiting.append(stream)
    advance(scheduler)
    scheduler.waiting += [long, short]
    assert {each: len(chunk.tokens) for each, chunk in advance(scheduler).items()} == {stream: 1, long: 44, short: 20}


def test_chunks_keep_their_size_deep_into_a_long_context():
    scheduler = Scheduler(2**13 + 1, 8, 1024)
    scheduler.waiting.append(sequence := Sequence([1] * 2**17, 1))
    assert [len(advance(scheduler)[sequence].tokens) for _ in range(32)] == [4096] * 32


@settings(derandomize=True, deadline=None, max_examples=80)
@given(st.lists(st.tuples(st.integers(0, 1), st.integers(1, 70), st.integers(1, 50)), max_size=12), st.booleans())
def test_in_a_small_cache_all_finish_and_each_reads_only_its_own_past(requests, plans_ahead):
    scheduler = Scheduler(8, 4, 8)
    truth = {
        Sequence([token] * length, more): [token] * length + [place % 3 for place in range(length, length + more)]
        for token, length, more in requests
    }
    scheduler.waiting += truth
    cache = {}
    unresolved = []
    while scheduler.waiting or scheduler.running:
        step = scheduler.next_step()
        drawn = [truth[sequence][sequence.known] for sequence in unresolved]
        for sequence, chunk in step.items():
            end = chunk.start + len(chunk.tokens)
            assert [drawn[each] if each < 0 else each for each in chunk.tokens] == truth[sequence][chunk.start : end]
            for place in range(end):
                slot = chunk.blocks[place // BLOCK_TOKENS], place % BLOCK_TOKENS
                if place >= chunk.start:
                    cache[slot] = truth[sequence][: place + 1]
                assert cache[slot] == truth[sequence][: place + 1]
        finished = scheduler.launched(step)
        if plans_ahead:
            finished, unresolved = unresolved, finished
        for sequence in finished:
            sequence.resolve(truth[sequence][sequence.known])
            if sequence.known == sequence.max_length:
                scheduler.remove(sequence)
    assert {sequence: list(sequence.tokens) for sequence in truth} == truth
    assert scheduler.blocks.free == 8
