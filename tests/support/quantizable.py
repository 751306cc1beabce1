"""Small float models to quantise."""

import torch
from torch import nn

from tvm_cutlass_eval.quantization.request import in_dtype
from tvm_cutlass_eval.settings import Settings
from tvm_cutlass_eval.zoo.torch_model import wrap_module

SHAPE = (2, 3, 12, 12)


class Residual(nn.Module):
    """A narrow stem, a residual block with batch norm, a depthwise conv and a classifier."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 32, 3, padding=1)
        self.block = nn.Sequential(
            nn.Conv2d(32, 16, 1), nn.ReLU(), nn.Conv2d(16, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32)
        )
        self.depthwise = nn.Conv2d(32, 32, 3, groups=32)
        self.head = nn.Linear(32 * 16, 48)
        nn.init.uniform_(self.block[3].weight, -4, 4)

    def forward(self, x):
        x = nn.functional.max_pool2d(self.stem(x).relu(), 2)
        return self.head(self.depthwise((x + self.block(x)).relu()).flatten(1))


def quantized(dtype, module=None, inputs=None, data=None, **options):
    """The quantised model, and its settings."""
    settings = Settings(dtype=dtype, arch="sm_90a", **options)
    model = wrap_module(module or Residual(), torch.randn(SHAPE) if inputs is None else inputs)
    return in_dtype(model, settings, "cpu", data), settings


def model_file(folder):
    path = folder / "net.py"
    path.write_text(
        "from tests.support.quantizable import Residual as create\n\nINPUTS = {'x': ('batch', 3, 12, 12)}\n"
    )
    return path
