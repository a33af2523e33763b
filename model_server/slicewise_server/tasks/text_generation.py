"""A language model: its tokenizer and chat template, and its steps, on one device or several."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jinja2
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from slicewise_server import limits
from slicewise_server.engines import ranks, sampler
from slicewise_server.engines.decoder import Decoder
from slicewise_server.engines.sampler import Sampler
from slicewise_server.errors import BadRequestError, DeviceLostError, OptionError, one_line
from slicewise_server.options import Options
from slicewise_server.step import BLOCK_TOKENS, Chunk
from slicewise_server.tasks.pretrained import Pretrained
from slicewise_server.tasks.task import Interface
from slicewise_server.tasks.transcript import Transcript
from slicewise_server.tensors import TensorSpec

# No tokenizer gets more than this from one token, so longer text is refused unread.
_MOST_CHARACTERS_PER_TOKEN = 64


def load_decoder(source: Pretrained, rank: int = 0, meeting: str | None = None) -> Decoder:
    options: dict[str, Any] = {}
    engine = source.engine
    if meeting:
        options["distributed_config"] = ranks.layout(source.part(AutoConfig).get_text_config(), source.settings)
        engine = replace(engine, device=ranks.join(rank, source.settings.gpus, meeting, engine.device))
    return Decoder(partial(replace(source, engine=engine).model, AutoModelForCausalLM, **options), engine)


class TextGeneration(Interface):
    inputs = (TensorSpec("text", "BYTES", [-1]),)
    outputs = (TensorSpec("text", "BYTES", [-1]),)
    max_request_rows = limits.MAX_PROMPTS

    def __init__(self, source: Pretrained, lost: Callable[[DeviceLostError], None]) -> None:
        settings, self._engine, self._followers = source.settings, source.engine, None
        self._tokenizer = source.part(AutoTokenizer)
        if settings.gpus > 1:
            ranks.layout(source.part(AutoConfig).get_text_config(), settings)
            self._followers = ranks.Followers(source.folder, settings, self._engine.device, lost)
        self._decoder = load_decoder(source, meeting=self._followers.meeting if self._followers else None)
        self.blocks: int = self._on_every_rank("make_cache", settings.cache_tokens)
        config, ends = self._decoder.config, self._decoder.generation_config.eos_token_id
        self.context = min(self._decoder.context, self.blocks * BLOCK_TOKENS)
        self.max_streams = settings.max_batch_rows
        self.chunk_tokens = 1024 if self._engine.device.type == "cuda" else 64
        self.ends = {*(ends if isinstance(ends, list) else [ends]), self._tokenizer.eos_token_id}
        self._vocabulary = range(config.vocab_size)

    def encode(self, prompt: str | list[int]) -> list[int]:
        if not isinstance(prompt, str):
            self._check_tokens("prompt", prompt)
            return prompt
        return self._tokenised(prompt, add_special_tokens=True)

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        if not self._tokenizer.chat_template:
            raise BadRequestError("this model has no chat template; use /v1/completions")
        try:
            text = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except jinja2.TemplateError as error:
            raise OptionError("messages", f"do not suit the model's chat template: {error}") from None
        return self._tokenised(text, add_special_tokens=False)

    def begin(self, prompt: list[int], options: Options, choice: int) -> tuple[Sampler, Transcript]:
        self._check_tokens("logit_bias", list(options.logit_bias))
        decode = partial(self._tokenizer.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return Sampler(options, prompt, choice, self._engine.device), Transcript(decode, prompt, options.stop)

    def step(self, chunks: Sequence[Chunk], samplers: Sequence[Sampler]) -> list[int]:
        """The next token of each chunk that wants one."""
        if self._followers is None:
            tokens: list[int] = self._engine.guarded(lambda: sampler.draw(self._decoder.step(chunks), samplers))
            return tokens
        try:
            logits = self._on_every_rank("step", chunks)
        except Exception as error:
            raise DeviceLostError(f"the ranks are out of step: {one_line(error)}") from error
        return sampler.draw(logits, samplers)

    def _on_every_rank(self, method: str, *arguments: object) -> Any:
        if self._followers:
            self._followers.tell(method, *arguments)
        return getattr(self._decoder, method)(*arguments)

    def _tokenised(self, text: str, *, add_special_tokens: bool) -> list[int]:
        if len(text) > _MOST_CHARACTERS_PER_TOKEN * self.context:
            raise BadRequestError(f"the prompt is far longer than the context of {self.context} tokens")
        tokens: list[int] = self._tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]
        return tokens

    def _check_tokens(self, name: str, tokens: Sequence[int]) -> None:
        if not all(type(token) is int and token in self._vocabulary for token in tokens):
            raise OptionError(name, f"may have only token ids from 0 to {len(self._vocabulary) - 1}")
