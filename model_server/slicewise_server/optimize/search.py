"""The search tries the original on each engine and precision, and then each smaller variant on the best of those."""

import hashlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch

from slicewise_common.files import ReadError
from slicewise_server import storage
from slicewise_server.core.errors import LoadError, RequestError, one_line
from slicewise_server.core.settings import EngineName, ModelSettings, Precision
from slicewise_server.core.tensors import Tensors
from slicewise_server.engines import conversion
from slicewise_server.engines.engine import Engine
from slicewise_server.optimize import OptimizeError, candidates, distillation, evaluation, folders, pruning, ranking
from slicewise_server.optimize.candidates import Candidate, EngineChoice
from slicewise_server.optimize.dataset import Dataset, DatasetReader
from slicewise_server.optimize.progress import SearchProgress
from slicewise_server.storage import optimization_record
from slicewise_server.storage.fingerprint import fingerprint
from slicewise_server.storage.optimization_record import CandidateResult, OptimizationRecord
from slicewise_server.tasks import detection
from slicewise_server.tasks.checkpoints.pretrained import Pretrained

ORIGINAL = "original"
# int8's ranges are learned from about this many batches, spread over all lengths.
_CALIBRATION_BATCHES = 8
# A candidate must be this many times as fast as the original. Less is within the noise of timing.
_MIN_SPEEDUP = 1.05


@dataclass(frozen=True)
class OptimizeJob:
    settings: ModelSettings
    data: Path
    output: Path
    max_loss: float = 1
    columns: Mapping[str, str] = field(default_factory=dict)
    max_rows: int = 2000
    engines: Sequence[EngineName] = ()
    precisions: Sequence[Precision] = ()
    kept_shares: Sequence[float] = ()
    """One pruned variant is made for each of these shares of the layers' weights."""
    distils: bool = False
    student_layers: int | None = None
    training_steps: int = 300


def optimize(job: OptimizeJob, progress: SearchProgress) -> OptimizationRecord:
    """Writes the output folder, whole or not at all, unless what it chooses is the original."""
    if job.output.exists() and (job.output.is_file() or any(job.output.iterdir())):
        raise OptimizeError(f"{job.output} exists; name another --output")
    content = job.data.read_bytes()
    progress.begin("Fetching the model")
    weights = storage.fetch(job.settings, progress.say)
    if optimization_record.read(weights.path):
        raise OptimizeError(f"{job.settings.shown_uri} is already optimized; start from the original")
    if job.output.resolve().is_relative_to(weights.path):
        raise OptimizeError(f"{job.output} is inside the model's own folder, which is never changed; name another")
    job.output.parent.mkdir(parents=True, exist_ok=True)
    # Beside the output: the last step is then a rename, and /tmp may be too small for several copies of a model.
    with tempfile.TemporaryDirectory(prefix=".optimizing-", dir=job.output.parent) as scratch:
        search = _Search(job, weights, content, Path(scratch).resolve(), progress)
        found = search.run()
        if found.chosen is not found.findings[0]:
            search.write(found)
    return found


class _Search:
    def __init__(
        self, job: OptimizeJob, weights: storage.Weights, content: bytes, scratch: Path, progress: SearchProgress
    ) -> None:
        self._job = job
        self._weights = weights
        self._content = content
        self._scratch = scratch
        self._progress = progress
        self._settings = replace(job.settings, cache=scratch)
        self._choices = list(candidates.choices(self._settings, job.engines, job.precisions, progress.say))
        if not self._choices:
            raise OptimizeError("none of those engines has one of those precisions on this hardware")
        self._threads = torch.get_num_threads()
        self._results: list[CandidateResult] = []
        self._samples: Sequence[Tensors] = ()
        self._paths = {ORIGINAL: weights.path}
        progress.begin("Loading the original")
        self._original = Candidate.load(weights.path, self._settings)
        engine = self._original.choice.engine
        network = self._original.task.network
        self._config = getattr(network, "config", None)
        if (job.kept_shares or job.distils) and not (self._config and engine is EngineName.TORCH):
            raise OptimizeError("--prune and --distil need a transformers model with torch's weights")
        if job.kept_shares:
            pruning.require_prunable(network)
        if job.distils:
            distillation.layer_boundaries(network, job.student_layers)
        if engine is not EngineName.TORCH:
            self._choices = [choice for choice in self._choices if choice.engine is not EngineName.TORCH]
        self._data = self._read()
        self._expected: list[Tensors] = []

    def run(self) -> OptimizationRecord:
        job = self._job
        task = self._original.task
        fitted = evaluation.batches(task, self._data.fitted, job.settings.max_batch_rows)
        work = [task.batch(each.payloads) for each in fitted]
        self._samples = work[:: max(1, len(work) // _CALIBRATION_BATCHES)]
        self._progress.begin("Judging the original")
        self._evaluate(ORIGINAL, self._original)
        accuracy = self._results[0].accuracy
        # Guessing gets 100 / labels percent. Little more than that suggests that the labels are mixed up.
        if accuracy is not None and self._config and accuracy < 120 / self._config.num_labels:
            self._progress.say(
                f"The original gets only {accuracy:.0f}% right. Do your labels mean what the model's do?"
            )
        self._try(ORIGINAL, [choice for choice in self._choices if choice != self._original.choice])
        # Variants get the form that was fastest, and the best of those that did not lose too much.
        tried = [each for each in self._results if EngineChoice(each.engine, each.precision) in self._choices]
        best = [ranking.fastest(tried), ranking.best([each for each in tried if each.loss <= job.max_loss])]
        choices = list(dict.fromkeys(EngineChoice(each.engine, each.precision) for each in best if each))
        try:
            for name, model in self._variants(work):
                self._paths[name] = self._scratch / f"variant-{len(self._paths)}"
                folders.save_variant(model, self._weights.path, self._original.network_folder, self._paths[name])
                self._try(name, choices)
        except RuntimeError as error:  # What has been found so far still stands.
            self._progress.say(f"  failed: {one_line(error)}")
        return self._record()

    def write(self, found: OptimizationRecord) -> None:
        folder = self._scratch / "chosen"
        choice = EngineChoice(found.chosen.engine, found.chosen.precision)
        self._progress.begin("Writing the folder, and loading it again")
        self._load(found.chosen.variant, choice).save(folder)
        found.save(folder)
        Candidate.load(folder, self._settings, choice)
        folder.replace(self._job.output)

    def _load(self, variant: str, choice: EngineChoice) -> Candidate:
        torch.set_num_threads(self._threads)  # The candidate before may have lowered them.
        return Candidate.load(self._paths[variant], self._settings, choice, self._samples)

    def _read(self) -> Dataset:
        job = self._job
        task = self._original.task
        config = self._config
        if not task.inputs:
            raise OptimizeError("a TorchScript file does not state its inputs; save the model with torch.export")
        classifies = config and any(spec.name == "label" for spec in task.outputs) and not self._only_scores()
        labels = [config.id2label[place] for place in range(config.num_labels)] if config and classifies else []
        try:
            data = DatasetReader(task.inputs, labels, job.columns, job.data.parent).read(self._content, job.max_rows)
        except ReadError as error:
            raise OptimizeError(f"{job.data}: {error}") from None
        self._progress.say(f"{job.data}: {data.summary}.")
        self._progress.say(f"{len(data.held_out):,} are held out to judge on, and {len(data.fitted):,} are to fit on.")
        return data

    def _only_scores(self) -> bool:
        config = self._config
        has_scores = config and any(spec.name == "score" for spec in self._original.task.outputs)
        return bool(config and has_scores and config.num_labels == 1)

    def _try(self, variant: str, choices: Sequence[EngineChoice]) -> None:
        for choice in choices:
            self._progress.begin(f"Trying {variant} on {choice.engine} in {choice.precision}")
            try:
                self._evaluate(variant, self._load(variant, choice))
            except (LoadError, RequestError, RuntimeError) as error:
                self._progress.say(f"  failed: {error if isinstance(error, LoadError) else one_line(error)}")

    def _evaluate(self, variant: str, candidate: Candidate) -> None:
        rows = self._data.held_out
        task = candidate.task
        work = evaluation.batches(task, rows, self._job.settings.max_batch_rows)
        given = evaluation.answers(task, work)
        self._expected = self._expected or given
        agreement = evaluation.agreement(self._expected, given, only_scores=self._only_scores())
        right = evaluation.correct(rows, given) if rows[0].label else None
        losses = 1 - agreement if right is None else evaluation.correct(rows, self._expected) - right
        finding = CandidateResult(
            variant,
            *candidate.choice,
            bytes=sum(file.stat().st_size for file in candidate.weights()),
            rows_per_second=round(evaluation.rows_per_second(task, work), 1),
            accuracy=None if right is None else _percent(right.mean()),
            agreement=_percent(agreement.mean()),
            loss=_percent(losses.mean()),
            margin=_percent(evaluation.margin(losses)),
        )
        self._results.append(finding)
        self._progress.found(finding, self._results[0])

    def _variants(self, work: Sequence[Tensors]) -> Iterator[tuple[str, Any]]:
        job = self._job
        original = self._original
        track = self._progress.track
        if not (job.kept_shares or job.distils):
            return
        torch.set_num_threads(self._threads)
        # The one that is served has been rearranged for speed, and takes no gradients.
        engine = replace(Engine.create(self._settings), dtype=torch.float32)
        source = Pretrained(original.network_folder, engine, self._settings)
        teacher = source.unplaced(type(original.task.network), unused=("pooler.",)).to(original.device)
        batches = [conversion.to_torch(batch, original.device) for batch in work]
        shares = sorted(set(job.kept_shares), reverse=True)
        for share, model in zip(shares, pruning.pruned(teacher, batches, shares, track), strict=False):
            yield f"pruned to {share:.0%}", model
        if job.distils:
            torch.set_num_threads(self._threads)
            model = distillation.train_student(teacher, batches, job.student_layers, job.training_steps, track)
            yield f"distilled to {model.config.num_hidden_layers} layers", model

    def _record(self) -> OptimizationRecord:
        job = self._job
        original = self._results[0]
        torch.set_num_threads(self._threads)
        better = [each for each in self._results if each.rows_per_second > _MIN_SPEEDUP * original.rows_per_second]
        return OptimizationRecord(
            source=job.settings.shown_uri,
            source_version=self._weights.version or fingerprint(self._weights.path),
            task=detection.task_name(self._weights.path, job.settings),
            device=self._original.device.type,
            hardware=candidates.hardware(self._original.device),
            libraries=dict(_versions()),
            data_sha256=hashlib.sha256(self._content).hexdigest(),
            fitted_rows=len(self._data.fitted),
            held_out_rows=len(self._data.held_out),
            max_loss=job.max_loss,
            chosen=ranking.best([each for each in better if each.loss <= job.max_loss]) or original,
            findings=self._results,
        )


def _percent(share: float) -> float:
    return round(100 * float(share), 2)


def _versions() -> Iterator[tuple[str, str]]:
    for name in (
        "slicewise",
        "torch",
        "transformers",
        "onnxruntime",
        "onnxruntime-gpu",
        "openvino",
        "nncf",
        "tensorrt",
    ):
        with suppress(PackageNotFoundError):
            yield name, version(name)
