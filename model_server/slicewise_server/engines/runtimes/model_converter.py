"""The converter exports, quantizes, opens and checks a model for another runtime, and caches each result."""

import logging
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import torch

from slicewise_server.core.errors import LoadError, is_out_of_memory, one_line
from slicewise_server.core.settings import ModelSettings, Precision
from slicewise_server.core.tensors import Tensors, TensorSpec
from slicewise_server.engines import reference
from slicewise_server.engines.gpu import unloading
from slicewise_server.engines.reference import Reference
from slicewise_server.engines.runtimes import onnx_files
from slicewise_server.engines.runtimes.profiles import Profile, choose_profiles
from slicewise_server.engines.runtimes.runtime import Runtime, Session
from slicewise_server.storage import artifacts
from slicewise_server.storage.fingerprint import fingerprint

log = logging.getLogger(__name__)

# Raise this when `quantize` writes something else, so that a cache's earlier results are not used.
_QUANTIZED_FORMAT = 2


@dataclass(frozen=True)
class ConvertedModel:
    file: Path
    session: Session
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    scales_by_batch: bool


@dataclass(frozen=True)
class Converter:
    runtime: Runtime
    settings: ModelSettings
    longest: int
    """The most that a dimension other than the rows may be."""
    splits_rows: bool = False
    """Whether the model is known to answer row for row, so that a batch may run in parts."""

    def exported(self, original: Path, task: str, export: Callable[[Path], Reference]) -> Path:
        """`export` writes the ONNX file that it is given."""

        def make(folder: Path) -> None:
            log.info("exporting the model to ONNX")
            try:
                export(folder / "model.onnx").save(folder)
            except (LoadError, OSError):
                raise
            except Exception as error:  # Tracing runs the model's own code.
                cause = one_line(error.__cause__ or error)
                raise LoadError(f"cannot export the model for the engine {self.runtime.name}: {cause}") from error
            # The engine is about to load weights of its own.
            unloading.free_dropped_models()

        versions = [version(name) for name in ("slicewise", "torch", "transformers", "onnxscript")]
        key = fingerprint(original), task, self.runtime.exported_as, self.runtime.device.type, versions
        return artifacts.get_or_build(self.settings.cache_folder, key, make) / "model.onnx"

    def ready(self, file: Path) -> Path:
        """Checks that a graph which the user or `optimize` made can run in the precision that was asked for."""
        if self.runtime.exported_as is not Precision.FP32 and not file.with_name(reference.FILE).exists():
            raise LoadError(f"on {self.runtime.name}, {file.name} runs as it was saved; leave precision out")
        return file

    def open(self, file: Path, probes: Callable[[Sequence[TensorSpec]], Sequence[Tensors]]) -> ConvertedModel:
        """`probes` are batches for the graph's inputs. The first is of the usual size."""
        runtime = self.runtime
        cache = self.settings.cache_folder
        try:
            signature = runtime.signature(file)
            inputs = signature.inputs
            known = Reference.load(file.parent) if file.with_name(reference.FILE).exists() else None
            batches = known.inputs if known else probes(inputs)
            profiles = choose_profiles(
                inputs, batches, self.settings.max_batch_rows, self.longest, splits_rows=self.splits_rows
            )
            if runtime.precision is Precision.INT8 and file.suffix == ".onnx" and not onnx_files.is_quantized(file):
                file = self._quantized(file, known, batches, profiles)
                known = Reference.load(file.parent)
            session = runtime.open(file, profiles, cache)
            if known:
                known.check(session, runtime.device, runtime.name, runtime.precision)
            else:
                log.info("%s came without torch's weights, so there is nothing to check it against", file.name)
        except LoadError:
            raise
        except Exception as error:  # Each engine has errors of its own.
            if is_out_of_memory(error):
                raise
            raise LoadError(f"the engine {runtime.name} cannot run the model: {one_line(error)}") from error
        return ConvertedModel(file, session, inputs, signature.outputs, signature.scales_by_batch)

    def _quantized(
        self, file: Path, known: Reference | None, probes: Sequence[Tensors], profiles: Sequence[Profile]
    ) -> Path:
        runtime = self.runtime
        cache = self.settings.cache_folder

        def make(folder: Path) -> None:
            log.info("quantizing the model to int8")
            runtime.quantize(file, folder)
            made = folder / "model.onnx"
            if made.exists() and not onnx_files.is_quantized(made):
                raise LoadError(
                    f"{runtime.name} finds nothing in this model to quantize; openvino takes convolutions too"
                )
            if known:
                shutil.copy(file.with_name(reference.FILE), folder)
            else:
                Reference.of(runtime.open(file, profiles, cache), probes, runtime.device).save(folder)

        key = onnx_files.identity(file), runtime.name, _QUANTIZED_FORMAT, version("slicewise"), len(runtime.samples)
        folder = artifacts.get_or_build(cache, key, make)
        return next(filter(Path.exists, (folder / "model.xml", folder / "model.onnx")))


def varying(probes: Sequence[Tensors]) -> list[dict[int, object]]:
    """Returns torch.export's dynamic shapes: the dimensions of each input in which the probes differ."""
    sizes = (zip(*(probe[name].shape for probe in probes), strict=True) for name in probes[0])
    return [{axis: torch.export.Dim.DYNAMIC for axis, each in enumerate(dims) if len(set(each)) > 1} for dims in sizes]
