"""From a classifier's logits to its best label, as transformers' pipelines do it."""

from typing import Any

import torch

from slicewise_server.engines.encoder_runner import LOGITS
from slicewise_server.tensors import Tensors, TensorSpec, strings

OUTPUTS = (TensorSpec("label", "BYTES", [-1]), TensorSpec("score", "FP32", [-1]))


def best(logits: torch.Tensor, config: Any) -> dict[str, torch.Tensor]:
    scores = logits.float()
    if config.problem_type != "regression":
        are_independent = config.problem_type == "multi_label_classification" or config.num_labels == 1
        scores = scores.sigmoid() if are_independent else scores.softmax(-1)
    score, index = scores.max(-1)
    return {"index": index, "score": score, LOGITS: logits}


def named(outputs: Tensors, config: Any) -> Tensors:
    return {"label": strings(config.id2label[index] for index in outputs["index"].tolist()), "score": outputs["score"]}
