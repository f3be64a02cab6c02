"""The price of larger weights: a schedule that enlarges the library must save time in proportion."""

from collections import defaultdict
from collections.abc import Sequence
from operator import truediv
from statistics import geometric_mean, mean

from burnish.compiler.ir.program import Program
from burnish.records.describe import describe
from burnish.tuning.tasks import Task
from burnish.tuning.validation.benchmark import ModelBenchmark, kernel_names

SIZE_PRICE = 0.2  # each 5% that is added to the library must save 1% of the model's time


def price_weights(tasks: Sequence[Task], program: Program, benchmark: ModelBenchmark | None) -> None:
    """Set each task's `byte_price`, and its `profiled_seconds` if the untuned model has run.

    If it has not, a task's share of the time is taken to be its share of the arithmetic. A task that only some of the
    runs have, as a language model's prompt has its own attention, gets the `weight` of its mean share of them all.
    """
    works = {kernel: describe(kernel).text for kernel in program.kernels}
    copies = defaultdict(set)  # the distinct weights of each work's calls
    for call in program.calls:
        copies[works[call.kernel]].add(tuple(tensor for tensor in call.arguments if tensor.role == "constant"))
    if benchmark and benchmark.profiles:
        names, profiles = kernel_names(program), benchmark.profiles
        totals = [sum(profile.values()) for profile in profiles]
        total, library_bytes = geometric_mean(totals), benchmark.untuned.library_bytes
        for task in tasks:
            times = [sum(profile.get(name, 0) for name in names[task.work.text]) for profile in profiles]
            task.profiled_seconds = geometric_mean([each for each in times if each] or [1e-9]) / task.weight
            if any(times) and not all(times):
                task.weight = total * mean(map(truediv, times, totals)) / task.profiled_seconds
        shares = [task.weight * task.profiled_seconds for task in tasks]
    else:
        shares = [task.weight * task.flop for task in tasks]
        total = sum(shares)
        library_bytes = sum(len(copies[task.work.text]) * task.space.weight_bytes({}) for task in tasks)
    for task, share in zip(tasks, shares, strict=True):
        task.byte_price = SIZE_PRICE * len(copies[task.work.text]) / max(library_bytes, 1) * total / share
