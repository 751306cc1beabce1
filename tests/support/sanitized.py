"""What compute-sanitizer watches: each kernel on odd sizes, then a small network on its lanes and arena."""

from dataclasses import replace

import torch
from torchvision.models.resnet import Bottleneck, ResNet

from tests.support.eight_bit_cases import SANITIZED
from tests.support.indexed_cases import LAUNCHES
from tests.support.kernel_cases import (
    OTHERS,
    attention,
    back_to_back,
    bottleneck,
    broadcast_attention,
    conv,
    copies,
    depthwise,
    excited,
    some_kernels,
    whole_stem,
)
from tvm_cutlass_eval import compiler
from tvm_cutlass_eval.byoc.cutlass import bind_plan
from tvm_cutlass_eval.kernels import catalogue
from tvm_cutlass_eval.link.program import Program
from tvm_cutlass_eval.plan.plan import Plan, View
from tvm_cutlass_eval.settings import Settings
from tvm_cutlass_eval.target import resolve_target
from tvm_cutlass_eval.tuning.examples import example_launch
from tvm_cutlass_eval.zoo.torch_model import wrap_module


def alone(launch, kernel, target):
    sides = ([view for view in launch.inputs if view.buffer.kind != "constant"], launch.outputs)
    inputs, outputs = (tuple(View.dense(v.buffer, (v.buffer.elements,)) for v in side) for side in sides)
    return Plan(inputs, outputs, (launch,)), [catalogue.bind(launch, kernel, target)]


def programs(target):
    """Plans with their calls."""
    extra = [depthwise((15, 13), 140), excited((7, 7), 1048, 43), back_to_back(333, (64, 256, 61))]
    # Their blocks each take several works.
    extra += [
        replace(attention(130, 770, 32), batch=9, heads=8),
        whole_stem((150, 130), (3, 24), 7, (3, 2, 1), batch=40),
    ]
    extra += [bottleneck((50, 61), (24, 64, 128, 61), batch=7)]
    for launch in [
        *(example_launch(each) for each in (*OTHERS.values(), *extra)),
        *SANITIZED,
        *copies(),
        *LAUNCHES.values(),
        *broadcast_attention(),
    ]:
        yield from (alone(launch, kernel, target) for kernel in some_kernels(launch, target))
    # A block takes several tiles only when they outnumber the SMs.
    launch = example_launch(conv((150, 131), (16, 40), batch=1))
    by_teams = {
        dict(each.parameters).get("teams"): each for each in catalogue.candidates(launch, target)[::-1]
    }
    yield from (alone(launch, kernel, target) for kernel in by_teams.values())
    model = wrap_module(ResNet(Bottleneck, [1, 1, 1, 1], num_classes=10).eval(), (torch.randn(1, 3, 33, 35),))
    settings = Settings(arch=target.arch)
    plan = compiler.plan(model.to_relax(), settings)
    yield plan, bind_plan(plan, settings).calls


if __name__ == "__main__":
    count = 0
    for plan, calls in programs(resolve_target(None)):
        views = (*plan.inputs, *plan.outputs)
        tensors = [torch.randn(view.shape).to(getattr(torch, view.dtype)).cuda() for view in views]
        with Program(plan, calls) as program:
            program.run(tensors)
            torch.cuda.synchronize()
        count += sum(map(len, calls))
    print(f"{count} kernels ran")
