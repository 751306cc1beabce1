"""Small models, and a stand-in for the slow part of their build, for the tests of built files and the API."""

import torch
from torch import nn

from tvm_cutlass_eval.measure.accuracy import relative_error
from tvm_cutlass_eval.records.details import BuildDetails
from tvm_cutlass_eval.runtime.artifact import Artifact
from tvm_cutlass_eval.runtime.manifest import Manifest, Port

TOLERANCE = 2e-3
BUSY_CYCLES = 20_000_000


class Block(nn.Module):
    """A conv with batch norm, a residual and an activation, and a result with some structure."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.conv = nn.Conv2d(16, 16, 3, padding=1)
        self.norm = nn.BatchNorm2d(16)
        self.norm.running_mean.normal_()
        self.eval()

    def forward(self, image):
        features = torch.relu(self.norm(self.conv(image)) + image)
        return {"features": features, "more": [features.mean((2, 3)), None]}


def image(seed=0, batch=2):
    return torch.randn(batch, 16, 8, 8, generator=torch.Generator().manual_seed(seed))


def hollow_artifact(model, settings, *others):
    """The manifest of each model, around a library that cannot run."""
    library = b"\x7fELF" + bytes(200)
    return Artifact.joined([Artifact(_manifest(each, settings), library) for each in (model, *others)])


def _manifest(model, settings):
    def ports(tensors):
        dtypes = [settings.element_type if each.is_floating_point() else "int64" for each in tensors]
        return tuple(
            Port("", tuple(each.shape), kind, kind) for each, kind in zip(tensors, dtypes, strict=True)
        )

    inputs = model.example_inputs(0)
    sides = ports(inputs), ports(model.reference(inputs, "cpu"))
    choices = settings.fusion, settings.dtype, settings.accumulate
    return Manifest("sm_90a", 90, *choices, *sides, 256, BuildDetails(kernel_count=3))


def assert_right(result, given, model=None):
    with torch.no_grad():
        expected = (model or Block())(given.float().cpu())
    assert result["more"][1] is None and result["features"].dtype == given.dtype
    assert relative_error(result["features"], expected["features"]) < TOLERANCE
    assert relative_error(result["more"][0], expected["more"][0]) < TOLERANCE
