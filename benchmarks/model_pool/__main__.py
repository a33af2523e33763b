"""Measures a ModelPool: python -m benchmarks.model_pool {zipf,rate,waking,cluster}

zipf     1,000 small models in a tenth of their memory, beside MLServer with all of them loaded
rate     a loaded member, beside a dedicated server
waking   MiniLM's first answer from disk, beside a dedicated server's start; --before adds an earlier checkout's
cluster  1,000 services on the local cluster, while the pool's pods are killed and members are rolled out
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.model_pool import cluster, servers, waking


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["zipf", "rate", "waking", "cluster"])
    parser.add_argument("--models", type=int, default=1000)
    parser.add_argument("--before", type=Path, help="a checkout of an earlier release")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve()
        match options.part:
            case "zipf":
                servers.compare_zipf(folder, options.models)
            case "rate":
                servers.compare_rates(folder)
            case "waking":
                waking.compare(folder, options.before)
            case "cluster":
                cluster.run(folder, options.models)


if __name__ == "__main__":
    main()
