"""Opens what `--inputs` names."""

from collections.abc import Sequence
from pathlib import Path

from tvm_cutlass_eval.zoo.input_file import InputFile
from tvm_cutlass_eval.zoo.model import UserData
from tvm_cutlass_eval.zoo.picture_folder import PictureFolder


def open_data(path: Path, names: Sequence[str]) -> UserData:
    """`names` are those of the model's inputs."""
    return PictureFolder(path) if path.is_dir() else InputFile(path, names)
