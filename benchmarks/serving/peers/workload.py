"""The two models as every peer runs them. The environment says which, and with what batch size."""

import os

import torch

NAME = os.environ.get("WORKLOAD", "mlp")
BATCH = int(os.environ.get("BATCH", "32"))
PORT = int(os.environ.get("PORT", "0"))
WAIT_MS = 2
FEATURES = 16
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def mlp():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(FEATURES, 64), torch.nn.ReLU(), torch.nn.Linear(64, 4)).eval()


def load(name=NAME):
    """A function from a batch of rows to an array with one row for each."""
    if name == "mlp":
        net = mlp()
        return torch.inference_mode()(lambda rows: net(torch.tensor(rows, dtype=torch.float32)).numpy())

    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(SST2), AutoModelForSequenceClassification.from_pretrained(SST2)

    @torch.inference_mode()
    def classify(rows):
        texts = [row.decode() if isinstance(row, bytes) else row for row in rows]
        return model(**tokenizer(texts, padding=True, truncation=True, return_tensors="pt")).logits.softmax(-1).numpy()

    return classify
