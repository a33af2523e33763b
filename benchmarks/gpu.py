"""Slicewise on a GPU, against eager PyTorch given the same sentences: python -m benchmarks.gpu"""

import asyncio
import random
import statistics
import time

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from slicewise_server.model import Model
from slicewise_server.settings import Device, Precision, Settings
from slicewise_server.tensors import strings
from tests.support.servers import SST2

CLIENTS, REPEATS = 64, 3
WORDS = [
    "the",
    "film",
    "is",
    "a",
    "slow",
    "warm",
    "clever",
    "dull",
    "story",
    "about",
    "two",
    "people",
    "who",
    "never",
    "quite",
    "say",
    "what",
    "they",
    "mean",
]


def eager(sentences, device, dtype):
    """Batches of 32 in the order of arrival, tokenised in between: what a plain wrapper does."""
    tokenizer = AutoTokenizer.from_pretrained(SST2)
    model = AutoModelForSequenceClassification.from_pretrained(SST2, dtype=dtype).to(device)
    for _ in range(REPEATS + 1):
        started = time.monotonic()
        for first in range(0, len(sentences), 32):
            batch = tokenizer(sentences[first : first + 32], padding=True, return_tensors="pt").to(device)
            with torch.inference_mode():
                model(**batch).logits.softmax(-1).cpu()
        yield len(sentences) / (time.monotonic() - started)


async def ours(sentences, **settings):
    """All of the server but the socket, asked for one sentence at a time by many clients."""
    model, rates = Model(Settings(f"hf://{SST2}", "m", **settings)), []

    async def client(own):
        for sentence in own:
            await model.infer({"text": strings([sentence])}, {})

    async with asyncio.TaskGroup() as group:
        serving = group.create_task(model.serve())
        while not model.ready:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        for _ in range(REPEATS + 1):
            started = time.monotonic()
            await asyncio.gather(*(client(sentences[first::CLIENTS]) for first in range(CLIENTS)))
            rates.append(len(sentences) / (time.monotonic() - started))
        serving.cancel()
    return rates


def compare(device, count):
    generator = random.Random(0)
    sentences = [" ".join(generator.choices(WORDS, k=generator.randint(3, 60))) for _ in range(count)]
    print("| Precision | Run by | Sentences/s | Range | Times eager |\n|---|---|---|---|---|")
    for precision, dtype in ((Precision.FP32, torch.float32), (Precision.BF16, torch.bfloat16)):
        runs = {"eager PyTorch": list(eager(sentences, device, dtype))}
        for name, compiles in (("Slicewise", False), ("Slicewise, compiled", True)):
            runs[name] = asyncio.run(ours(sentences, device=device, precision=precision, compile=compiles))
        baseline = statistics.median(runs["eager PyTorch"][1:])
        for name, (_, *rates) in runs.items():  # The first round is a warm-up.
            median, spread = statistics.median(rates), f"{min(rates):,.0f} to {max(rates):,.0f}"
            print(f"| {precision} | {name} | {median:,.0f} | {spread} | {median / baseline:.2f} |", flush=True)


if __name__ == "__main__":
    if torch.cuda.is_available():
        print(f"DistilBERT on {torch.cuda.get_device_name()}, torch {torch.__version__}\n")
        compare(Device.CUDA, count=8192)
    else:
        print("Skipped: CUDA sees no GPU.")
