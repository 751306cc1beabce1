"""What a plan offloads and fuses. It needs neither a GPU nor nvcc."""

from collections import Counter
from collections.abc import Iterable

from tvm_cutlass_eval.kernels import catalogue
from tvm_cutlass_eval.kernels.call import Kernel
from tvm_cutlass_eval.plan.plan import Launch, Plan
from tvm_cutlass_eval.records.coverage import Coverage, ListedLaunch, Listing
from tvm_cutlass_eval.settings import MODEL_DTYPES, Settings
from tvm_cutlass_eval.target import Target, resolve_target
from tvm_cutlass_eval.tuning.select import select_kernels

_SHORT_NAMES = {name: short for short, name in MODEL_DTYPES.items()}


def describe_launches(plan: Plan, settings: Settings) -> Listing:
    """One entry a launch, and where the choices of kernels came from."""
    target = resolve_target(settings.arch)
    selection = select_kernels(plan, target, settings)
    pairs = zip(plan.launches, selection.kernels, strict=True)
    listed = [_listed(launch, kernel, target) for launch, kernel in pairs]
    return Listing(arch=target.arch, kernel_sources=selection.sources, kernels=listed)


def coverage(listing: Listing) -> Coverage:
    entries = listing.kernels
    return Coverage(
        launches=len(entries),
        kernel_count=sum(entry.kernel_count for entry in entries),
        providers=_tally(entry.provider for entry in entries),
        operators={
            provider: _tally(entry.op for entry in entries if entry.provider == provider)
            for provider in dict.fromkeys(entry.provider for entry in entries)
        },
        fused=_tally(
            " + ".join(entry.epilogue) for entry in entries if entry.epilogue and entry.op != "elementwise"
        ),
        flops=sum(entry.flops for entry in entries),
        cutlass_flops=sum(entry.flops for entry in entries if entry.provider == "cutlass"),
    )


def _listed(launch: Launch, kernel: Kernel, target: Target) -> ListedLaunch:
    workload = launch.workload
    return ListedLaunch(
        op=workload.op,
        provider=catalogue.provider(workload),
        epilogue=list(workload.epilogue_steps),
        layers=list(launch.layers),
        inputs=[list(view.shape) for view in launch.inputs],
        outputs=[list(view.shape) for view in launch.outputs],
        dtype=_SHORT_NAMES.get(workload.dtype, workload.dtype),
        flops=workload.flops,
        kernel_count=len(catalogue.bind(launch, kernel, target)),
        lane=launch.lane,
        reason=launch.reason,
        workload=workload.to_json(),
        kernel=str(kernel),
    )


def _tally(names: Iterable[str]) -> dict[str, int]:
    return dict(Counter(names).most_common())
