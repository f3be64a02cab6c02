"""Lets tasks start from what earlier runs, record files and the hub have found."""

from collections import defaultdict
from collections.abc import Sequence

from burnish.records.database import Database
from burnish.records.record import Record
from burnish.records.sources import Sources
from burnish.tuning.tasks import Task
from burnish.version import CODE_REVISION

OLD_SEEDS = 4  # of the trials that an older code generator ran


def resume(tasks: Sequence[Task], database: Database) -> list[Record]:
    """Give each task its trials and its best schedule. Returns all the trials that a cost model can learn from."""
    forms = defaultdict(set)
    for task in tasks:
        forms[task.cpu, task.threads].add(task.work.form)
    related = [trial for (cpu, threads), own in forms.items() for trial in database.trials(cpu, threads, own)]
    trials = defaultdict(list)
    for trial in related:
        trials[trial.cpu, trial.threads, trial.work.text, trial.revision == CODE_REVISION].append(trial)
    choices = {(choice.cpu, choice.threads, choice.work.text): choice for choice in database.choices()}
    for task in tasks:
        key = task.cpu, task.threads, task.work.text
        task.remember(trial for trial in trials[*key, True] if not task.has_tried(trial.schedule))
        older = sorted(trials[*key, False], key=lambda trial: -(trial.speedup or 0))[:OLD_SEEDS]
        if choice := choices.get(key):
            if choice.revision == CODE_REVISION and task.space.complete(choice.schedule) == choice.schedule:
                task.best, task.speedup = choice.schedule, choice.speedup or 1
            else:
                older.insert(0, choice)
        task.seeds += [task.space.complete(record.schedule) for record in older]
    return [trial for trial in related if trial.revision == CODE_REVISION]


def seed(tasks: Sequence[Task], sources: Sources) -> None:
    """Choices for the same work come first, then what tuning changed for similar work."""
    for task in tasks:
        key = task.cpu, task.threads, task.work
        task.seeds += [task.space.complete(found.record.schedule) for found in sources.find(*key)]
        for record in (found.record for found in sources.similar(*key)):
            task.seeds.append(task.space.complete(dict(record.schedule.items() - (record.default or {}).items())))


def share(winner: Task, tasks: Sequence[Task]) -> None:
    """What has just won for one task is worth a trial in those of its form."""
    changes = winner.space.changes(winner.best)
    for task in tasks:
        if task is not winner and task.work.form == winner.work.form:
            task.lessons[winner.name] = changes
