"""`--inputs FOLDER`: the pictures in it and below it, each read as `--image` reads one."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from tvm_cutlass_eval.errors import InputError
from tvm_cutlass_eval.zoo.image import picture_of_shape, picture_shape
from tvm_cutlass_eval.zoo.model import InputSpec, Tensors, UserData

MOST_PICTURES = 512  # more change the scales very little
_SUFFIXES = (".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")


class PictureFolder(UserData):
    def __init__(self, folder: Path) -> None:
        paths = sorted(
            path for path in folder.rglob("[!.]*") if path.suffix.lower() in _SUFFIXES and path.is_file()
        )
        if not paths:
            raise InputError(
                f"{folder} holds no pictures ({', '.join(_SUFFIXES)}). Give a folder of them, or a .npz file."
            )
        self.name, self.count = folder.resolve().name, min(len(paths), MOST_PICTURES)
        # Evenly spread, since a data set often has a folder for each class.
        self._paths = [paths[at * len(paths) // self.count] for at in range(self.count)]

    def __call__(self, specs: Sequence[InputSpec], seed: int) -> Tensors:
        batch, *sizes = picture_shape(specs, "A folder of pictures")
        start = seed * batch % self.count or seed
        paths = [self._paths[(start + at) % self.count] for at in range(batch)]
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            pictures = torch.cat(list(pool.map(lambda path: picture_of_shape(path, (1, *sizes)), paths)))
        return (pictures.flip(2) if seed and self.count == 1 else pictures,)

    def digest(self) -> str:
        digest = hashlib.sha256()
        for path in self._paths:
            digest.update(path.read_bytes())
        return digest.hexdigest()
