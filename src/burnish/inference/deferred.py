"""A session that never compiles in this process. It is private: `install` uses it so that nobody waits.

    try:
        session = DeferredSession(path_or_bytes, sess_options)  # or, later, any kind of run
    except CompilationNeeded as needed:
        send(pickle.dumps(needed.job))

Another process, with the same environment, then calls `pickle.loads(...).run()`. Once that has returned, the call that
raised succeeds. A miss imports neither onnx nor the compiler's passes, and does not wait for other processes' work.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from burnish.cache import FOLDER_VARIABLE, SIZE_VARIABLE
from burnish.compiler.frontend.content import ModelContent
from burnish.errors import BuildError, InputError, ModelError, RunError
from burnish.inference.cache.cached_model import CachedModel, CacheMiss, LookupOnlyModel, content_of
from burnish.inference.feeds import Arrays
from burnish.inference.session import InferenceSession
from burnish.inference.variants import Learnt, Variants
from burnish.options import Options

if TYPE_CHECKING:
    from burnish.compiler.frontend.reader import ModelSource


@dataclass(frozen=True, slots=True, eq=False)
class CompileJob:
    """A call that missed the cache, as a picklable value.

    It holds the model's bytes, since a program may delete the file once it has a session. External data must stay.
    """

    key: str  # of the cache entry that was missed: jobs with equal keys do the same work
    data: NDArray[np.uint8] = field(repr=False)  # Unlike a memoryview, an array can be pickled.
    path: Path | None
    where: str
    options: Options
    feed: Arrays | None = None  # of the run that missed, or None if the constructor did
    learnt: Learnt = field(default_factory=Learnt)  # It decides which variants that run asks for.

    def run(self) -> None:
        """Compile all that the call needs into the cache, or raise the `BurnishError` that says why that fails."""
        content = ModelContent(self.data.data.toreadonly(), self.path, self.where)
        self._repeat_call(CachedModel(content))
        try:
            self._repeat_call(LookupOnlyModel(content))
        except CacheMiss:
            fix = f"check that ${FOLDER_VARIABLE} can be written, and that the library is smaller than ${SIZE_VARIABLE}"
            raise BuildError("the disk cache did not keep its library", where=self.where, fix=fix) from None

    def _repeat_call(self, model: CachedModel) -> None:
        variants = Variants(model, self.options)
        if self.feed is not None:
            variants.learnt = self.learnt.copy()
            with suppress(InputError, RunError):  # These are the feed's fault, and the caller will meet them too.
                variants.run(None, dict.fromkeys(variants.inputs) | dict(self.feed))


class CompilationNeeded(Exception):
    """The call needs a library that the cache lacks. It is no `BurnishError`, because it must never reach a user."""

    def __init__(self, job: CompileJob) -> None:
        super().__init__(job)
        self.job = job


class DeferredSession(InferenceSession):
    """An `InferenceSession` that raises `CompilationNeeded` where it would compile, and stays usable afterwards.

    A refusal that is in the cache is raised at once, as the `ModelError` that it was. With the cache turned off, the
    constructor raises `OptionError`.
    """

    def _open_variants(self, source: "ModelSource", options: Options) -> Variants:
        return _DeferredVariants(source, options)


class _DeferredVariants(Variants):
    def __init__(self, source: "ModelSource", options: Options) -> None:
        if options.custom_ops or (content := content_of(source)) is None:
            cause = "only a model of up to 2 GB, with no custom operators, can be compiled in another process"
            raise ModelError(cause, where="the model", fix="give it as a path or as bytes")
        job = CompileJob("", np.frombuffer(content.data, np.uint8), content.path, content.where, options)
        try:
            super().__init__(LookupOnlyModel(content), options)
        except CacheMiss as miss:
            raise CompilationNeeded(replace(job, key=miss.key)) from None
        self._job = job if self._model else None  # It holds the model's bytes, which only a variant needs.

    def _run_variant(
        self, output_names: Sequence[str] | None, arrays: Arrays, run_options: object
    ) -> list[NDArray[Any]]:
        try:
            return super()._run_variant(output_names, arrays, run_options)
        except CacheMiss as miss:
            assert self._job
            feed = {name: array.copy() for name, array in arrays.items()}  # The caller may reuse its arrays.
            raise CompilationNeeded(replace(self._job, key=miss.key, feed=feed, learnt=self.learnt.copy())) from None
