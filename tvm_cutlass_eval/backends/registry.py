"""The backends by name, and all that commands and reports know of them. One is imported only when opened."""

from __future__ import annotations

import difflib
import importlib
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, cast

from tvm_cutlass_eval.errors import InputError

if TYPE_CHECKING:
    from tvm_cutlass_eval.backends.protocol import Backend

# PyTorch keeps no build: each process picks cuDNN's plans anew, by one noisy timing each, and eager is bound
# by the host. No run's own spread shows that. This covers what repeated runs on one H100 differed by.
_PYTORCH_RERUN_NOISE = 0.07


@dataclass(frozen=True)
class BackendSpec:
    name: str
    module: str
    # A class in the module, and its arguments. Without one, the module itself is the backend.
    factory: str = ""
    arguments: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()
    takes_variant: bool = False  # NAME:VARIANT passes VARIANT as the factory's argument

    # Which of the fusion levels that were asked for get a cell. "own" is one cell that fuses as it sees fit.
    fusion_cells: Literal["each", "highest", "own"] = "own"
    accumulates: bool = False  # it follows --accumulate
    runs_8_bits: bool = False
    isolated: bool = True  # it builds in a process of its own; otherwise in the one that times it
    delays_its_row: bool = False  # it is not isolated, and its build is slow
    alters_dynamo: bool = False  # for its whole process, so a row builds it last

    lists_launches: bool = False  # its build is a built file that can be profiled launch by launch
    provider: str = "library"  # otherwise, of the kernels whose names say nothing else
    needs_tuning: bool = False  # its time counts only if its record says that no task is untuned
    rerun_noise: float = 0  # what its times differ by between runs, beyond their spreads

    label: str = ""  # its column's heading. Columns without one come last, under their names.
    colours: tuple[str, ...] = ()  # one, or one for each fusion level if it has a cell for each

    @property
    def is_ours(self) -> bool:
        """Every other backend is its peer."""
        return self.name == OURS.name

    @property
    def fuses(self) -> bool:
        """It follows --fusion."""
        return self.fusion_cells != "own"

    @property
    def has_each_level(self) -> bool:
        return self.fusion_cells == "each"

    def open(self) -> Backend:
        module = importlib.import_module(self.module, __package__)
        return cast("Backend", getattr(module, self.factory)(*self.arguments) if self.factory else module)


# In the order of the table's columns.
BACKENDS = {
    spec.name: spec
    for spec in (
        BackendSpec(
            "cutlass",
            ".cutlass",
            fusion_cells="each",
            accumulates=True,
            runs_8_bits=True,
            lists_launches=True,
            label="CUTLASS",
            colours=("#b5ddcc", "#62b394", "#1b7f5c"),
        ),
        BackendSpec(
            "cutlass-stock",
            ".cutlass_stock.backend",
            aliases=("stock",),
            fusion_cells="each",
            accumulates=True,
            lists_launches=True,
            label="Stock CUTLASS",
            colours=("#d5c8ea", "#a68bd0", "#6f4aa5"),
        ),
        BackendSpec(
            "cudnn",
            ".cudnn.backend",
            fusion_cells="highest",
            accumulates=True,
            lists_launches=True,
            label="cuDNN",
            colours=("#e69f00",),
        ),
        BackendSpec(
            "autotvm",
            ".metaschedule.backend",
            aliases=("metaschedule",),
            accumulates=True,
            provider="tvm",
            needs_tuning=True,
            label="MetaSchedule",
            colours=("#cc79a7",),
        ),
        BackendSpec(
            "tensorrt",
            ".tensorrt.backend",
            aliases=("trt",),
            runs_8_bits=True,
            provider="tensorrt",
            label="TensorRT",
            colours=("#8c6d31",),
        ),
        BackendSpec(
            "torch-eager",
            ".torch.peers",
            "EagerPeer",
            aliases=("eager",),
            isolated=False,
            rerun_noise=_PYTORCH_RERUN_NOISE,
            colours=("#9aa5b1",),
        ),
        BackendSpec(
            "torch-graph",
            ".torch.peers",
            "CudaGraphPeer",
            isolated=False,
            rerun_noise=_PYTORCH_RERUN_NOISE,
            colours=("#56b4e9",),
        ),
        BackendSpec(
            "torch-compile",
            ".torch.compiled",
            "CompiledPeer",
            ("default",),
            aliases=("inductor",),
            takes_variant=True,
            # PyTorch does not cache the tracing of a frozen graph, so a builder process would only repeat it.
            isolated=False,
            delays_its_row=True,
            rerun_noise=_PYTORCH_RERUN_NOISE,
            colours=("#0b5fa5",),
        ),
    )
}
OURS = BACKENDS["cutlass"]
STOCK = BACKENDS["cutlass-stock"]  # the published table's CUTLASS
HEADLINE_PEER = BACKENDS["torch-compile"]  # reports give the speed-up over it, fastest or not


def find_backend(text: str) -> BackendSpec:
    """Takes a name or an alias in any letter case, or `torch-compile:NAME` for a mode or a Dynamo backend."""
    word, colon, variant = text.strip().partition(":")
    name = word.lower().replace("_", "-").replace(".", "-")
    spellings = BACKENDS | {alias: spec for spec in BACKENDS.values() for alias in spec.aliases}
    if name not in spellings:
        near = difflib.get_close_matches(name, spellings, n=1)
        remedy = f"did you mean {near[0]}?" if near else f"choose from {', '.join(BACKENDS)}"
        raise InputError(f"unknown backend {text!r}; {remedy}")
    if not colon:
        return spellings[name]
    if not (spellings[name].takes_variant and variant):
        takers = " or ".join(spec.name for spec in BACKENDS.values() if spec.takes_variant)
        raise InputError(f"unknown backend {text!r}; only {takers} takes a :NAME, such as :max-autotune")
    return spec_of(f"{spellings[name].name}:{variant}")


def spec_of(name: str) -> BackendSpec:
    """Of the backend that a record names. One that this release does not know gets the defaults."""
    base, _, variant = name.partition(":")
    if variant and base in BACKENDS and BACKENDS[base].takes_variant:
        spec = replace(BACKENDS[base], name=name, arguments=(variant,), label="", colours=())
        if variant.startswith("hidet"):  # its import makes Dynamo break graphs at operators that Hidet lacks
            return replace(spec, module=".torch.hidet", factory="HidetPeer", alters_dynamo=True)
        return spec
    return BACKENDS.get(name) or BackendSpec(name, module="")
