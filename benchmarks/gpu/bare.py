"""Prints the rows a second of an encoder under torch.compile, with its inputs already on the device.

It is a program of its own, because torch 2.11 fails an assertion when it records CUDA graphs on a second thread.
"""

import sys

import torch
import transformers

from benchmarks.gpu import catalog, payloads
from benchmarks.gpu.card import seconds_per_call
from benchmarks.gpu.options import Options


def rows_per_second(model: catalog.Model, options: Options, seconds: float) -> float:
    architecture = getattr(transformers, model.architecture)
    network = architecture.from_pretrained(model.folder(options), dtype=torch.bfloat16).to(options.device).eval()
    rows = payloads.batch_rows(options)
    with torch.device(options.device):
        if model.takes_images:
            side = payloads.image_side(options)
            inputs = {"pixel_values": torch.randn(rows, 3, side, side, dtype=torch.bfloat16)}
        else:
            ids = torch.randint(network.config.vocab_size, (rows, payloads.TEXT_TOKENS))
            inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    # A rehearsal traces the model, and spares the half minute that a C++ compiler would take.
    settings = {"backend": "eager"} if options.is_rehearsal else {"mode": "reduce-overhead"}
    compiled = torch.compile(network, dynamic=False, **settings)

    def forward() -> None:
        torch.compiler.cudagraph_mark_step_begin()
        compiled(**inputs)

    with torch.inference_mode():
        return rows / seconds_per_call(forward, options.device, seconds)


if __name__ == "__main__":
    inherited = Options.inherited()
    print(rows_per_second(catalog.model(sys.argv[1], inherited), inherited, seconds=float(sys.argv[2])))
