"""Counts how often a classifier in 8 bits gives fp32's top class, on crops of photographs.

    python tools/top_class_agreement.py resnet50 int8 photographs/

Every other photograph, by name, calibrates, and the rest are judged. fp32 is confident where it gives its
top class a probability of at least one half. The crops have no labels, so this is no measure of accuracy.
"""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from PIL import Image
from torchvision.transforms import RandomResizedCrop

from tvm_cutlass_eval import compiler
from tvm_cutlass_eval.quantization.request import in_dtype
from tvm_cutlass_eval.runtime.graph import GraphRunner
from tvm_cutlass_eval.settings import QUANTIZED_DTYPES, Settings
from tvm_cutlass_eval.zoo.load import load_model
from tvm_cutlass_eval.zoo.model import ModelRequest
from tvm_cutlass_eval.zoo.picture_folder import PictureFolder

CONFIDENT = 0.5


def crops_of(photographs: Sequence[Path], count: int, folder: Path) -> PictureFolder:
    folder.mkdir()
    crop = RandomResizedCrop(224, scale=(0.2, 1))
    for path in photographs:
        with Image.open(path) as file:
            for number in range(count):
                crop(file.convert("RGB")).save(folder / f"{path.stem}-{number}.bmp")
    return PictureFolder(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("dtype", choices=QUANTIZED_DTYPES)
    parser.add_argument("photographs", type=Path)
    parser.add_argument("--weights", default="pretrained")
    parser.add_argument("--keep-fp16", nargs="+", default=[], metavar="NAME")
    parser.add_argument("--crops", type=int, default=32, help="of each photograph; it is the batch too")
    args = parser.parse_args()
    photographs = sorted(args.photographs.glob("*.*"))
    if len(photographs) < 2:
        parser.error(f"{args.photographs} must be a folder with at least two photographs")

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    settings = Settings(dtype=args.dtype, keep_fp16=tuple(args.keep_fp16))
    model = load_model(ModelRequest(args.model, args.crops, weights=args.weights))
    with tempfile.TemporaryDirectory() as folder:
        calibration = crops_of(photographs[::2], args.crops, Path(folder, "calibration"))
        batches = list(crops_of(photographs[1::2], args.crops, Path(folder, "judged")).batches(model.inputs))
        imported = in_dtype(model, settings, device, calibration).to_relax()
    if device == "cuda":
        run = GraphRunner(compiler.build(imported, settings)).infer
        place = torch.cuda.get_device_name()
    else:
        run, place = compiler.build_for_cpu(imported, settings), "CPU executor"

    ours = torch.cat([run(inputs)[0].argmax(1).cpu() for inputs in batches])
    share, theirs = torch.cat([model.reference(inputs, device)[0] for inputs in batches]).softmax(1).max(1)
    agrees, confident = ours == theirs, share >= CONFIDENT
    print(
        f"{model.name} in {args.dtype} on the {place}, calibrated on {calibration.count} crops of "
        f"{len(photographs[::2])} photographs. On {len(ours)} crops of {len(photographs[1::2])} others it "
        f"gives fp32's top class for {int(agrees.sum())}, and for {int(agrees[confident].sum())} of the "
        f"{int(confident.sum())} where fp32 is confident."
    )


if __name__ == "__main__":
    main()
