"""The model that a build's settings ask for. Importing this is quick."""

from tvm_cutlass_eval.errors import InputError
from tvm_cutlass_eval.settings import QUANTIZED_DTYPES, Settings
from tvm_cutlass_eval.zoo.model import Model, UserData


def in_dtype(
    model: Model,
    settings: Settings,
    device: str | None = None,
    data: UserData | None = None,
    like: Model | None = None,
) -> Model:
    """The model itself, unless it is in floats and the dtype has 8 bits.

    It is then calibrated on `device`, which is the GPU by default if there is one, with `data` or else the
    model's own. It takes the scales of `like`, which is this function's result for another shape.
    """
    if settings.dtype not in QUANTIZED_DTYPES:
        return model
    if model.quantizes:
        own = model.quantization.dtype if model.quantization else "another type"
        if not own.endswith(settings.dtype) or settings.keep_fp16:
            raise InputError(
                f"{model.name} is quantised already, to {own}; leave out the dtype and the layers to keep, "
                "or give its float original"
            )
        return model

    import torch

    from tvm_cutlass_eval.quantization.model import QuantizedModel

    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    return QuantizedModel(model, settings, data or model.user_data, like, device)
