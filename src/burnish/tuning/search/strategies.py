"""Chooses the candidates of a task's next round."""

from collections.abc import Iterable, Sequence
from random import Random
from typing import Protocol

from burnish.records.record import Decisions
from burnish.tuning.search.cost_model import CostModel
from burnish.tuning.search.space import ScheduleKey, key_of, slow_parts
from burnish.tuning.tasks import Task

PARENTS = 8
DONORS = 16  # the fastest schedules, whose stages are spliced
OFFSPRING = 24  # in each generation, at least
GENERATIONS = 2
CROSSOVER_CHANCE = 0.3
SLOW_SHARE = 10  # one in so many candidates of a round may be slow to build, while there are others
ATTEMPTS = 200  # random draws without an untried schedule, after which the space counts as exhausted


class Search(Protocol):
    def propose(self, task: Task, count: int, cost_model: CostModel) -> Sequence[Decisions]:
        """Return up to `count` schedules that the task has not tried. An empty list ends the task."""


def untried(task: Task, schedules: Iterable[Decisions], count: int | None = None) -> list[Decisions]:
    """Return the first `count` distinct schedules that are neither tried nor the default."""
    found: dict[ScheduleKey, Decisions] = {}
    for schedule in schedules:
        if len(found) == count:
            break
        if not task.has_tried(schedule) and schedule != task.space.default:
            found[key_of(schedule)] = schedule
    return list(found.values())


def _few_slow_first(task: Task, schedules: Sequence[Decisions], most: int) -> list[Decisions]:
    """Move the schedules that are slow to build to the end, except for the first `most`."""
    built = slow_parts(task.space.default).union(*(slow_parts(trial.schedule) for trial in task.trials))
    late = [schedule for schedule in schedules if not slow_parts(schedule) <= built][most:]
    return [schedule for schedule in schedules if schedule not in late] + late


class RandomSearch:
    """Draws every decision uniformly at random. It is the baseline for other searches."""

    def __init__(self, seed: int = 0) -> None:
        self._random = Random(seed)

    def propose(self, task: Task, count: int, cost_model: CostModel) -> Sequence[Decisions]:
        draws = (task.space.random(self._random) for _ in range(ATTEMPTS + 4 * len(task.trials)))
        return untried(task, draws, count)


class EvolutionarySearch:
    """Mutates and crosses the fastest schedules, and tries the best one's neighbours.

    The cost model picks which of these are measured. The best one's structural flips always are, and come first.
    """

    def __init__(self, seed: int = 0) -> None:
        self._random = Random(seed)
        self._random_search = RandomSearch(seed)

    def propose(self, task: Task, count: int, cost_model: CostModel) -> Sequence[Decisions]:
        space, random = task.space, self._random

        def ranked(schedules: Iterable[Decisions]) -> list[Decisions]:
            new = untried(task, filter(task.may_pay, schedules))
            random.shuffle(new)  # breaks ties, as when the model is untrained
            scores = cost_model.predict(task.work, new)
            return [new[place] for place in sorted(range(len(new)), key=lambda place: -scores[place])]

        def child(parents: Sequence[Decisions]) -> Decisions:
            first, second = random.choices(parents, [1 / rank for rank in range(1, len(parents) + 1)], k=2)
            if random.random() < CROSSOVER_CHANCE:
                first = space.cross(first, second, random)
                if not task.has_tried(first) and first != space.default:
                    return first  # quick to build, if its stages are its parents'
            return space.mutate(first, random)

        measured = sorted((trial for trial in task.trials if trial.speedup), key=task.merit, reverse=True)
        parents = [task.best, *(trial.schedule for trial in measured[:PARENTS])]
        offspring: list[Decisions] = [space.complete(changes) for changes in task.transferred_changes.values()]
        for _ in range(GENERATIONS):
            children = (child([task.best, *offspring[:PARENTS], *parents]) for _ in range(max(OFFSPRING, count)))
            offspring = ranked([*offspring, *children])
        flips = ranked(space.flips(task.best))[: (count + 1) // 2]
        steps = ranked(space.neighbours(task.best))
        # A sixth of the round bypasses the cost model, which would otherwise never learn where it is wrong.
        mutants = (space.mutate(child(parents), random) for _ in range(ATTEMPTS))
        explorations = untried(task, filter(task.may_pay, mutants), count // 6)
        donors = [task.best, *(trial.schedule for trial in measured[:DONORS])]
        splices = ranked(space.splice(donors, random) for _ in range(2 * count))[: count // 2]
        others = untried(task, [*splices, *steps[: count // 3], *explorations, *offspring, *steps])
        chosen = untried(task, [*task.seeds, *flips, *_few_slow_first(task, others, -(-count // SLOW_SHARE))], count)
        return chosen or self._random_search.propose(task, count, cost_model)
