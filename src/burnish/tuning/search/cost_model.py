"""The cost model, which predicts which schedules are worth measuring."""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from burnish.records.record import Decisions, Record, Work
from burnish.tuning.search.boosting import Floats, Forest, fit_forest

SLOWEST = 0.5  # failures and lower speed-ups are clipped to this, since there is no need to rank bad schedules
FEWEST_TRIALS = 16  # with fewer, the model is not trained
MOST_TRIALS = 6000  # only the newest are trained on
GROWTH = 1.5  # the model is trained again when the number of trials has grown by this factor


class CostModel(Protocol):
    def update(self, trials: Sequence[Record]) -> None: ...
    def predict(self, work: Work, schedules: Sequence[Decisions]) -> Sequence[float]:
        """Return a score for each schedule. Higher is faster."""


class XGBoostModel:
    """Boosted trees that predict the logarithm of the speed-up over the default. One model serves all tasks.

    It follows XGBoost's method, but does not use that package, whose distributions overwrite each other or need CUDA.
    """

    def __init__(self) -> None:
        self._rows: list[dict[str, float]] = []
        self._labels: list[float] = []
        self._columns: dict[str, int] = {}
        self._forest: Forest | None = None
        self._trained_on = 0

    def update(self, trials: Sequence[Record]) -> None:
        self._rows += [features(trial.work, trial.schedule) for trial in trials]
        self._labels += [math.log(max(trial.speedup or 0, SLOWEST)) for trial in trials]

    def predict(self, work: Work, schedules: Sequence[Decisions]) -> Sequence[float]:
        if len(self._rows) >= max(FEWEST_TRIALS, GROWTH * self._trained_on):
            self._train()
        if self._forest is None or not schedules:
            return [0.0] * len(schedules)
        scores: list[float] = self._forest.predict(self._matrix([features(work, s) for s in schedules])).tolist()
        return scores

    def _train(self) -> None:
        rows, labels = self._rows[-MOST_TRIALS:], np.array(self._labels[-MOST_TRIALS:])
        self._columns = {name: n for n, name in enumerate(dict.fromkeys(name for row in rows for name in row))}
        # Slow schedules weigh less, because ranking the fast ones matters most.
        weights = np.exp(2 * np.minimum(labels, 0))
        self._forest, self._trained_on = fit_forest(self._matrix(rows), labels, weights), len(self._rows)

    def _matrix(self, rows: Sequence[dict[str, float]]) -> Floats:
        matrix = np.full((len(rows), len(self._columns)), -np.inf)
        for line, row in zip(matrix, rows, strict=True):
            known = [name for name in row if name in self._columns]
            line[[self._columns[name] for name in known]] = [row[name] for name in known]
        return matrix


def features(work: Work, schedule: Decisions) -> dict[str, float]:
    """Return the work's sizes, the decisions, and products and ratios of them, which trees cannot easily learn."""
    found = {f"size {n}": float(size) for n, size in enumerate(work.sizes)} | dict(schedule)
    found["stages"] = work.form.count("|")
    batch, rows, columns, depth = (*work.sizes, 1, 1, 1, 1)[:4]
    for stage in {name.partition(".")[0] for name in schedule if "." in name}:

        def decided(*names: str, stage: str = stage) -> int:
            return math.prod(max(schedule.get(f"{stage}.{name}", 1), 1) for name in names)

        height, vectors = decided("rows"), decided("vectors")
        steps = schedule.get(f"{stage}.segment") or depth  # of the depth, at a time
        task_rows = decided("rows", "block_tiles", "row_tiles", "task_rows")
        derived = {
            "accumulators": height * vectors,
            "loads per product": (height + vectors) / (height * vectors),
            "rows per task": task_rows,
            "rows per panel": task_rows * decided("group_blocks"),
            "block size": task_rows * steps,
            "panel size": vectors * steps,
            "task size": task_rows * depth * vectors * decided("column_tiles", "panels"),
            "tasks": batch * math.ceil(rows / task_rows) * columns / (vectors * decided("panels")),
            # The padding in the last register tile, as a share of the columns, for each usual vector width.
            **{f"waste {lanes}": -columns % (vectors * lanes) / max(columns, 1) for lanes in (4, 8, 16)},
        }
        found |= {f"{stage} {name}": value for name, value in derived.items()}
    return found
