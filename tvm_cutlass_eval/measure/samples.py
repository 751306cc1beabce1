"""What lets a built file be checked without its model: the inputs' seeds, and samples of the fp32 outputs."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import safetensors.torch
import torch

from tvm_cutlass_eval.errors import InputError
from tvm_cutlass_eval.measure.accuracy import SEEDS, Reference, Tensors, make_reference
from tvm_cutlass_eval.records.details import Quantization
from tvm_cutlass_eval.runtime.artifact import Artifact, read_artifact
from tvm_cutlass_eval.zoo.examples import random_inputs
from tvm_cutlass_eval.zoo.model import InputSpec, Model, ModelRequest
from tvm_cutlass_eval.zoo.shapes import matching_shapes
from tvm_cutlass_eval.zoo.user_data import open_data

MOST_SAMPLES = 1 << 16  # of each part of the outputs


def with_samples(artifact: Artifact, model: Model, reference: Reference | None = None) -> Artifact:
    """Adds what `BuiltModel` needs to judge the build as the model would."""
    reference = reference or make_reference(model, artifact.manifest.dtype, "cpu")
    expected = [[output.cpu() for output in outputs] for outputs in reference.outputs]
    generator = torch.Generator().manual_seed(0)
    parts = _part_positions(model, expected[0])
    positions = [_sample(part, generator) for part in parts.values()]
    tensors = {f"positions {index}": part for index, part in enumerate(positions)}
    for seed, inputs, outputs in zip(SEEDS, reference.inputs, expected, strict=True):
        tensors[f"expected {seed}"] = _joined(outputs)[torch.cat(positions)]
        # An input is stored only if its seed does not give it back.
        for index, (given, drawn) in enumerate(zip(inputs, random_inputs(model.inputs, seed), strict=True)):
            if not torch.equal(given, drawn):
                tensors[f"input {seed} {index}"] = given.clone(memory_format=torch.contiguous_format)
    facts = {
        "parts": list(parts),
        "own_errors": {part: error for part, error in reference.own_errors.items() if part in parts},
        "quantizes": model.quantizes,
        "quantization": quantization.to_json() if (quantization := reference.quantization()) else None,
        "input_digests": [_digest(inputs) for inputs in reference.inputs],
    }
    tensors["facts"] = torch.frombuffer(bytearray(json.dumps(facts).encode()), dtype=torch.uint8)
    ports = zip(artifact.manifest.inputs, model.inputs, strict=True)
    named = tuple(replace(port, name=spec.name) for port, spec in ports)
    manifest = replace(
        artifact.manifest, model=model.name, weights=model.weights, inputs=named, scales=model.scales
    )
    return Artifact(manifest, artifact.library, safetensors.torch.save(tensors))


def load_built_model(request: ModelRequest) -> BuiltModel:
    path = Path(request.source).expanduser()
    if request.weights not in ("random", "own"):
        raise InputError(f"{path} has its weights built in; build it again")
    built = read_artifact(path).each_shape()
    chosen = matching_shapes([each.manifest.named_shapes for each in built], request)[0]
    model = BuiltModel(built[chosen], path.absolute())
    if request.inputs:
        model.timed_inputs = open_data(request.inputs, [spec.name for spec in model.inputs])(model.inputs, 0)
    return model


def artifact_for(model: Model, path: Path) -> Artifact:
    """The build at `path`, at the model's shape."""
    return model.artifact if isinstance(model, BuiltModel) else read_artifact(path)


class BuiltModel(Model):
    """It knows its outputs only for its own example inputs, and only where `parts` looks."""

    module = None
    timed_inputs: Tensors = ()

    def __init__(self, artifact: Artifact, path: Path | None = None) -> None:
        self.artifact, self.path = artifact, path
        self.manifest = manifest = artifact.manifest
        if not artifact.samples:
            raise InputError(f"{path} holds nothing to check it against; make it with `build` or `save`")
        self.name, self.weights = manifest.model, manifest.weights
        self.inputs = tuple(
            InputSpec(port.name, port.shape, "float32" if "float" in port.dtype else port.dtype)
            for port in manifest.inputs
        )
        self._stored = safetensors.torch.load(bytes(artifact.samples))
        facts = json.loads(self._stored["facts"].numpy().tobytes())
        self._positions = {
            part: self._stored[f"positions {index}"] for index, part in enumerate(facts["parts"])
        }
        self._own_errors: dict[str, float] = facts["own_errors"]
        self.quantizes = facts.get("quantizes", False)
        self._quantization = facts.get("quantization")
        self._seeds = dict(zip(facts["input_digests"], SEEDS, strict=True))

    @property
    def quantization(self) -> Quantization | None:
        return self._quantization and Quantization.from_json(self._quantization, str(self.path))

    def fingerprint(self) -> str:
        return hashlib.sha256(self.artifact.library).hexdigest()[:32] + self.manifest.function

    def example_inputs(self, seed: int) -> tuple[torch.Tensor, ...]:
        drawn = random_inputs(self.inputs, seed)
        return tuple(self._stored.get(f"input {seed} {index}", each) for index, each in enumerate(drawn))

    def reference(self, inputs: Sequence[torch.Tensor], device: str) -> tuple[torch.Tensor, ...]:
        seed = self._seeds.get(_digest(inputs))
        if seed is None:
            raise InputError("a built file has no reference for these inputs; give the model itself")
        shapes = [torch.Size(port.shape) for port in self.manifest.outputs]
        joined = torch.zeros(sum(shape.numel() for shape in shapes))
        joined[torch.cat(list(self._positions.values()))] = self._stored[f"expected {seed}"]
        return _split(joined, shapes)

    def parts(self, outputs: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        joined = _joined(outputs)
        return {part: joined[positions.to(joined.device)] for part, positions in self._positions.items()}

    def recorded_errors(self) -> dict[str, float]:
        return dict(self._own_errors)

    def to_relax(self) -> NoReturn:
        raise InputError("a built file holds no graph, so only the cutlass backend can run it, on a GPU")


def _part_positions(model: Model, outputs: Tensors) -> dict[str, torch.Tensor]:
    """Where each part lies in the joined outputs. If parts are computed and not picked, outputs go whole."""
    joined = _joined(outputs)
    numbered = _split(torch.arange(len(joined), dtype=torch.float64), [output.shape for output in outputs])
    found = {part: places.flatten().long() for part, places in model.parts(numbered).items()}
    picked = all(
        torch.equal(joined[found[part].clamp(0, len(joined) - 1)], values.flatten().float())
        for part, values in model.parts(outputs).items()
    )
    if picked:
        return found
    return {part: places.flatten().long() for part, places in Model.parts(model, numbered).items()}


def _sample(positions: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    if len(positions) <= MOST_SAMPLES:
        return positions.clone()
    return positions[torch.randint(len(positions), (MOST_SAMPLES,), generator=generator)]


def _joined(outputs: Tensors) -> torch.Tensor:
    return torch.cat([output.flatten().float() for output in outputs])


def _split(joined: torch.Tensor, shapes: Sequence[torch.Size]) -> tuple[torch.Tensor, ...]:
    pieces = joined.split([shape.numel() for shape in shapes])
    return tuple(piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True))


def _digest(inputs: Tensors) -> str:
    return hashlib.sha256(b"".join(tensor.cpu().numpy().tobytes() for tensor in inputs)).hexdigest()
