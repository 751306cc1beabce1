"""`inspect MODEL`: the launches of a build, without building it."""

import argparse

from tvm_cutlass_eval.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_options(parser)
    options.add_build_options(parser)
    options.add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    from tvm_cutlass_eval.bench.run.matrix import load_any, model_facts
    from tvm_cutlass_eval.quantization.request import in_dtype

    settings = options.build_settings(args)
    options.check_build_options(args, runs_here=False)
    model = in_dtype(load_any(options.model_request(args)), settings)

    from tvm_cutlass_eval import compiler
    from tvm_cutlass_eval.bench.coverage import coverage, describe_launches
    from tvm_cutlass_eval.report.coverage import describe_coverage, launch_table
    from tvm_cutlass_eval.report.terminal import describe_sources

    plan = compiler.plan(model.to_relax(), settings)
    launches = describe_launches(plan, settings)
    covered = coverage(launches)
    facts = {"schema": 1, "model": model.name, "fusion": settings.fusion, "dtype": settings.dtype}
    facts |= model_facts(model).to_json()
    options.write_json(args, facts | {"coverage": covered.to_json()} | launches.to_json())

    print(launch_table(launches.kernels))
    print(f"\n{describe_coverage(covered)}")
    if launches.kernel_sources:
        print(f"Workloads, for {launches.arch}: {describe_sources(launches.kernel_sources)}.")
    if settings.dump:
        print(f"The IR of each phase and the generated source are in {settings.dump}.")
    return 0
