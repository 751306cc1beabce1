"""Finds the model that a user named. Naming is light: PyTorch is imported only to load."""

import difflib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tvm_cutlass_eval.errors import InputError, did_you_mean
from tvm_cutlass_eval.paths import shipped
from tvm_cutlass_eval.zoo.files import check_file
from tvm_cutlass_eval.zoo.model import Model, ModelRequest
from tvm_cutlass_eval.zoo.shapes import SeveralShapes, at_batches

LIBRARIES = ("torchvision", "timm", "hf")
_MODEL_SUFFIXES = (".onnx", ".pt2", ".py")
_WEIGHT_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors")
_OTHER_SPELLINGS = {
    "efficientnet_v2_m": "efficientnet_v2",
    "detr_r50": "detr",
    "detr_resnet50": "detr",
    "deeplabv3_mobilenet_v3_large": "deeplabv3",
    "bert": "bert_base",
    "maskrcnn_resnet50_fpn": "maskrcnn",
}


def builtin_models() -> list[str]:
    return sorted(path.stem for path in shipped("models").glob("[!_.]*.py"))


def canonical_name(source: str) -> str:
    """One spelling for each model, which `load_model` accepts too. An unknown name is an error."""
    source = source.strip()
    library, colon, name = source.partition(":")
    if colon and library.lower() in LIBRARIES:
        return f"{library.lower()}:{name.strip()}"
    spellings = {_squash(name): name for name in builtin_models()}
    spellings |= {_squash(spelling): name for spelling, name in _OTHER_SPELLINGS.items()}
    if _squash(source) in spellings:
        return spellings[_squash(source)]
    if "/" in source or "." in source or (source and Path(source[:255]).exists()):
        return source
    close = [spellings[match] for match in difflib.get_close_matches(_squash(source), spellings, n=1)]
    listed = dict.fromkeys(
        "convnext_*" if name.startswith("convnext_") else name for name in builtin_models()
    )
    raise InputError(
        f"Unknown model {source!r}.{did_you_mean(close)}\nGive one of {', '.join(listed)}, "
        "a .onnx, .pt2 or .py file, torchvision:NAME, timm:NAME or hf:NAME."
    )


def load_model(request: ModelRequest) -> Model:
    return _load_with_inputs([request])[0]


def load_at_shapes(request: ModelRequest, batches: Sequence[int] = ()) -> list[Model]:
    """The model at each shape that the request's `--shape`s give, and each of these batches."""
    try:
        models = _load_with_inputs(at_batches([request], batches))
    except SeveralShapes as several:
        requests = [replace(request, shapes=shapes) for shapes in several.each]
        models = _load_with_inputs(at_batches(requests, batches))
    return list({model.inputs: model for model in models}.values())


def _load_with_inputs(requests: Sequence[ModelRequest]) -> list[Model]:
    models = _load(requests)
    if path := requests[0].inputs:
        from tvm_cutlass_eval.zoo.user_data import open_data

        data = open_data(path, [spec.name for spec in models[0].inputs])
        for model in models:
            model.make_inputs = model.user_data = data
    return models


def _load(requests: Sequence[ModelRequest]) -> list[Model]:
    request = requests[0]
    name = canonical_name(request.source)
    library, colon, member = name.partition(":")
    is_library = bool(colon) and library in LIBRARIES
    is_builtin = name in builtin_models()
    path = shipped("models") / f"{name}.py" if is_builtin else Path(name).expanduser()
    if not is_library:
        check_model_file(path, request)
    if not is_library and path.suffix.lower() == ".onnx":
        from tvm_cutlass_eval.zoo.onnx.model import load_onnx

        return [load_onnx(path, each) for each in requests]
    if not is_library and path.suffix.lower() == ".pt2":
        from tvm_cutlass_eval.zoo.pt2_model import load_pt2

        return [load_pt2(path, each) for each in requests]

    from tvm_cutlass_eval.zoo import definition, hub, libraries

    if is_library and library == "hf":
        return definition.instantiate(hub.define(member), requests)
    if is_library:
        return definition.instantiate(libraries.define(library, member), requests)
    return definition.instantiate(definition.read_model_file(path, is_builtin), requests)


def _squash(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "").replace(" ", "")


def check_model_file(path: Path, request: ModelRequest) -> None:
    content = check_file(path)
    suffix = path.suffix.lower()
    if content == "exported program" and suffix != ".pt2":
        raise InputError(f"{path} is a torch.export archive. Rename it to end in .pt2.")
    if content == "TorchScript":
        raise InputError(f"{path} is TorchScript. Save the model with torch.export.save, or as ONNX.")
    if content in ("checkpoint", "safetensors") or suffix in _WEIGHT_SUFFIXES:
        raise InputError(
            f"{path} holds weights (a state dict or a checkpoint), not a model's graph. "
            "Name the model, and pass this file with --weights."
        )
    if suffix not in _MODEL_SUFFIXES:
        raise InputError(f"Cannot tell what kind of model {path} is. Give a .onnx, .pt2 or .py file.")
    if suffix != ".py" and request.weights.lower() not in ("random", "own"):
        raise InputError(f"{path} brings its own weights, so --weights does not apply to it.")
    if suffix == ".pt2" and content != "exported program":
        raise InputError(f"{path} is not a .pt2 archive. Write one with torch.export.save.")
