"""Defines `burnish.compile` and `burnish.tune`. Each imports the compiler only when it is called."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from burnish.model import CompiledModel
from burnish.options import Location, Options
from burnish.pytorch import as_onnx, is_live_model

if TYPE_CHECKING:
    import torch
    from numpy.typing import ArrayLike
    from onnx import ModelProto

    from burnish.backends.registry import BackendsLike
    from burnish.compiler.linking.build_functions import BuildFunctionLike
    from burnish.tuning import Builder, CostModel, Runner, Search, TaskScheduler, TuningReport
    from burnish.tuning.scheduler import Callback

    Model: TypeAlias = str | os.PathLike[str] | bytes | ModelProto | torch.nn.Module | torch.export.ExportedProgram


def compile(
    model: "Model",
    *,
    example_inputs: object = None,
    dynamic_shapes: object = None,
    dims: Mapping[str, int | tuple[int, int]] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    target: str | Sequence[str] = "native",
    threads: int | None = None,
    name: str = "model",
    custom_ops: Mapping[str, Callable[..., Any]] | None = None,
    exact: bool = False,
    db: Location | None = None,
    records: Location | Sequence[Location] | None = None,
    hub: Location | None = None,
    backends: "BackendsLike" = "native",
    precision: str = "float32",
) -> CompiledModel:
    """Compile an ONNX model, given as a path, bytes or a ModelProto; or a module, program or .pt2 file of PyTorch's.

    Args:
        example_inputs: For a torch.nn.Module, the arguments of a call to trace: a tuple, or a dict by name.
        dynamic_shapes: Which of their dimensions stay free, as for `torch.export.export`. A string names one.
        dims: Fixes named dimensions, or bounds them as (lowest, highest). The others stay free.
        shapes: Fixes the whole shape of inputs.
        target: The CPU to compile for. A list, or "x86-64-any" or "aarch64-any", puts code for several in one library.
        threads: The count to schedule for, and the sessions' default. Default: the usable cores.
        name: The prefix of every exported C symbol.
        custom_ops: The user's operators, by "domain.OpType", written with `burnish.expr`.
        exact: Computes convolutions and products as direct sums that keep subnormal numbers.
        db: The tuning database, or "NONE". Default: the user's.
        records: Record files, which are searched after the database.
        hub: The folder or URL of pre-tuned records, or "NONE". Default: those that come with burnish.
        backends: In order of priority: as in "dnnl,c,native", or a list of names and `burnish.backends.Backend`s.
        precision: "bf16" rounds the operands of products with weights to bfloat16. The target must have that.
    """
    from burnish.compiler.pipeline import compile_model

    options = Options.of(
        dims=dims,
        shapes=shapes,
        target=target,
        threads=threads,
        name=name,
        custom_ops=custom_ops,
        exact=exact,
        db=db,
        records=records,
        hub=hub,
        backends=backends,
        precision=precision,
    )
    # The weights are read when the library is linked, and by then a module's may have changed. So it is linked now,
    # unless it is for another machine, whose linker may come only with the build function.
    is_live, can_link = is_live_model(model), options.target == "native"
    source = as_onnx(model, example_inputs, dynamic_shapes, copy_weights=is_live and not can_link)
    compiled = CompiledModel(compile_model(source, options))
    if is_live and can_link:
        compiled._store.native()
    return compiled


def tune(
    model: "Model",
    *,
    example_inputs: object = None,
    dynamic_shapes: object = None,
    time_limit: float | None = None,
    trials: int | None = None,
    inputs: "Mapping[str, ArrayLike] | None" = None,
    scheduler: "TaskScheduler | str" = "gradient",
    choose_backends: bool = False,
    build_func: "BuildFunctionLike" = "default",
    builder: "Builder | None" = None,
    runner: "Runner | None" = None,
    device: str | None = None,
    cluster: str | None = None,
    search: "Search | None" = None,
    cost_model: "CostModel | None" = None,
    callbacks: "Sequence[Callback]" = (),
    **options: Any,
) -> "TuningReport":
    """Search for faster schedules, and store them in the database, where `compile` finds them.

    Args:
        time_limit: Seconds for the whole call. Default: 300, unless `trials` is given.
        trials: The most candidates to measure.
        inputs: A feed, as for a run. Kernels are then timed at its sizes, and not at several typical ones.
        scheduler: "gradient", "round-robin" or a `burnish.tuning.TaskScheduler`.
        choose_backends: Measures each region of the `backends` against native code, and keeps the faster.
        build_func: What the default builder links candidates with.
        device: Measures on "ssh://user@host", "adb://serial" or "node://", whose CPU is then the default target.
        cluster: Builds and measures on the Ray cluster at this address, or on a private one for "local".
        builder, runner, search, cost_model: Replace those parts; see `burnish.tuning`.
        callbacks: Each is called after every round with the scheduler, the task's id and the round's trials.
        example_inputs, dynamic_shapes, options: Those of `compile`.
    """
    start = time.monotonic()
    from burnish.tuning.tuner import TunerOptions, tune_model
    from burnish.tuning.tuning_setup import SetupOptions

    setup = SetupOptions(build_func, builder, runner, device, cluster)
    reader = None if inputs is None else lambda _: inputs
    tuner = TunerOptions(time_limit, trials, scheduler, setup, search, cost_model, callbacks, choose_backends, reader)
    checked = Options.of(**options)
    return tune_model(as_onnx(model, example_inputs, dynamic_shapes), checked, tuner, start)
