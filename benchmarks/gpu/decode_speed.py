"""Measures a language model's decoding through HTTP, as a share of what the card's bandwidth allows."""

import sys

from benchmarks.gpu import catalog, load, window
from benchmarks.gpu.options import Card, Options
from benchmarks.gpu.results import Outcome, against_target, report
from benchmarks.gpu.served import Profile, describe, served
from benchmarks.gpu.server import Server

TARGET = 0.6
_BLOCK_TOKENS = 16
_WARM_UP_TOKENS = 8
_WINDOW_TOKENS = 192


def limit_tokens_per_second(model: catalog.Model, bytes_per_second: float, streams: int, context: float) -> float:
    """A step makes a token for each stream. It reads the weights once, and each stream's keys and values.

    For the 8B at 32 streams of 1,000 tokens that is 15.0 + 4.2 GB, so 3 TB/s allows 156 steps or 5,000 tokens a second.
    """
    step_bytes = catalog.bytes_read_per_step(model) + streams * context * catalog.kv_bytes_per_token(model)
    return streams * bytes_per_second / step_bytes


def measure(server: Server, model: catalog.Model, options: Options, streams: int, context: int) -> None:
    name = f"decode, {streams} at once"
    cache_tokens = int(server.metrics()["kv_cache_blocks:total"]) * _BLOCK_TOKENS
    if cache_tokens < streams * (context + _WINDOW_TOKENS):
        report(options, name, Outcome.SKIPPED, f"the KV cache holds only {cache_tokens:,} tokens")
        return
    profile = Profile(server)
    # The first stream goes on decoding while the others' prompts are read, which takes about a step for each.
    tokens = _WINDOW_TOKENS + streams
    done = load.generate(server.url, streams, context, tokens, model.config["vocab_size"], seed=streams)
    if done.errors:
        report(options, name, Outcome.FAILED, f"{len(done.errors)} streams failed, as with {done.errors[0]}")
        return
    figures = profile.figures() | {"client_busy": done.client_busy}
    steady = window.steady([trace.times for trace in done.traces], _WARM_UP_TOKENS)
    if steady is None:
        report(options, name, Outcome.FAILED, f"the streams never all decoded at once; {describe(figures)}")
        return
    mean_context = context + steady.mean_position
    limit = limit_tokens_per_second(model, Card.read(options).bytes_per_second, streams, mean_context)
    share = steady.per_second / limit
    outcome = against_target(options, share, TARGET)
    detail = (
        f"{steady.per_second:,.0f} tokens/s, {share:.0%} of the limit (target {TARGET:.0%}); "
        f"{1000 * streams / steady.per_second:.1f} ms a step at a context of {mean_context:,.0f}"
    )
    if outcome is Outcome.MISSED:
        detail += f"; with prefill: {describe(figures)}"
    figures |= {"tokens_per_second": steady.per_second, "limit": limit, "share": share, "context": mean_context}
    report(options, name, outcome, detail, **figures)


def main(name: str, options: Options) -> None:
    model = catalog.model(name, options)
    if reason := catalog.obstacle(model, options):
        report(options, "decode", Outcome.SKIPPED, reason)
        return
    with served(model, options) as server:
        for streams in (1, 8) if options.is_rehearsal else (1, 32, 256):
            measure(server, model, options, streams, context=20 if options.is_rehearsal else 1000)


if __name__ == "__main__":
    main(sys.argv[1], Options.inherited())
