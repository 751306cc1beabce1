"""`--inputs FILE.npz`: the user's own data, an array for each input."""

from __future__ import annotations

import hashlib
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.lib import format as npy

from tvm_cutlass_eval.errors import InputError
from tvm_cutlass_eval.importers.failures import blaming
from tvm_cutlass_eval.importers.limits import check_tensor_size
from tvm_cutlass_eval.zoo.files import check_file
from tvm_cutlass_eval.zoo.model import InputSpec, Tensors, UserData


class Arrays(UserData):
    """By the inputs' names. They may hold any number of samples."""

    def __init__(self, source: Path | str, arrays: Mapping[str, np.ndarray]) -> None:
        self.path, self.name, self.arrays = source, Path(source).name, arrays
        self.count = (*next(iter(arrays.values())).shape, 1)[0]

    def digest(self) -> str:
        parts = [(x.shape, x.dtype, hashlib.sha256(x.tobytes()).digest()) for x in self.arrays.values()]
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def shapes(self, batch: int | None) -> dict[str, tuple[int, ...]]:
        """`batch` replaces the number of samples, in each array that starts with it."""
        shapes = {name: array.shape for name, array in self.arrays.items()}
        samples = next(iter(shapes.values()))[:1]
        if batch is None or not samples:
            return shapes
        return {
            name: (batch, *shape[1:]) if shape[:1] == samples else shape for name, shape in shapes.items()
        }

    def __call__(self, specs: Sequence[InputSpec], seed: int) -> Tensors:
        batch = specs[0].shape[0] if specs[0].shape else 1
        first, arrays = self._batch(specs, 0), self._batch(specs, seed * batch)
        if seed and all(map(np.array_equal, first, arrays)):
            arrays = self._batch(specs, seed)
        if seed and all(map(np.array_equal, first, arrays)):
            random = np.random.default_rng(seed)
            arrays = [random.permutation(array.ravel()).reshape(array.shape) for array in arrays]
        return tuple(torch.tensor(array) for array in arrays)

    def _batch(self, specs: Sequence[InputSpec], start: int) -> list[np.ndarray]:
        samples = self.arrays[specs[0].name].shape[:1]
        arrays = []
        for spec in specs:
            array = whole = self.arrays[spec.name]
            if samples and spec.shape and array.shape[:1] == samples:
                array = array.take(range(start, start + spec.shape[0]), axis=0, mode="wrap")
            if array.shape != spec.shape:
                raise InputError(
                    f"{self.path} has the shape {whole.shape} for input {spec.name!r}, which is {spec.shape}."
                )
            with np.errstate(all="ignore"):
                arrays.append(array.astype(spec.dtype, order="C"))
            if spec.dtype != "float32" and not np.array_equal(arrays[-1], array):
                raise InputError(f"{self.path} has values for input {spec.name!r} that are not {spec.dtype}.")
        return arrays


class InputFile(Arrays):
    """Its arrays go to the inputs of their names, or else in order."""

    def __init__(self, path: Path, names: Sequence[str]) -> None:
        self.path = path
        check_file(path)
        if not zipfile.is_zipfile(path):
            raise InputError(
                f"{self.path} is not a .npz file. Write one with numpy.savez(FILE, {names[0]}=...)."
            )
        with blaming(f"Cannot read {self.path}"), zipfile.ZipFile(path) as archive:
            members = {
                name.removesuffix(".npy"): name for name in archive.namelist() if name.endswith(".npy")
            }
            keys = self._keys(list(members), names)
            arrays = {name: self._read(archive, members[key]) for name, key in zip(names, keys, strict=True)}
        super().__init__(path, arrays)

    def _keys(self, keys: list[str], names: Sequence[str]) -> Sequence[str]:
        if set(names) <= set(keys):
            return names
        unnamed = [f"arr_{index}" for index in range(len(names))]
        if keys == unnamed or len(keys) == len(names) == 1:
            return keys
        raise InputError(
            f"{self.path} holds {', '.join(map(repr, keys)) or 'no array'}, and the model's inputs are "
            f"{', '.join(map(repr, names))}. Name each array after its input."
        )

    def _read(self, archive: zipfile.ZipFile, member: str) -> np.ndarray:
        name = member.removesuffix(".npy")
        with archive.open(member) as file:
            read_header = (
                npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            )
            shape, _, dtype = read_header(file)
            check_tensor_size(name, shape)
            if dtype.kind not in "biuf" or 0 in shape:
                raise InputError(
                    f"{name!r} in {self.path} must hold real numbers, and is {dtype}{list(shape)}."
                )
            file.seek(0)
            array = npy.read_array(file, allow_pickle=False)
        if np.isnan(array).any():
            raise InputError(f"{name!r} in {self.path} holds NaN.")
        return array
