"""`build MODEL -o FILE`: one file that runs with no compiler. Making it needs no GPU."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from tvm_cutlass_eval.cli import file_kinds, options
from tvm_cutlass_eval.errors import BuildError, InputError
from tvm_cutlass_eval.zoo.shapes import format_shape

if TYPE_CHECKING:
    from tvm_cutlass_eval.build_check import Checked
    from tvm_cutlass_eval.runtime.artifact import Artifact
    from tvm_cutlass_eval.runtime.manifest import Manifest
    from tvm_cutlass_eval.settings import Settings
    from tvm_cutlass_eval.zoo.model import Model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_options(parser, several_batches=True)
    options.add_output_option(
        parser,
        "-o",
        "--output",
        kind=file_kinds.BUILT,
        required=True,
        metavar="FILE",
        help="such as model.so",
    )
    options.add_build_options(parser)
    options.add_check_options(parser)
    parser.add_argument("--no-check", action="store_true", help="write the file even if the build is wrong")
    options.add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    from tvm_cutlass_eval.runtime.artifact import Artifact, looks_built, read_artifact

    settings, source, output = (
        options.build_settings(args),
        Path(args.model).expanduser(),
        args.output.resolve(),
    )
    if looks_built(source):
        raise InputError(f"{source} is a built file; give the model that it was built from")
    if output.exists() and not output.is_file():
        raise InputError(f"{args.output} is not a regular file; name another")
    options.check_build_options(args, runs_here=args.device == "cuda")

    from tvm_cutlass_eval.build_cache import cutlass_build
    from tvm_cutlass_eval.measure.samples import with_samples
    from tvm_cutlass_eval.quantization.request import in_dtype
    from tvm_cutlass_eval.report.notes import quantization_remarks
    from tvm_cutlass_eval.zoo.load import load_at_shapes

    models = load_at_shapes(options.model_request(args), args.batch or ())
    if settings.dump and models[1:]:
        raise InputError("--dump describes one shape; give one --batch, and one --shape for each input")
    options.note_replaced_weights(args)
    device = "cpu" if options.why_on_cpu(args) else "cuda"
    calibrated = in_dtype(models[0], settings, device)
    models = [calibrated, *(in_dtype(each, settings, device, like=calibrated) for each in models[1:])]
    built = read_artifact(cutlass_build(models[0], settings, *models[1:])[0])
    shapes, findings = [], []
    summary: dict[str, object] = {"schema": 1}
    for artifact, model in zip(built.each_shape(), models, strict=True):
        where = f" at {_sizes(artifact.manifest)}" if models[1:] else ""
        checked = None if args.no_check else _check(args, artifact, model, settings, where)
        shapes.append(with_samples(artifact, model, checked.reference if checked else None))
        findings.append(_describe(checked, where))
        if quantization := checked.reference.quantization(checked.forced) if checked else model.quantization:
            findings += [f"Note{where}: {remark}." for remark in quantization_remarks(quantization)]
            summary.setdefault("quantization", quantization.to_json())
    Artifact.joined(shapes).write(output)

    manifests, size = [each.manifest for each in shapes], output.stat().st_size
    first, launches = manifests[0], " or ".join(dict.fromkeys(str(x.details.kernel_count) for x in manifests))
    print(
        f"Wrote {args.output} ({size / 1e6:.1f} MB): {first.model} for {first.arch}, {first.dtype}, "
        f"{launches} kernel launches, weights: {first.weights}."
    )
    print(*findings, *_other_batches(manifests), sep="\n")
    print("Give it as MODEL on that GPU to check its kernels and time it.")
    summary |= {"file": str(output), "bytes": size, **first.to_json()}
    options.write_json(args, summary | {"shapes": [each.named_shapes for each in manifests]})
    return 0


def _sizes(manifest: Manifest) -> str:
    return ", ".join(map(format_shape, manifest.shapes))


def _other_batches(manifests: Sequence[Manifest]) -> list[str]:
    obstacles = {_sizes(each): each.batching.obstacle for each in manifests if manifests[1:]}
    if set(obstacles.values()) == {None}:
        return ["Its samples do not mix, so the Python API pads or splits any other batch."]
    return [f"No other batch runs on {sizes}, because {why}." for sizes, why in obstacles.items() if why]


def _check(
    args: argparse.Namespace, artifact: Artifact, model: Model, settings: Settings, where: str
) -> Checked:
    from tvm_cutlass_eval.build_check import check_build, gpu_for
    from tvm_cutlass_eval.measure.gpu_lock import gpu_lock

    gpu = None if options.why_on_cpu(args) else gpu_for(artifact)
    with gpu_lock(shared=True) if gpu else nullcontext():
        checked = check_build(artifact, model, settings, gpu, args.tolerance)
    if checked.verdict.status == "wrong":
        raise BuildError(
            f"the build is wrong{where} on {checked.place}, so {args.output} was not written: "
            f"{checked.verdict.reason}.\n"
            "`check --per-layer` looks for the cause, and --no-check writes the file all the same."
        )
    return checked


def _describe(checked: Checked | None, where: str) -> str:
    if checked is None:
        return f"It was not checked{where}."
    verdict = checked.verdict
    if verdict.status == "vacuous":
        return f"Its check{where} on {checked.place} was vacuous: {verdict.reason}."
    figures = f"it is off by {verdict.rel_l2:.1e}, and {verdict.tolerance:.1e} is allowed"
    passed = f"It passed its check{where} on {checked.place}: {figures}"
    return "; ".join([passed, *checked.reference.notes()]) + "."
