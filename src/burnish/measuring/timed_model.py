"""Runs a whole compiled model with a clock on every kernel."""

import os
import time
from collections import Counter, defaultdict

from burnish.compiler.ir.index import nominal
from burnish.compiler.ir.scalars import Array
from burnish.compiler.linking.bundle import Bundle
from burnish.measuring.regimes import Regime
from burnish.model import CompiledModel, temporary_library
from burnish.runtime.library import LibraryFile
from burnish.runtime.session import profile_steps

OUTSIDE = ""  # stands for a kernel's name, with the time that a run spends in no kernel


class TimedModel:
    """A model in an open session, whose runs return the time of each kernel."""

    def __init__(self, bundle: Bundle, threads: int) -> None:
        self._kernels = [row.step.name for row in bundle.rows]
        self.regions = {row.step.external: row.step.name for row in bundle.rows if row.step.external}
        tensors = {
            (row.step.name, each) for row in bundle.rows for each in row.step.arguments if each.role == "constant"
        }
        self.weight_bytes: Counter[str] = Counter()  # of each kernel, over all its calls
        for kernel, tensor in tensors:
            self.weight_bytes[kernel] += nominal(tensor.size) * tensor.dtype.itemsize
        self._threads, self._file = threads, temporary_library(bundle)
        self.library_bytes = os.fstat(self._file.descriptor).st_size
        self.model = self._model_of(self._file)
        self.session = self.model.session(threads)

    def move(self) -> None:
        """Give the weights and the session new memory, as another process would. Speed varies with where they lie."""
        self._file = temporary_library(self._file)
        self.model = self._model_of(self._file)
        self.reopen()

    def reopen(self) -> None:
        """Give only the session new memory."""
        with self.session:  # closed only afterwards, or the new session would get the same memory
            self.session = self.model.session(self._threads)

    def run(self, regime: Regime) -> dict[str, float]:
        """Run once. Return the seconds that each kernel, over all its calls, and each external region took."""
        return self._by_kernel(self._step_ns(regime))

    def run_warm(self, regime: Regime) -> dict[str, float]:
        """Run twice and time the second run, for when another model has just evicted this one from the caches."""
        self.run(regime)
        start = time.perf_counter()
        step_ns = self._step_ns(regime)
        whole_s = time.perf_counter() - start
        seconds = self._by_kernel(step_ns)
        return seconds | {OUTSIDE: max(whole_s - sum(seconds.values()), 0)}

    def _step_ns(self, regime: Regime) -> Array:
        return profile_steps(self.session, regime.outputs, regime.feeds, len(self._kernels))

    def _model_of(self, file: LibraryFile) -> CompiledModel:
        return CompiledModel(file)

    def _by_kernel(self, step_ns: Array) -> dict[str, float]:
        seconds: dict[str, float] = defaultdict(float)
        for kernel, ns in zip(self._kernels, step_ns.tolist(), strict=True):
            if kernel:
                seconds[kernel] += ns / 1e9
        return seconds
