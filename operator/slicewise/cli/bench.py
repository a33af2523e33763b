"""`slicewise bench`."""

import asyncio
import json
import random
import resource
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from slicewise.cli import options

if TYPE_CHECKING:
    from slicewise.api.schema import Json
    from slicewise.bench.trial import Trial

_PLAN = "Capacity plan"


def bench(
    url: Annotated[str, typer.Argument(help="A server, a model's /v2/models/NAME, or any route that takes JSON.")],
    model: Annotated[str | None, typer.Option(help="By default, the server's only model.")] = None,
    body: Annotated[str | None, typer.Option(help="A file of requests in JSON or JSON Lines, sent in turn.")] = None,
    header: Annotated[list[str] | None, typer.Option("--header", "-H", help="`Name: value`. May be repeated.")] = None,
    slo: Annotated[float, options.duration("For an answer, or a stream's first token.")] = "1s",  # type: ignore[assignment]
    percentile: Annotated[float, typer.Option(min=50, max=99.99, help="The percent that must be in time.")] = 95,
    time_per_token: Annotated[float | None, options.duration("A further objective for streams.")] = None,
    rate: Annotated[list[float] | None, typer.Option(min=0.01, help="Try these rates, and do not search.")] = None,
    max_rate: Annotated[float, typer.Option(min=0.01, help="The search goes no higher.")] = 100_000,
    trace: Annotated[str | None, typer.Option(help="Replay this instead, as `simulate` reads it.")] = None,
    duration: Annotated[float, options.duration("Of each rate.")] = "10s",  # type: ignore[assignment]
    timeout: Annotated[float, options.duration("Of each request.")] = "60s",  # type: ignore[assignment]
    peak: Annotated[float | None, typer.Option(min=0, help="The expected requests/s.", rich_help_panel=_PLAN)] = None,
    headroom: Annotated[float, typer.Option(min=0, max=1000, help="In percent.", rich_help_panel=_PLAN)] = 25,
    replicas: Annotated[int, typer.Option(min=1, help="How many are behind the URL.", rich_help_panel=_PLAN)] = 1,
    gpus: Annotated[float, typer.Option(min=0, help="Of a replica; 0.143 for 1g.", rich_help_panel=_PLAN)] = 1,
    price: Annotated[float | None, typer.Option(min=0, help="Of a GPU for an hour.", rich_help_panel=_PLAN)] = None,
    output: Annotated[options.Output, typer.Option("--output", "-o")] = options.Output.TABLE,
    plot: Annotated[Path | None, options.picture("Draw latency against the rate")] = None,
) -> None:
    """Find the highest rate that a server takes within an objective, and what a peak needs."""
    import aiohttp

    from slicewise.bench import capacity, load, report, target
    from slicewise.bench.trial import Objective

    for flag, holds, rule in (
        ("--header", all(":" in each for each in header or []), "must be written as 'Name: value'"),
        ("--trace", not (trace and (rate or peak)), "gives no capacity, so it goes with neither --rate nor --peak"),
        ("--timeout", timeout > slo > 0, "must be longer than --slo, and that above 0"),
    ):
        if not holds:
            raise typer.BadParameter(rule, param_hint=flag)
    objective, chance, trials = Objective(slo, percentile, time_per_token), random.Random(0), list["Trial"]()
    pairs = (each.split(":", 1) for each in header or [])
    headers = {"Content-Type": "application/json"} | {name.strip().title(): value.strip() for name, value in pairs}
    counts = options.read_trace(trace).counts if trace else None

    async def measure() -> None:
        bodies = target.read_bodies(options.read_text(body)) if body else []
        limits = aiohttp.ClientTimeout(total=timeout)
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), headers=headers, timeout=limits
        ) as http:
            sender = load.Load(http, await target.find(http, url, model, bodies))
            lone = await sender.lone_seconds()

            async def run(wanted: float, times: list[float] | None = None) -> "Trial":
                trials.append(trial := await sender.run(wanted, times or load.at_rate(wanted, duration, chance)))
                typer.echo(f"{wanted:,.1f} requests/s: {trial.share_within(objective):.1%} in time", err=True)
                with suppress(target.BenchError):  # What it has not yet worked off would count against the next rate.
                    await sender.lone_seconds()
                return trial

            if counts:
                await run(sum(counts) / len(counts), load.of_trace(counts, chance))
            for each in sorted(rate or []):
                await run(each)
            if not trials:
                await capacity.search(run, float(f"{0.25 / lone:.2g}"), max_rate, objective)

    with suppress(ValueError, OSError):  # Each request in flight has a connection.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    try:
        asyncio.run(measure())
    except (target.BenchError, ValueError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        typer.echo("Stopped; these are the rates that were finished.", err=True)
    highest, rows = None if trace else capacity.highest(trials, objective), report.rows(trials, objective)
    found: Json = {"trials": rows, "highestRate": highest and round(highest, 3)}
    if highest and peak is not None:
        need = capacity.need(peak, highest / replicas, headroom, gpus, price)
        found["plan"] = {"peak": peak, "headroomPercent": headroom, "replicas": need.replicas, "gpus": need.gpus}
        found["plan"] |= {"costPerMonth": need.cost_per_month}
    if limited := [row["rate"] for row in rows if row["limitedByClient"]]:
        typer.echo(
            f"Warning: at {limited[0]:,.1f} requests/s this client fell behind. The server may do more.", err=True
        )
    if output is options.Output.JSON:
        typer.echo(json.dumps(found, indent=2))
    else:
        report.print_table(rows)
        if not trace:
            _conclude(found, f"{percentile:g}% within {1000 * slo:,g} ms")
    if plot:
        try:
            report.draw(rows, objective, highest, plot)
        except OSError as error:
            sys.exit(f"{plot}: {error.strerror}")


def _conclude(found: "Json", objective: str) -> None:
    if not (highest := found["highestRate"]):
        return typer.echo(f"No rate that was tried keeps {objective}.")
    bound = "at least " * (highest >= found["trials"][-1]["rate"])
    typer.echo(f"The highest rate that keeps {objective} is {bound}{highest:,.1f} requests/s.")
    if plan := found.get("plan"):
        cost = "" if plan["costPerMonth"] is None else f", for {plan['costPerMonth']:,.0f} a month"
        typer.echo(
            f"A peak of {plan['peak']:,g} requests/s with {plan['headroomPercent']:g}% headroom needs "
            f"{plan['replicas']} replicas on {plan['gpus']:,.2f} GPUs{cost}."
        )
    return None
