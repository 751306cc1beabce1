"""`--image`: a real picture in, the top classes out."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from tvm_cutlass_eval.errors import InputError
from tvm_cutlass_eval.importers.failures import blaming
from tvm_cutlass_eval.zoo.files import check_file
from tvm_cutlass_eval.zoo.model import InputSpec, Model, Tensors
from tvm_cutlass_eval.zoo.shapes import format_shape

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_DEVIATION = (0.229, 0.224, 0.225)
_NO_OBJECT = "no object"


def image_inputs(model: Model, path: Path | str) -> Tensors:
    """The picture, cropped about its centre and normalised as for ImageNet, in every place of the batch."""
    return (picture_of_shape(path, picture_shape(model.inputs, "--image", model.name)),)


def picture_shape(specs: Sequence[InputSpec], option: str, model: str = "this one") -> tuple[int, ...]:
    shape = specs[0].shape
    if len(specs) > 1 or specs[0].dtype != "float32" or len(shape) != 4 or 3 not in shape[1::2]:
        shapes = ", ".join(format_shape(spec.shape) for spec in specs)
        raise InputError(f"{option} needs a model with one floating RGB input, and {model} takes {shapes}.")
    return shape


def picture_of_shape(path: Path | str, shape: Sequence[int]) -> torch.Tensor:
    channels_first = shape[1] == 3
    pixels = _read_picture(Path(path).expanduser(), *(shape[2:] if channels_first else shape[1:3]))
    pixels = (pixels / 255 - torch.tensor(_IMAGENET_MEAN)) / torch.tensor(_IMAGENET_DEVIATION)
    return (pixels.permute(2, 0, 1) if channels_first else pixels).expand(shape).contiguous()


def top_classes(model: Model, outputs: Sequence[torch.Tensor], count: int = 5) -> list[tuple[str, float]]:
    """The likeliest classes of the batch's first picture; none if the first output holds no class scores.

    A class's probability is its mean over the pixels for a segmenter, and its best query's for a detector.
    """
    scores = outputs[0].detach().float().cpu()
    labels = getattr(model, "labels", None)
    if scores.dim() == 4:
        probabilities = scores[0].softmax(0).flatten(1).mean(1)
    elif scores.dim() == 3 and labels and labels[-1] == _NO_OBJECT:
        probabilities = scores[0].softmax(-1)[:, :-1].amax(0)
    elif scores.dim() == 2:
        ends_in_softmax = scores[0].min() >= 0 and abs(scores[0].sum() - 1) < 0.01
        probabilities = scores[0] if ends_in_softmax else scores[0].softmax(0)
    else:
        return []
    if not labels or len(labels) < len(probabilities):
        labels = [f"class {index}" for index in range(len(probabilities))]
    best = probabilities.topk(min(count, len(probabilities))).indices.tolist()
    return [(labels[index], float(probabilities[index])) for index in best]


def _read_picture(path: Path, height: int, width: int) -> torch.Tensor:

    check_file(path)
    with blaming(f"Cannot read {path} as a picture"), Image.open(path) as file:
        picture = ImageOps.exif_transpose(file)
        if picture.mode.startswith("I;16"):  # converting would clip it to white
            picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
        fitted = ImageOps.fit(picture.convert("RGB"), (width, height), Image.Resampling.BICUBIC)
    return torch.from_numpy(np.array(fitted, np.float32))
