"""Finding a question's answer in a context, as the pipeline of transformers 4.57 did. Version 5 has none."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import msgspec
import numpy as np
import orjson
from transformers import AutoModelForQuestionAnswering

from slicewise_server import tensors
from slicewise_server.errors import BadRequestError, OptionError
from slicewise_server.tasks.checkpoints.pretrained import Pretrained
from slicewise_server.tasks.task import Parameters
from slicewise_server.tasks.text.text_task import TextParameters
from slicewise_server.tasks.text.windows import Split, Window, WindowedTask
from slicewise_server.tensors import Array, Tensors, TensorSpec

# The windows that SQuAD's models are trained on, and the pipeline's defaults.
_USUAL_LENGTH = 384
_USUAL_STRIDE = 128
# These bound the spans that are scored and listed for each window.
_MOST_ANSWERS = 100
_LONGEST_ANSWER = 512


class AnswerParameters(TextParameters, frozen=True):
    top_k: Annotated[int, msgspec.Meta(ge=1, le=_MOST_ANSWERS)] | None = None
    """How many answers the output `answers` lists, the best first."""
    max_answer_len: Annotated[int, msgspec.Meta(ge=1, le=_LONGEST_ANSWER)] = 15
    handle_impossible_answer: bool = False
    align_to_words: bool = True
    max_seq_len: Annotated[int, msgspec.Meta(ge=1)] | None = None
    doc_stride: Annotated[int, msgspec.Meta(ge=0)] | None = None


class Answer(msgspec.Struct):
    answer: str
    score: float
    start: int = 0
    end: int = 0


class QuestionAnswering(WindowedTask):
    inputs = (TensorSpec("question", "BYTES", [-1]), TensorSpec("context", "BYTES", [-1]))
    outputs = (
        TensorSpec("answer", "BYTES", [-1]),
        TensorSpec("score", "FP32", [-1]),
        TensorSpec("start", "INT64", [-1]),
        TensorSpec("end", "INT64", [-1]),
        TensorSpec("answers", "BYTES", [-1], optional=True, holds_json=True),
    )
    declared_parameters = AnswerParameters
    _stride_parameter = "doc_stride"

    def __init__(self, source: Pretrained) -> None:
        super().__init__(source, AutoModelForQuestionAnswering)

    def _splits(self, inputs: Tensors, parameters: Parameters) -> Iterator[Split]:
        length = parameters["max_seq_len"] or min(self._max_tokens, _USUAL_LENGTH)
        if length > self._max_tokens:
            raise OptionError("max_seq_len", f"may be at most {self._max_tokens}, the tokens that the model takes")
        stride = min(length // 2, _USUAL_STRIDE) if parameters["doc_stride"] is None else parameters["doc_stride"]
        for question, context in zip(tensors.texts(inputs, "question"), tensors.texts(inputs, "context"), strict=True):
            if not (question and context):
                raise BadRequestError("inputs 'question' and 'context' may not be empty")
            # A model that pads on the left, as XLNet does, is trained with the context first.
            if self._tokenizer.padding_side == "left":
                yield Split((context, question), 0, length, stride)
            else:
                yield Split((question, context), 1, length, stride)

    def _answers(self, rows: Sequence[Sequence[Window]], parameters: Parameters) -> Tensors:
        found = [self._ranked(windows, parameters) for windows in rows]
        best = [answers[0] for answers in found]
        outputs = {
            "answer": tensors.strings(each.answer for each in best),
            "score": np.array([each.score for each in best], np.float32),
            "start": np.array([each.start for each in best], np.int64),
            "end": np.array([each.end for each in best], np.int64),
        }
        if parameters["top_k"]:
            outputs["answers"] = tensors.strings(orjson.dumps(msgspec.to_builtins(answers)) for answers in found)
        return outputs

    def _ranked(self, windows: Sequence[Window], parameters: Parameters) -> list[Answer]:
        """Spans with the same text are one answer, and their scores add up."""
        top_k = parameters["top_k"] or 1
        # Several spans may grow into the same words, so the pipeline looks at this many more.
        spans_per_window = 2 * top_k + 10 if parameters["align_to_words"] else top_k
        by_text: dict[str, Answer] = {}
        null_scores = []
        for tokens, logits in windows:
            encoding = tokens["encoding"]
            side = tokens["split"].long_text
            in_context = np.array([each == side for each in encoding.sequence_ids])
            # A model points at its classification token to say that the window has no answer.
            is_null = np.array([each == self._tokenizer.cls_token_id for each in encoding.ids]) & ~in_context
            chances = _softmax(logits, in_context | is_null)
            null_scores.append(float(chances[is_null].prod(-1).sum()))
            for first, last, score in _best_spans(chances, in_context, parameters["max_answer_len"], spans_per_window):
                start, end = _characters(encoding, first, last, side, whole_words=parameters["align_to_words"])
                text = tokens["split"].texts[side][start:end]
                by_text.setdefault(text.lower(), Answer(text, 0.0, start, end)).score += score
        answers = list(by_text.values())
        if parameters["handle_impossible_answer"] or not answers:
            answers.append(Answer("", min(null_scores)))
        return sorted(answers, key=lambda each: -each.score)[:top_k]


def _softmax(logits: Array, is_allowed: Array) -> Array:
    """For each token, the chances that the answer starts and that it ends there."""
    allowed = np.where(is_allowed[:, None], logits, np.finfo(logits.dtype).min)
    powers = np.exp(allowed - allowed.max(0))
    return np.asarray(powers / powers.sum(0))


def _best_spans(chances: Array, in_context: Array, longest: int, count: int) -> Iterator[tuple[int, int, float]]:
    """The first token, the last token and the score of each."""
    places = np.flatnonzero(in_context)
    rows, widths = np.nonzero(np.arange(len(places))[:, None] + np.arange(longest) < len(places))
    firsts = places[rows]
    lasts = places[rows + widths]
    scores = chances[firsts, 0] * chances[lasts, 1]
    for span in np.argsort(-scores, kind="stable")[:count]:
        yield int(firsts[span]), int(lasts[span]), float(scores[span])


def _characters(encoding: Any, first: int, last: int, side: int, *, whole_words: bool) -> tuple[int, int]:
    words = [encoding.token_to_word(token) for token in (first, last)]
    if whole_words and None not in words:
        return encoding.word_to_chars(words[0], side)[0], encoding.word_to_chars(words[1], side)[1]
    return encoding.token_to_chars(first)[0], encoding.token_to_chars(last)[1]
