"""What a reader must know about cells: why one has no time, and what may have disturbed another."""

from collections.abc import Sequence

from tvm_cutlass_eval.backends.metaschedule.values import GUIDED, IMPORTED, STOCK
from tvm_cutlass_eval.records.details import Agreement, Details, Quantization
from tvm_cutlass_eval.records.record import Record
from tvm_cutlass_eval.report import text
from tvm_cutlass_eval.report.runs import Run, is_under_tuned

PARTS_ALONE = "the time is of the compiled parts alone, without proposal selection, RoIAlign and NMS"
_SEARCHES = {
    GUIDED: "this project's guided search",
    STOCK: "MetaSchedule's own evolutionary search",
    IMPORTED: "plain TVM, whose records were imported",
}


def marked_time(record: Record | None) -> str:
    return text.time_or_status(record) + " †" * bool(record and record.time_ms and is_under_tuned(record))


def notes(runs: Sequence[Run]) -> list[str]:
    """One line for each distinct remark, with the cells that it is about."""
    places: dict[str, dict[str, list[str]]] = {}
    for run in runs:
        for record in run.records:
            remarks = (
                [f"{record.status}: {record.reason}"] if record.status != "ok" else list(record.warnings)
            )
            if record.status == "ok" and is_under_tuned(record):
                remarks.append("under-tuned (†), so this time says little about MetaSchedule")
            if record.status == "ok" and record.details.tuned_on:
                remarks.append(_tuners(record.details))
            if record.status == "ok" and record.details.search_space is not None:
                remarks.append(
                    f"Hidet's search space {record.details.search_space} (0 is untuned, 2 the largest)"
                )
            if (found := record.details.detections) and record.status == "ok":
                remarks += [_agreement(found), *[PARTS_ALONE] * bool(record.time_ms)]
            if record.status == "ok":
                remarks += _stock_remarks(record.details)
            if record.details.quantization:
                remarks += quantization_remarks(record.details.quantization)
            for remark in remarks:
                places.setdefault(remark, {}).setdefault(run.label, []).append(record.label)
    return [f"{_cells(cells, runs)}: {remark}" for remark, cells in places.items()]


def quantization_remarks(found: Quantization) -> list[str]:
    if found.layers is None:
        remarks = [f"the file is quantised to {found.dtype}; what that cost is unknown without its original"]
    elif found.calibration:
        remarks = [f"{found.layers} layers are in {found.dtype}, calibrated on {found.calibration}"]
    else:
        remarks = [
            f"{found.layers} layers are in {found.dtype}, calibrated on the example inputs, "
            "which is good for timing only; give real data with --inputs"
        ]
    if found.cost is not None:
        remarks.append(f"quantising costs an error of {text.error(found.cost)} against fp32")
    if found.forced_rel_l2 is not None:
        figures = f"{text.error(found.forced_rel_l2)}, and {text.error(found.forced_tolerance)} is allowed"
        remarks.append(f"cut at each quantised tensor, the build is off by {figures}")
    return remarks


def _tuners(details: Details) -> str:
    """Records that name no search are from before there was a second."""
    searches = (_SEARCHES.get(name, name) for name in details.tuned_by or [GUIDED])
    return f"MetaSchedule's schedules, tuned by {' and by '.join(searches)}"


def _stock_remarks(details: Details) -> list[str]:
    """What ran in a stock CUTLASS cell that its name does not say."""
    remarks = []
    if details.stock_refused and details.stock_share is not None:
        counts = ", ".join(f"{len(names)} for {reason}" for reason, names in details.stock_refused.items())
        share = f"{1 - details.stock_share:.1%} of the FLOPs of the convs and matmuls"
        remarks.append(f"{share} run on our kernels (launches: {counts})")
    launches = details.stock_launches or {}
    if older := launches.get("stock_ampere"):
        which = "all" if len(launches) == 1 else older
        remarks.append(f"{which} of the templates' launches use the Ampere ones")
    return remarks


def _agreement(found: Agreement) -> str:
    means = {"box": found.box_iou, "mask": found.mask_iou}
    overlaps = [f"mean {kind} IoU {mean:.3f}" for kind, mean in means.items() if mean]
    counts = f"{found.matched} of its {found.found} detections match fp32's {found.expected}"
    return ", ".join([counts, *overlaps])


def _cells(labels_by_run: dict[str, list[str]], runs: Sequence[Run]) -> str:
    sizes = {run.label: sum(record.status != "unavailable" for record in run.records) for run in runs}
    lists = {
        run: "every cell" if len(labels) == sizes[run] > 1 else ", ".join(labels)
        for run, labels in labels_by_run.items()
    }
    if len(lists) == len(sizes) and len(set(lists.values())) == 1:
        return next(iter(lists.values()))
    return "; ".join(f"{run} ({labels})" for run, labels in lists.items())
