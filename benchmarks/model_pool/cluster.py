"""Runs a pool of many services on the local cluster, kills its pods and rolls members out, and checks every answer."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.model_pool import workload
from slicewise.api import names
from slicewise.local import cluster
from slicewise.local.host.home import Home
from tests.support.operator.manifests import manifest, model_pool
from tests.support.operator.namespace import Namespace, is_settled
from tests.support.servers.pool import numbered_model
from tests.support.waiting import until

_PODS = 2
_KILLS = 3
_ROLLED_OUT = 5
# A member's second version answers its number plus this.
_OFFSET = 10**6


def member(name, uri):
    """The new versions answer differently on purpose, which replay would stop."""
    rollout = {
        "replay": {"enabled": False},
        "steps": [{"percent": 50, "hold": "5s"}],
        "gates": {"maxSlowdown": 5, "maxErrorIncrease": 0.1},
    }
    return manifest(name, model={"uri": uri}, modelPool="small", rollout=rollout)


def disturb(namespace, folder):
    for number in range(_ROLLED_OUT):
        uri = numbered_model(folder / f"m{number}-2", number + _OFFSET, workload.MODEL_BYTES)
        namespace.kubectl.apply(member(f"m{number}", uri), "--server-side")
    for _ in range(_KILLS):
        victim = namespace.names("pods", f"--selector={names.MODEL_POOL_LABEL}")[0]
        namespace.kubectl.run("delete", "pod", victim, "--force", "--grace-period=0")
        until(lambda: namespace.kubectl.get("modelpool", "small")["status"]["readyReplicas"] < _PODS)
        until(lambda: namespace.kubectl.get("modelpool", "small")["status"]["readyReplicas"] == _PODS, seconds=300)
    ended = ("Promoted", "RolledBack")
    services = [
        namespace.wait(lambda each: each["status"]["rollout"]["phase"] in ended, f"m{number}", 900)
        for number in range(_ROLLED_OUT)
    ]
    return [each["status"]["rollout"] for each in services]


def run(folder, count):
    uris = workload.write_models(folder / "models", count)
    home = Home(folder / "cluster")
    cluster.up(home, outlive_caller=False)
    try:
        namespace = Namespace.create(home.kubeconfig)
        memory = str(count // 10 // _PODS * workload.MEMBER_BYTES)
        pool = model_pool("small", memory=memory, scaling={"minReplicas": _PODS, "maxReplicas": _PODS})
        started = time.monotonic()
        items = [pool, *(member(name, uri) for name, uri in uris.items())]
        namespace.kubectl.apply({"apiVersion": "v1", "kind": "List", "items": items}, "--server-side")
        for name in uris:
            namespace.wait(is_settled, name, seconds=900)
        print(f"{count} members were ready {time.monotonic() - started:.0f} s after they were applied.", flush=True)
        done = threading.Event()
        with ThreadPoolExecutor() as threads:
            calling = threads.submit(asyncio.run, workload.call_by_zipf(namespace.url, count, 4, done.is_set))
            try:
                rollouts = disturb(namespace, folder / "models")
            finally:
                done.set()
    finally:
        cluster.down(home)
    tally = calling.result()
    second_versions = {each["revision"] for each in rollouts}
    wrong = sum(
        times
        for (asked, revision, answer), times in tally.answers.items()
        if answer != asked + _OFFSET * (revision in second_versions)
    )
    print(f"{_KILLS} pods were killed. The rollouts ended: {', '.join(each['phase'] for each in rollouts)}.")
    print(
        f"{len(tally.seconds)} answers, {wrong} of them from a wrong model; {tally.outcomes['failed']} requests failed."
    )
