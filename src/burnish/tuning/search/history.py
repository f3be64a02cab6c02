"""Lets tasks start from what other runs, record files and the hub have found."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from burnish.records.database import Database
from burnish.records.lookup import with_microkernels_stated
from burnish.records.record import Record
from burnish.records.sources import Sources
from burnish.tuning.search.space import key_of
from burnish.tuning.tasks import TRANSIENT_FAILURES, Task
from burnish.version import CODE_REVISION

OLD_SEEDS = 4  # how many records of an older code generator to try again, for each task


def resume(tasks: Sequence[Task], database: Database) -> list[Record]:
    """Give each task its trials and its best schedule. Returns all the trials that a cost model can learn from."""
    forms = defaultdict(set)
    for task in tasks:
        forms[task.cpu, task.threads].add(task.work.form)
    related = [trial for (cpu, threads), own in forms.items() for trial in database.trials(cpu, threads, own)]
    current = _without_single_transient_failures([trial for trial in related if trial.revision == CODE_REVISION])
    choices = database.choices()
    absorb(tasks, [*current, *choices])
    older: dict[object, list[Record]] = defaultdict(list)
    for record in (*choices, *sorted(related, key=lambda trial: -(trial.speedup or 0))):
        if record.revision != CODE_REVISION and len(older[record.key]) < OLD_SEEDS:
            older[record.key].append(record)
    for task in tasks:
        task.seeds += [task.space.complete(with_microkernels_stated(record.schedule)) for record in older[task.key]]
    return current


def _without_single_transient_failures(trials: Sequence[Record]) -> list[Record]:
    """Drop a schedule's only trial if its failure may be transient, so it is tried again."""
    counts = Counter((trial.key, key_of(trial.schedule)) for trial in trials)
    return [t for t in trials if t.failure not in TRANSIENT_FAILURES or counts[t.key, key_of(t.schedule)] > 1]


def absorb(tasks: Sequence[Task], records: Iterable[Record]) -> list[Record]:
    """Give the tasks the trials that are new to them, and any choice that beats their best. Return those trials."""
    by_key, new = {task.key: task for task in tasks}, []
    for record in records:
        task = by_key.get(record.key)
        if task is None or record.revision != CODE_REVISION:
            continue
        if record.default is None and not task.has_tried(record.schedule):
            task.remember([record])
            new.append(record)
        is_choice = record.default is not None
        is_better = is_choice and (record.speedup or 1) > task.speedup
        if is_better and task.space.complete(record.schedule) == record.schedule:
            task.best, task.speedup = record.schedule, record.speedup or 1
    return new


def seed(tasks: Sequence[Task], sources: Sources) -> None:
    """Give each task schedules to try first: choices for the same work, then what tuning changed for similar work."""
    for task in tasks:
        key = task.cpu, task.threads, task.work
        task.seeds += [
            task.space.complete(with_microkernels_stated(found.record.schedule)) for found in sources.find(*key)
        ]
        for found in sources.similar(*key):
            default = found.record.default or {}
            changes = {name: value for name, value in found.record.schedule.items() if default.get(name) != value}
            task.seeds.append(task.space.complete(changes))


def share(winner: Task, tasks: Sequence[Task]) -> None:
    """Offer the decisions that just won for one task to the other tasks of the same form."""
    changes = winner.space.changes(winner.best)
    for task in tasks:
        if task is not winner and task.work.form == winner.work.form:
            task.transferred_changes[winner.name] = changes
