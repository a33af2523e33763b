"""Checks the server with 10 GB of the card, as on a slice. This process holds the rest."""

from collections.abc import Callable

from benchmarks.gpu import catalog, load, payloads
from benchmarks.gpu.options import Options
from benchmarks.gpu.results import Outcome, report
from benchmarks.gpu.served import served
from benchmarks.gpu.server import Server, ServerExitedError

CAP_BYTES = 10 * 10**9
_REFUSAL = "does not fit in the GPU's memory"


def hold_all_but_the_cap() -> object:
    import torch

    free, _ = torch.cuda.mem_get_info()
    return torch.empty(max(0, free - CAP_BYTES), dtype=torch.uint8, device="cuda")


def load_language_model(server: Server, model: catalog.Model, options: Options) -> load.Load:
    """The 1B's keys and values for these streams take 8.9 GB, so some must wait or be computed again."""
    streams = 8 if options.is_rehearsal else 256
    context = 20 if options.is_rehearsal else 1000
    return load.generate(server.url, streams, context, tokens=64, vocabulary=model.config["vocab_size"], seed=0)


def load_encoder(server: Server, model: catalog.Model, options: Options) -> load.Load:
    longest = payloads.texts(model, payloads.batch_rows(options), tokens=512)
    return load.infer(server.url, longest, seconds=0.3 if options.is_rehearsal else 3)


def check_serves(name: str, apply: Callable[[Server, catalog.Model, Options], load.Load], options: Options) -> None:
    model = catalog.model(name, options)
    check = f"{name} under load"
    try:
        with served(model, options) as server:
            errors = apply(server, model, options).errors
            if errors:
                report(options, check, Outcome.FAILED, f"{len(errors)} requests failed, as with {errors[0]}")
                return
            metrics = server.metrics()
    except ServerExitedError as error:
        report(options, check, Outcome.FAILED, f"the server did not start: {error}")
        return
    detail = f"no request failed; {metrics['out_of_memory_total']:.0f} batches ran out of memory and were run again"
    report(options, check, Outcome.OK, detail)


def check_refuses(model: catalog.Model, options: Options) -> None:
    check = f"{model.name} is refused"
    if reason := "the CPU has no cap" if options.is_rehearsal else catalog.obstacle(model, options):
        report(options, check, Outcome.SKIPPED, reason)
        return
    try:
        with served(model, options):
            report(options, check, Outcome.FAILED, "the server started")
    except ServerExitedError as error:
        report(options, check, Outcome.OK if _REFUSAL in str(error) else Outcome.FAILED, str(error))


def main(options: Options) -> None:
    # Weights are made on the card, so they are written before its memory is taken.
    for name in ("llama-1b", "bert-large", "llama-8b"):
        model = catalog.model(name, options)
        if not catalog.obstacle(model, options):
            catalog.ensure_written(model, options)
    held = None if options.is_rehearsal else hold_all_but_the_cap()
    check_serves("llama-1b", load_language_model, options)
    check_serves("bert-large", load_encoder, options)
    check_refuses(catalog.model("llama-8b", options), options)
    del held


if __name__ == "__main__":
    main(Options.inherited())
