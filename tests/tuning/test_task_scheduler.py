"""The scheduler, the search and the cost model, on made-up timings and a made-up clock."""

import io
import math
import random
from concurrent.futures import Future
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import pytest
from fakes import Fake, by_flop, finished, layers
from models import dense, encoder, normal, parse

import burnish
from burnish import tuning
from burnish.tuning import rounds, scheduler
from burnish.tuning.search.space import key_of

WIDTHS = (32, 48, 200, 200, 200, 24)  # tasks of 1,536, 9,600, 2 x 40,000 and 4,800 products for each row


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """It moves one second for each reading."""
    ticks = count()
    fake = SimpleNamespace(monotonic=lambda: float(next(ticks)))
    for module in (scheduler, rounds):
        monkeypatch.setattr(module, "time", fake)
    return fake


def tasks_of(model=None, **options):
    return tuning.extract_tasks(model or layers(*WIDTHS), target="x86-64-v3", threads=2, **options)


def run_rounds(kind, tasks, fake=None, **how):
    """The ids of the tasks, round by round."""
    order = []
    chosen = tuning.create(kind) if isinstance(kind, str) else kind
    how = {"trials_per_round": 4, "search": tuning.RandomSearch()} | (fake or Fake()).parts | how
    chosen.tune(tasks, callbacks=[lambda _, task_id, trials: order.append(task_id)], **how)
    return order


def bowl(work, schedule):
    """Fastest at one schedule that is far from the default in every decision."""
    best = {
        "vectors": 3,
        "rows": 3,
        "block_tiles": 2,
        "group_blocks": 2,
        "unroll": 1,
        "prefetch": 1,
        "loop_epilogue": 1,
    }
    misses = (
        abs(math.log2((schedule.get(f"contraction.{name}", 1) + 1) / (value + 1))) for name, value in best.items()
    )
    return by_flop(work, schedule) * (1 + sum(misses) / 10)


def test_one_task_for_each_distinct_kernel_weighted_by_its_calls():
    assert [(task.weight, round(task.flop)) for task in tasks_of()] == [
        (weight, 2 * 40 * products) for weight, products in [(1, 1536), (1, 9600), (2, 40000), (1, 4800)]
    ]


@pytest.mark.parametrize(
    ("dims", "sizes"),
    [({}, [1, 16, 128, 512]), ({"rows": (1, 512)}, [1, 16, 128, 512]), ({"rows": (4, 8)}, [4, 5, 7, 8])],
)
def test_a_free_extent_is_measured_across_its_range(dims, sizes):
    (task,) = tasks_of(dense(), dims=dims)
    assert task.workload.samples == tuple((size,) for size in sizes)


def test_a_batch_stays_small_and_sizes_obey_the_models_checks():
    text = """g (float[b, p] past, float[b, n] new, float[b, t] mask) => (y) {
        all = Concat<axis=1>(past, new)  e = Add(all, mask)  y = Softmax(e) }"""
    samples = tasks_of(parse(text))[-1].workload.samples  # of the broadcast length, and of b, p and n
    assert samples == tuple((2 * size, 1, size, size) for size in (1, 16, 128, 512))


def test_every_step_through_a_space_gives_a_legal_schedule():
    rng = random.Random(0)
    for space in (task.space for task in tasks_of(encoder())):
        for _ in range(10):
            first, second = space.random(rng), space.random(rng)
            assert space.complete(space.changes(first)) == first != space.mutate(first, rng)
            for schedule in (space.mutate(first, rng), space.cross(first, second, rng), *space.neighbours(first)):
                assert all(schedule[name] in options for name, options in space.options(schedule).items())
                assert space.complete(schedule) == schedule


def convolution():
    text = "g (float[1, 64, 28, 28] x) => (y) { y = Conv<pads=[1, 1, 1, 1]>(x, w) }"
    (task,) = (task for task in tasks_of(parse(text, w=normal(64, 64, 3, 3))) if "winograd" in task.best)
    return task


def test_a_structural_edit_resets_the_decisions_that_depend_on_it_and_no_others():
    space = convolution().space
    tuned = space.complete({"contraction.unroll": 1, "map2.row_tiles": 1})
    assert space.changes(space.edit(tuned, "winograd", 2)) == {"winograd": 2}
    assert space.changes(space.edit(tuned, "contraction.rows", 2)) == space.changes(tuned) | {"contraction.rows": 2}
    space = tasks_of(layers(512, 512, rows=128))[0].space
    tuned = space.complete({"strassen": 1, "contraction.vectors": 2, "contraction.unroll": 1, "map2.row_tiles": 1})
    expected = {"strassen": 1, "contraction.vectors": 2, "contraction.segment": 128, "map2.row_tiles": 1}
    assert space.edit(tuned, "contraction.segment", 128) == space.complete(expected)


@pytest.mark.parametrize(
    ("make", "flips"),
    [
        (convolution, [{"winograd": 0}, {"winograd": 2}]),
        (lambda: tasks_of(layers(512, 512, rows=128))[0], [{"strassen": 1}, {"contraction.pairing": 1}]),
    ],
)
def test_the_first_round_flips_the_structural_decisions(make, flips):
    task = make()
    proposed = tuning.EvolutionarySearch().propose(task, 15, tuning.XGBoostModel())
    assert all(task.space.complete(flip) in proposed for flip in flips)


def test_a_splice_takes_whole_stages_from_the_parents_that_have_the_same_algorithm():
    space, kernel = convolution().space, {"winograd": 2, "tile_axes": 0}
    first = space.complete(kernel | {"contraction.unroll": 1, "contraction.rows": 2})
    second, other = space.complete(kernel | {"map2.row_tiles": 1}), space.complete({"winograd": 0})
    splices = {key_of(space.splice([first, second, other], random.Random(seed))) for seed in range(40)}
    mixed = space.complete(kernel), first | {"map2.row_tiles": 1}
    assert splices == set(map(key_of, (first, second, *mixed)))


def test_round_robin_takes_turns_and_holds_to_the_limits():
    tasks = tasks_of()
    assert run_rounds("round-robin", tasks, max_trials=26) == [0, 1, 2, 3, 0, 1, 2]
    assert [len(task.trials) for task in tasks] == [8, 8, 6, 4]
    run_rounds("round-robin", tasks := tasks_of(), max_trials_per_task=5)
    assert [(len(task.trials), task.ended) for task in tasks] == [(5, True)] * 4


def test_a_small_budget_goes_to_the_heaviest_tasks():
    assert run_rounds("gradient", tasks_of(), max_trials=8) == [2, 2]
    assert run_rounds("gradient", tasks_of(), weights=[1000, 1, 1, 1], max_trials=8) == [0, 0]


def test_a_task_whose_rounds_are_slow_gets_fewer(clock):
    class Slow(Fake):
        def run(self, job):
            for _ in range(20 * (job.workload is tasks[0].workload)):
                clock.monotonic()
            return super().run(job)

    tasks = tasks_of(layers(48, 96, 48))
    fair = run_rounds("gradient", tasks, Fake(), max_trials=80)
    assert abs(fair.count(0) - fair.count(1)) <= 1
    tasks = tasks_of(layers(48, 96, 48))
    order = run_rounds("gradient", tasks, Slow(), max_trials=80)
    assert 0 < order.count(0) < fair.count(0) - 1


@pytest.mark.parametrize(
    ("exact", "flop_per_s", "ends"), [(True, 2e10, True), (False, 2e10, False), (False, 1.5e10, True)]
)
def test_a_task_ends_at_its_roofline_which_pairing_raises_by_a_third(exact, flop_per_s, ends):
    def seconds(work, schedule):
        return by_flop(work, schedule) * (1.01 if work.sizes[2:] == (200, 200) else 2)

    tasks = tasks_of(exact=exact)
    assert (run_rounds("gradient", tasks, Fake(seconds, flop_per_s), max_trials=40).count(2) == 1) == ends
    assert [task.ended for task in tasks] == [False, False, ends, False]


def test_a_roofline_that_a_task_beats_is_raised():
    tasks = tasks_of()
    run_rounds("gradient", tasks, Fake(flop_per_s=1e9), max_trials=40)
    assert not any(task.ended for task in tasks)


def test_a_failed_first_round_does_not_starve_a_task():
    failures = ["build"] * 4
    tasks = tasks_of()
    order = run_rounds(
        "gradient", tasks, Fake(lambda *job: failures.pop() if failures else by_flop(*job)), max_trials=8
    )
    assert order == [2, 2, 2]
    assert (tasks[2].build_errors, tasks[2].last_error, len(tasks[2].trials)) == (1, "build: as planned", 8)


def test_a_task_that_never_runs_ends():
    tasks = tasks_of(dense())
    assert run_rounds("gradient", tasks, Fake(lambda *_: "load")) == [0, 0, 0]
    assert (tasks[0].ended, tasks[0].run_errors, tasks[0].trials) == (True, 3, [])


def test_failures_are_typed_counted_and_never_chosen():
    kinds = {1: "build", 2: "build timeout", 3: "load", 4: "run", 5: "run timeout", 7: "wrong answer"}
    (task,) = tasks = tasks_of(layers(32, 48, rows=420))

    def rows(schedule):
        return schedule.get("contraction.rows", 1)

    fake = Fake(lambda work, schedule: kinds.get(rows(schedule)) or 1 / rows(schedule))
    run_rounds("gradient", tasks, fake, max_trials=96, trials_per_round=16)
    assert all(trial.failure == kinds.get(rows(trial.schedule)) for trial in task.trials)
    assert {trial.failure for trial in task.trials} == {None, *kinds.values()}
    assert task.build_errors == sum((trial.failure or "").startswith("build") for trial in task.trials)
    assert task.build_errors + task.run_errors == sum(trial.failure is not None for trial in task.trials)
    assert task.best["contraction.rows"] > 7


def test_a_lucky_timing_does_not_survive_the_final():
    class Lucky(Fake):
        def run(self, job):
            return super().run(job) if job.thorough else finished(tuning.RunResult(1.0, 1.5))

    run_rounds("gradient", tasks := tasks_of(dense()), Lucky(), max_trials=12)
    assert (tasks[0].best, tasks[0].speedup) == (tasks[0].space.default, 1)


def test_the_time_limit_ends_the_run_and_gives_up_what_hangs(clock, monkeypatch):
    class Hanging(Fake):
        def run(self, job):
            pending.append(Future())
            return super().run(job) if len(pending) < 4 else pending[-1]

    monkeypatch.setattr(scheduler, "wait", lambda *_: None)
    pending, tasks = [], tasks_of()
    run_rounds("gradient", tasks, Hanging(), time_limit=100)
    assert 100 <= clock.monotonic() <= 110
    assert pending[-1].cancelled() and len(tasks[2].trials) == 3


def test_a_space_that_is_used_up_ends_its_task():
    (task,) = tasks = tasks_of(parse("g (float[64] x) => (y) { y = Relu(x) }"))
    run_rounds("gradient", tasks, search=tuning.EvolutionarySearch())
    assert task.ended and 4 < len(task.trials) == len({key_of(trial.schedule) for trial in task.trials}) < 20


def test_a_subclass_may_poll_and_override():
    class Mine(tuning.TaskScheduler):
        def next_task_id(self):
            seen.append([(len(task.candidates), len(task.run_results)) for task in self.tasks[:2]])
            self.touch_task(0)
            if len(seen) == 2:
                for future, result in held:
                    future.set_result(result)
            return {1: 0, 2: 1}.get(len(seen))

        def join_running_task(self, task_id):
            joined.append((task_id, len(trials := super().join_running_task(task_id))))
            return trials

    class Remote(Fake):
        rounds_at_once = 3

        def build(self, job):
            if len(seen) > 1:
                return super().build(job)
            held.append((Future(), super().build(job).result()))
            return held[-1][0]

    seen, joined, held = [], [], []
    assert run_rounds(Mine(), tasks_of(), Remote()) == [0, 1]
    assert (seen, joined) == ([[(0, 0), (0, 0)], [(3, 0), (0, 0)], [(3, 0), (3, 0)]], [(0, 4), (1, 4)])


def test_resuming_repeats_no_trial_and_keeps_the_best(tmp_path):
    with tuning.Database(tmp_path / "db") as database:
        for _ in range(2):
            before = database.choices()
            (task,) = tasks = tasks_of(layers(32, 96))
            run_rounds("gradient", tasks, Fake(bowl), max_trials=12, database=database)
        assert database.summary()["trials"] == len({key_of(trial.schedule) for trial in task.trials}) == 24
        assert database.choices()[0].speedup == task.speedup >= before[0].speedup > 1


def test_a_passing_failure_is_tried_once_more():
    with tuning.Database(None) as database:
        for expected in ([None, "build"], [None, "build"], [None, "build", "build"]):
            (task,) = tasks = tasks_of(layers(32, 96))
            fake = Fake(lambda work, schedule, task=task: 1e-5 if schedule == task.space.default else "build")
            run_rounds("gradient", tasks, fake, max_trials=2 - bool(database.mark()), database=database)
            assert [trial.failure for trial in task.trials] == expected


def test_a_future_that_raises_costs_one_candidate():
    class Raising(Fake):
        def run(self, job):
            if next(runs) != 2:
                return super().run(job)
            (future := Future()).set_exception(OSError("cut off"))
            return future

    runs = count()
    run_rounds("gradient", tasks := tasks_of(dense()), Raising(), max_trials=4)
    assert [trial.failure for trial in tasks[0].trials] == [None, None, "run", None]


def test_a_runner_that_can_do_no_more_ends_the_run_and_blames_no_candidate():
    class CutOff(Fake):
        def run(self, job):
            if next(runs) < 3:
                return super().run(job)
            (future := Future()).set_exception(burnish.BurnishError("cut off"))
            return future

    runs = count()
    with tuning.Database(None) as database:
        with pytest.raises(burnish.BurnishError, match="cut off"):
            run_rounds("gradient", tasks := tasks_of(dense()), CutOff(), trials_per_round=8, database=database)
        assert [trial.failure for trial in database.records(0)] == [None] * 3 and not tasks[0].run_errors


@pytest.mark.parametrize("kind", ["gradient", "round-robin"])
def test_a_slow_round_holds_up_no_other_and_the_trials_are_exact(kind):
    class Remote(Fake):
        rounds_at_once = 8

        def build(self, job):
            if not held:
                slow.extend(task for task in tasks if task.workload is job.workload)
                held.append((Future(), super().build(job).result()))
                return held[0][0]
            if chosen.trial_count >= 26 and not held[0][0].done():
                held[0][0].set_result(held[0][1])
            return super().build(job)

    held, slow, chosen, tasks = [], [], tuning.create(kind), tasks_of()
    run_rounds(chosen, tasks, Remote(), max_trials=30, time_limit=300)
    assert sum(len(task.trials) for task in tasks) == 30
    assert len(slow[0].rounds) == 1


def test_a_tuner_takes_over_what_another_stores_meanwhile():
    (theirs,), (ours,) = tasks_of(layers(32, 96)), tasks_of(layers(32, 96))
    theirs.best, theirs.speedup = theirs.space.complete({"contraction.rows": 1, "contraction.unroll": 8}), 9.0

    class Shared(Fake):
        def build(self, job):
            database.add(stored)
            return super().build(job)

    stored = [theirs.trial(theirs.best, 1e-6, 9.0), theirs.choice()]
    with tuning.Database(None) as database:
        run_rounds("gradient", [ours], Shared(bowl), max_trials=4, database=database)
        assert database.choices()[0].schedule == ours.best == theirs.best and ours.has_tried(theirs.best)


def test_an_older_revisions_winner_is_measured_again_first():
    (task,) = tasks_of(layers(32, 96))
    old = replace(task.trial(task.space.complete({"contraction.unroll": 1}), 1e-9, 99.0), revision=0)
    with tuning.Database(None) as database:
        database.add([old])
        run_rounds("gradient", [task], Fake(bowl), max_trials=2, database=database, search=tuning.EvolutionarySearch())
    assert [trial.schedule for trial in task.trials] == [task.space.default, old.schedule]
    assert 1 < task.speedup < 2


def test_the_search_finds_an_optimum_that_random_search_misses():
    found = []
    for search in (tuning.EvolutionarySearch(), tuning.RandomSearch()):
        (task,) = tasks = tasks_of(layers(32, 96, rows=360))
        run_rounds("gradient", tasks, Fake(bowl), max_trials=96, trials_per_round=12, search=search)
        found.append(task.seconds / by_flop(task.work, {}))
    assert found[0] == pytest.approx(1) and found[1] > 1.05


def test_the_cost_model_learns_from_the_databases_other_work():
    with tuning.Database(None) as database:
        run_rounds(
            "gradient", tasks_of(layers(32, 96)), Fake(bowl), max_trials=150, trials_per_round=50, database=database
        )
        (task,), model = tasks_of(layers(48, 120)), tuning.XGBoostModel()
        run_rounds("gradient", [task], Fake(bowl), max_trials=1, database=database, cost_model=model)
    schedules = sorted((task.space.random(random.Random(n)) for n in range(60)), key=lambda s: bowl(task.work, s))
    scores = model.predict(task.work, schedules)
    assert min(scores[:10]) > max(scores[-10:])


def test_statistics_have_a_row_for_each_task_and_a_total():
    run_rounds(chosen := tuning.create(), tasks_of(), max_trials=4)
    chosen.print_tuning_statistics(text := io.StringIO())
    rows = [line.split() for line in text.getvalue().splitlines()]
    assert rows[4] == ["2_contraction", "3.2M", "2", "20.0", "160.0", "320.0", "1.00", "4", "0"]
    assert rows[6] == ["total", "320.0", "1.00", "4", "0"]


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"weights": [1]}, "must be 4 numbers"),
        ({"max_trials": 0}, "max_trials must be"),
        ({"time_limit": "5m"}, "time_limit must be"),
        (
            {"kind": type("Stuck", (tuning.TaskScheduler,), {"next_task_id": lambda _: 0})(), "max_trials_per_task": 2},
            "has ended",
        ),
        ({"kind": "gradiant"}, "did you mean 'gradient'"),
        ({"kind": type("Wild", (tuning.TaskScheduler,), {"next_task_id": lambda _: 9})()}, "next_task_id gave 9"),
    ],
)
def test_bad_arguments(how, message):
    with pytest.raises(burnish.OptionError, match=message):
        run_rounds(**{"kind": "gradient", "tasks": tasks_of()} | how)


@pytest.mark.parametrize("create", [tuning.create, tuning.TaskScheduler.create])
@pytest.mark.parametrize(
    ("settings", "winner"),
    [
        ({}, 2),
        ({"recent_weight": 100}, 1),
        ({"headroom_weight": 0}, 1),
        ({"headroom_weight": 0, "window": 4}, 0),
    ],
)
def test_the_gradients_settings_decide_between_old_gains_new_gains_and_headroom(create, settings, winner):
    chosen = create("gradient", **settings)
    chosen.tasks = [
        SimpleNamespace(
            weight=1,
            seconds=1.0,
            least_seconds=of_roofline,
            trials=[],
            ended=False,
            rounds=[SimpleNamespace(trials=4, failures=0, gain=gain, seconds=1.0) for gain in gains],
        )
        for gains, of_roofline in [([0.5, 0, 0, 0], 0.9), ([0, 0, 0, 0.05], 0.9), ([0, 0, 0, 0], 0.1)]
    ]
    assert chosen.next_task_id() == winner


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("fastest", {}, "no task scheduler 'fastest'; choose from 'gradient', 'round-robin'"),
        ("gradient", {"windows": 2}, "no setting 'windows'; did you mean 'window'"),
        ("round-robin", {"window": 2}, "'round-robin' has no setting 'window'; there are none"),
        *[("gradient", {"window": bad}, "window must be a whole number from 1") for bad in (0, 1.5, None, True)],
        *[("gradient", {"recent_weight": bad}, "recent_weight must be a number") for bad in (-1, math.nan, "1")],
        ("gradient", {"headroom_weight": math.inf}, "headroom_weight must be a number"),
        ("gradient", {"recent_weight": 0, "headroom_weight": 0}, "both 0"),
    ],
)
def test_bad_kinds_and_settings(kind, settings, message):
    with pytest.raises(burnish.OptionError, match=message):
        tuning.TaskScheduler.create(kind, **settings)
