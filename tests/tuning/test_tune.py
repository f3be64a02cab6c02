"""Tuning a whole model, from Python and from the command line."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from amx import WITH_AMX
from click.testing import CliRunner
from fakes import BURNISH_FOR_20_TRIALS, Fake, another_cpu, layers
from models import assert_same, dense, normal, parse, reference
from paths import ROOT

import burnish
from burnish import tuning
from burnish.cli.arguments import seconds_of
from burnish.cli.commands import app
from burnish.measuring.timed_model import TimedModel
from burnish.model import manifest_of
from burnish.records.database import database_path
from burnish.records.lines import write_records
from burnish.tuning.budget import timing_seconds
from burnish.tuning.search.space import key_of
from burnish.tuning.validation import benchmark
from burnish.tuning.validation.benchmark import ModelBenchmark
from burnish.tuning.validation.interval import prediction_interval

MODEL, FEEDS = layers(64, 96, 32), {"x0": normal(40, 64)}
BURNISH = [sys.executable, "-m", "burnish"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    onnx.save(MODEL, "model.onnx")


def run(*arguments):
    return subprocess.run([*BURNISH, *arguments], capture_output=True, text=True, check=True)


def short_tiles(work, schedule):
    return schedule.get("contraction.rows", 1) * 1e-5


def rows_of(compiled):
    return [(kernel.source, kernel.schedule.get("contraction.rows", 1)) for kernel in manifest_of(compiled).kernels]


def default_rows():
    return [rows for _, rows in rows_of(burnish.compile(MODEL, db="NONE"))]


def in_the_model(monkeypatch, *ratios):
    """Makes up the time of each tuned kernel within the model, where the untuned ones take 1."""
    names = [f"kernel_{n}_contraction" for n in range(2)]
    turn = [dict.fromkeys(names, 1.0), dict(zip(names, ratios, strict=True))]
    monkeypatch.setattr(ModelBenchmark, "time_models", lambda *_: [[turn, turn]])


def test_compile_and_sessions_follow_what_was_tuned(monkeypatch):
    in_the_model(monkeypatch, 0.5, 0.5)
    burnish.InferenceSession("model.onnx")
    report = burnish.tune("model.onnx", trials=64, scheduler="round-robin", **Fake(short_tiles).parts)
    assert (report.trials, report.speedup, report.interrupted) == (64, 2, False)
    compiled = burnish.compile(MODEL)
    assert rows_of(compiled) == [("database", 1)] * 2
    assert_same(compiled.session().run(None, FEEDS), reference(MODEL, FEEDS))
    assert {source for source, _ in rows_of(burnish.compile(MODEL, db="NONE"))} == {"default"}
    session = burnish.InferenceSession("model.onnx")._variants._general.sessions[0]
    assert [kernel.source for kernel in session._handle.library.manifest.kernels] == ["database"] * 2


@pytest.mark.parametrize(("ratios", "kept"), [((0.5, 1.1), [True, False]), ((1.2, 1.1), [False, False])])
def test_a_loss_in_the_model_is_not_kept(monkeypatch, ratios, kept):
    in_the_model(monkeypatch, *ratios)
    burnish.tune(MODEL, trials=64, scheduler="round-robin", **Fake(short_tiles).parts)
    assert [rows == 1 for _, rows in rows_of(burnish.compile(MODEL))] == kept


def test_a_wrong_model_is_not_kept(monkeypatch):
    build = ModelBenchmark.build
    other = layers(64, 96, 32)
    other.graph.initializer[0].raw_data = normal(64, 96, seed=1).tobytes()

    def with_other_weights(benchmark, program, scheduler):
        is_tuned = hasattr(benchmark, "untuned")
        return build(
            benchmark,
            burnish.compiler.pipeline.plan(other, burnish.options.Options()) if is_tuned else program,
            scheduler,
        )

    monkeypatch.setattr(ModelBenchmark, "build", with_other_weights)
    with pytest.warns(UserWarning, match="differs from the untuned"):
        burnish.tune(MODEL, trials=32, scheduler="round-robin", **Fake(short_tiles).parts)
    assert [rows for _, rows in rows_of(burnish.compile(MODEL))] == default_rows()


def test_the_whole_model_is_really_timed(monkeypatch):
    timings, time_models = [], ModelBenchmark.time_models
    monkeypatch.setattr(
        ModelBenchmark, "time_models", lambda *given: timings.append(time_models(*given)) or timings[-1]
    )
    report = burnish.tune(MODEL, trials=16, **Fake(short_tiles).parts)
    ((turns,),) = timings
    assert len(turns) >= 4 and all(len(times) == 3 and min(times.values()) > 0 for turn in turns for times in turn)
    assert report.interval[0] < report.speedup < report.interval[1]
    assert report.error < 1e-5


@pytest.mark.parametrize(("limit", "turn_s", "seconds"), [(300, 0.1, 7.5), (300, 1, 16), (300, 9, 21), (9000, 1, 30)])
def test_a_slow_model_is_timed_for_longer(limit, turn_s, seconds):
    assert timing_seconds(limit, turn_s) == pytest.approx(seconds)


def test_noise_in_the_model_is_no_gain(monkeypatch):
    untuned, names = {"kernel_0_contraction": 1.0, "kernel_1_contraction": 1.0}, [(0.9, 1.1), (1.1, 0.9)]
    turns = [[untuned, dict(zip(untuned, times, strict=True))] for times in names]
    monkeypatch.setattr(ModelBenchmark, "time_models", lambda *_: [turns])
    report = burnish.tune(MODEL, trials=64, scheduler="round-robin", **Fake(short_tiles).parts)
    assert report.speedup < 1 and not report.kept
    assert rows_of(burnish.compile(MODEL)) == [("database", rows) for rows in default_rows()]


def test_a_gain_that_varies_between_placements_gets_a_wide_interval(monkeypatch):
    untuned, intervals = {"kernel_0_contraction": 1.0, "kernel_1_contraction": 1.0}, []
    for speedups in ([1.2] * 4, [1.1, 1.3, 1.15, 1.25]):
        turns = [[untuned, dict.fromkeys(untuned, 1 / each)] for each in speedups for _ in range(50)]
        monkeypatch.setattr(ModelBenchmark, "time_models", lambda *_, turns=turns: [turns])
        report = burnish.tune(MODEL, trials=64, db="NONE", scheduler="round-robin", **Fake(short_tiles).parts)
        intervals.append(report.interval)
    assert intervals == [pytest.approx((1.135, 1.269), abs=1e-3), pytest.approx((0.908, 1.579), abs=1e-3)]


def test_the_interval_holds_nineteen_of_twenty_later_measurements():
    samples = np.exp(np.random.default_rng(0).normal(0.02, 0.1, (4000, 5)))
    intervals = [(prediction_interval(row[:4]), row[4]) for row in samples]
    assert np.mean([low < later < high for (low, high), later in intervals]) == pytest.approx(0.95, abs=0.01)


@pytest.mark.parametrize(
    ("alone", "in_model", "kept"), [(0.95, 0.5, False), (0.7, 0.95, False), (0.7, 0.7, True)], ids=str
)
def test_larger_weights_must_pay_for_themselves_and_the_size_is_reported(monkeypatch, alone, in_model, kept):
    """Winograd's method adds three quarters to the weights, and so must save nearly 15% of the time."""
    model = parse("g (float[1, 256, 4, 4] x) => (y) { y = Conv(x, w) }", w=normal(512, 256, 3, 3) / 48)
    name = "kernel_0_contraction"
    monkeypatch.setattr(TimedModel, "run_warm", lambda *_: {name: 1.0})
    monkeypatch.setattr(ModelBenchmark, "time_models", lambda *_: [[[{name: 1.0}, {name: in_model}]] * 2])
    report = burnish.tune(model, trials=16, **Fake(lambda _, schedule: alone if schedule["winograd"] == 2 else 1).parts)
    assert any(trial.schedule["winograd"] == 2 for trial in report.tasks[0].trials)
    assert report.tasks[0].best["winograd"] == (2 if kept else 0)
    for db, size in [("NONE", report.untuned_bytes), (None, report.tuned_bytes)]:
        burnish.compile(model, db=db).export_library("m.so")
        assert size == pytest.approx(Path("m.so").stat().st_size, rel=0.005)
    assert (report.tuned_bytes > 1.7 * report.untuned_bytes) == kept


def test_the_report_counts_distinct_code_and_accounts_for_all_its_time():
    def height(schedule):
        return schedule.get("contraction.rows", 32)  # which AMX's tiles always have

    class OnlyRowsMatter(Fake):
        def build(self, job):
            return super().build(replace(job, schedule={"contraction.rows": height(job.schedule)}))

    fake = OnlyRowsMatter(lambda _, schedule: "run" if height(schedule) == 1 else 1e-5)
    report = burnish.tune(layers(64, 96), trials=64, search=tuning.RandomSearch(), **fake.parts)
    heights = {height(trial.schedule) for trial in report.tasks[0].trials}
    assert 1 in heights and report.candidates == len(heights) - 1
    assert list(report.phases) == ["setup", "search", "building", "timing", "validation"]
    assert min(report.phases.values()) > 0 and sum(report.phases.values()) == pytest.approx(report.seconds)


def test_a_model_that_moves_has_new_weights_and_the_same_results():
    program = burnish.compiler.pipeline.plan(MODEL, burnish.options.Options())
    model = ModelBenchmark(program, burnish.target.find_target("native")).untuned
    before = model.model.get_params()
    model.move()
    assert not any(np.shares_memory(array, before[name]) for name, array in model.model.get_params().items())
    assert_same(model.session.run(None, FEEDS), reference(MODEL, FEEDS))


def test_an_earlier_winner_survives_noise_and_a_loser_gets_another_chance(monkeypatch):
    first, last = default_rows()
    for ratios, trials, kept in [((0.5, 1.1), 64, [1, last]), ((1.01, 0.5), 4, [1, 1]), ((1.1, 0.5), 1, [first, 1])]:
        in_the_model(monkeypatch, *ratios)
        burnish.tune(MODEL, trials=trials, scheduler=Backwards(), **Fake(short_tiles).parts)
        assert [rows for _, rows in rows_of(burnish.compile(MODEL))] == kept


class Backwards(tuning.TaskScheduler):
    def next_task_id(self):
        return min([1, 0], key=lambda n: len(self.tasks[n].rounds))


def test_a_cut_round_neither_overrides_a_record_nor_buries_it(monkeypatch):
    class NoFinals(Fake):
        def run(self, job):
            if job.thorough:
                raise KeyboardInterrupt
            return super().run(job)

    in_the_model(monkeypatch, 0.5, 0.5)
    tasks = tuning.extract_tasks(MODEL)
    write_records(Path("r"), [replace(t.choice(), schedule=t.space.complete({"contraction.rows": 1})) for t in tasks])
    cut = burnish.tune(MODEL, trials=2, records="r", scheduler="round-robin", **NoFinals(short_tiles).parts)
    assert cut.interrupted and cut.trials == 2 and not cut.choices and not cut.tasks[0].is_settled
    burnish.tune(MODEL, trials=1, scheduler="round-robin", **Fake(short_tiles).parts)
    assert rows_of(burnish.compile(MODEL))[0] == ("database", 1)


def test_a_schedule_adapted_from_similar_work_is_judged_too(monkeypatch):
    in_the_model(monkeypatch, 1.0, 1.5)
    (task,) = tuning.extract_tasks(layers(128, 32))
    write_records(Path("r"), [replace(task.choice(), schedule=task.best | {"contraction.unroll": 1}, speedup=1.12)])
    assert rows_of(burnish.compile(MODEL, records="r"))[1][0] == "adapted from records"
    burnish.tune(MODEL, trials=1, records="r", scheduler="round-robin", **Fake().parts)
    assert rows_of(burnish.compile(MODEL, records="r"))[1][0] == "database"


def test_kernels_with_one_description_are_one_task():
    text = """g (float[8, 32] x) => (y) {
        a = MatMul(x, v)  b = LeakyRelu<alpha=0.1>(a)  c = MatMul(b, w)  y = LeakyRelu<alpha=0.2>(c) }"""
    model = parse(text, v=normal(32, 32), w=normal(32, 32, seed=1))
    assert len(burnish.compile(model).get_lib().functions) == 2
    assert [task.weight for task in tuning.extract_tasks(model)] == [2]


def test_a_huge_range_is_judged_at_its_small_sizes(monkeypatch):
    monkeypatch.setattr(benchmark, "LONGEST_RUN_S", 1e9)
    program = burnish.compiler.pipeline.plan(dense(), burnish.options.Options({"rows": (1, 2_000_000_000)}))
    assert len(ModelBenchmark(program, burnish.target.find_target("native"))._cases) == 2


def test_many_failures_are_reported():
    fake = Fake(lambda work, schedule: 1e-5 if schedule == defaults[work.text] else "build")
    defaults = {task.work.text: task.space.default for task in tuning.extract_tasks(MODEL)}
    with pytest.warns(UserWarning, match="15 of 16 trials failed, as with build: as planned"):
        burnish.tune(MODEL, trials=16, **fake.parts)


@pytest.mark.parametrize("command", [["compile", "-o"], ["profile", "--html"]])
def test_no_output_replaces_a_database(command):
    with tuning.Database("t.db") as database:
        database.require_writable()
    assert CliRunner().invoke(app, [command[0], "model.onnx", command[1], "t.db"]).exit_code == 2
    assert Path("t.db").read_bytes().startswith(b"SQLite")


def test_what_cannot_work_is_said_at_once(tmp_path):
    (tmp_path / "bad.db").write_bytes(b"SQLite format 3\0" + bytes(200))
    with pytest.raises(burnish.RecordsError, match=r"bad\.db"):
        burnish.tune(MODEL, db="bad.db")
    assert (tmp_path / "bad.db").read_bytes() == b"SQLite format 3\0" + bytes(200)
    with pytest.raises(burnish.OptionError, match="cannot run on this machine"):
        burnish.tune(MODEL, target="x86-64" if os.uname().machine == "aarch64" else "aarch64-linux")
    with pytest.raises(burnish.OptionError, match="did you mean 'threads'"):
        burnish.tune(MODEL, thread=2)
    with pytest.raises(burnish.BuildError, match="no kernel could be measured: build: as planned"):
        burnish.tune(MODEL, **Fake(lambda *_: "build").parts)
    with pytest.warns(UserWarning, match="too short"):
        assert burnish.tune(MODEL, time_limit=1e-3).trials == 0


@pytest.mark.parametrize(
    "how",
    [{"cluster": "no address"}, {"device": "no URL"}, {"model": b"no model"}, Fake(lambda *_: "build").parts],
    ids=["cluster", "device", "model", "builds"],
)
def test_a_run_that_fails_to_start_leaves_no_database(how):
    with pytest.raises(burnish.BurnishError):
        burnish.tune(**{"model": MODEL, "db": "new/t.db"} | how)
    assert not Path("new").exists()


def test_a_database_that_could_not_be_created_is_refused_before_any_trial():
    with pytest.raises(burnish.RecordsError, match="cannot write"):
        burnish.tune(MODEL, db="model.onnx/new/t.db", **(fake := Fake()).parts)
    assert not fake.built


def test_a_model_that_cannot_run_is_reported_with_its_own_error():
    text = """g (float[40, 64] x, int64[3] i) => (y, z) { y = MatMul(x, w)  zero = Mul(i, none)  z = Div(i, zero) }"""
    model = parse(text, w=normal(64, 96), none=[0, 0, 0])
    with pytest.warns(UserWarning, match="only the kernels are checked.*Div node"):
        burnish.tune(model, trials=32, scheduler="round-robin", **Fake(short_tiles).parts)
    with pytest.raises(burnish.OptionError, match=r"no back end can be chosen.*Div node"):
        burnish.tune(model, trials=1, backends="c,native", choose_backends=True, **Fake().parts)


def test_the_examples_in_the_docs_run():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tuning.md").read_text(), re.DOTALL)
    exec(code, names := {"__name__": "__main__"})
    assert names["report"].trials == 6
    assert [len(task.trials) for task in names["scheduler"].tasks] == [3, 3]


def test_two_tuners_share_a_database_and_compile_says_what_it_used():
    command = [*BURNISH, "tune", "model.onnx", "--trials", "20", "--scheduler", "round-robin", "--time", "1h", "--json"]
    tuners = [subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) for _ in range(2)]
    for report, progress in [tuner.communicate() for tuner in tuners]:
        assert json.loads(report)["trials"] == 20 and not any(
            task["run_errors"] for task in json.loads(report)["tasks"]
        )
        assert re.match(r"\[0:\d\d, \d+:\d\d left\] kernel_0_contraction: .* 16 trials\n", progress)
    assert json.loads(run("inspect", "data/burnish/tuning.db", "--json").stdout)["trials"] == 40
    assert (
        "2 from the database, 0 from the hub, 0 from the defaults" in run("compile", "model.onnx", "-o", "m.so").stderr
    )


def children_of(pid):
    return [int(child) for file in Path(f"/proc/{pid}/task").glob("*/children") for child in file.read_text().split()]


def is_alive(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def assert_all_end(pids):
    for _ in range(12_000):
        if any(map(is_alive, pids)):
            time.sleep(0.05)
    assert not any(map(is_alive, pids))


def test_a_killed_tuner_leaves_no_linker_and_no_files(tmp_path):
    script = """
import subprocess, sys, burnish
def hang(output, objects):
    subprocess.run(["sh", "-c", "echo $$ >&2; exec sleep 600"])
hang.output_format = "so"
task = burnish.tuning.extract_tasks("model.onnx")[0]
burnish.tuning.LocalBuilder(1, build_func=hang).build(burnish.tuning.BuildJob(task.workload, task.best)).result()
"""
    (tmp_path / "tmp").mkdir()
    environment = os.environ | {"TMPDIR": str(tmp_path / "tmp")}
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE, env=environment) as tuner:
        linker = int(tuner.stderr.readline())
        tuner.kill()
    assert_all_end([linker])
    assert not list((tmp_path / "tmp").iterdir())


def test_ctrl_c_and_kill_leave_no_worker_and_the_next_run_resumes():
    stored = []
    for how in (signal.SIGINT, signal.SIGKILL):
        command = [*BURNISH, "tune", "model.onnx", "--time", "1h", "--db", "t.db"]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, process_group=0
        ) as tuner:
            assert "16 trials" in tuner.stderr.readline()
            workers = children_of(tuner.pid)
            os.killpg(tuner.pid, how)
            report, errors = tuner.communicate()
        if how == signal.SIGINT:
            assert tuner.returncode == 0 and "interrupted after" in report and "Traceback" not in errors
        assert_all_end(workers)
        with tuning.Database(Path("t.db")) as database:
            stored.append([(r.work.text, key_of(r.schedule)) for r in database.records() if r.default is None])
    assert len(workers) > 1 and len(stored[0]) >= 16 and len(set(stored[1])) == len(stored[1]) >= len(stored[0]) + 16


def test_compile_tunes_without_a_database_and_draws_on_a_terminal():
    reader, terminal = pty.openpty()
    command = [*BURNISH_FOR_20_TRIALS, "compile", "model.onnx", "-o", "m.so", "--tune", "1h", "--db", "NONE"]
    with subprocess.Popen(command, stderr=terminal, env=os.environ | {"TERM": "xterm", "COLUMNS": "80"}) as process:
        os.close(terminal)
        shown = b""
        with suppress(OSError):
            while chunk := os.read(reader, 65536):
                shown += chunk
    os.close(reader)
    assert process.returncode == 0 and all(
        word in shown for word in (b"GFLOP/s", b"_contraction", b" left", b"from record files")
    )
    assert_same(burnish.load("m.so").session().run(None, FEEDS), reference(MODEL, FEEDS))
    assert not Path("data").exists()


@pytest.mark.parametrize(("text", "seconds"), [("90", 90), ("1.5m", 90), ("1h30m", 5400), ("2m5s", 125)])
def test_durations(text, seconds):
    assert seconds_of(text, "--time") == seconds


@pytest.mark.parametrize("text", ["soon", "0", "-5m", ""])
def test_a_bad_duration_is_wrong_usage(text):
    done = subprocess.run(
        [*BURNISH, "tune", "model.onnx", f"--time={text}"], capture_output=True, text=True, check=False
    )
    assert done.returncode == 2 and "is not a duration" in done.stderr


def test_timings_are_not_stored_under_another_cpus_name():
    with pytest.raises(burnish.OptionError, match=f"its CPU is .*, not {another_cpu()}"):
        burnish.tune(MODEL, target=another_cpu())


@pytest.mark.parametrize("options", [lambda: {"target": another_cpu()}, lambda: {"threads": os.cpu_count() + 1}])
def test_a_driver_unlike_the_measuring_machines_checks_the_model_but_times_nothing(monkeypatch, options):
    monkeypatch.setattr(ModelBenchmark, "time_models", None)
    how = options() | Fake(short_tiles).parts
    with pytest.warns(UserWarning, match="checked, but not timed on this machine"):
        report = burnish.tune(MODEL, trials=64, scheduler="round-robin", **how)
    assert (report.speedup, report.kept) == (None, True) and report.error < 1e-5
    assert rows_of(burnish.compile(MODEL, **options())) == [("database", 1)] * 2
    with pytest.raises(burnish.OptionError, match="cannot be timed here"):
        burnish.tune(MODEL, backends="c,native", choose_backends=True, **how)


def test_a_large_product_is_tuned_by_a_process_that_has_run_no_model():
    """On a CPU with AMX, the process that times the candidates must ask for the permission to use it."""
    model, feeds = layers(256, 256, rows=128), {"x0": normal(128, 256)}
    onnx.save(model, "large.onnx")
    done = subprocess.run([*BURNISH_FOR_20_TRIALS, "tune", "large.onnx"], capture_output=True, text=True, check=True)
    assert "Illegal instruction" not in done.stdout + done.stderr
    with tuning.Database(database_path(None)) as database:  # noise may leave the choice open, but not the trials
        trials = list(database.records())
    assert len(trials) >= 20
    assert [trial.failure for trial in trials if not trial.seconds] == []
    assert_same(burnish.compile(model).session().run(None, feeds), reference(model, feeds))


@pytest.mark.filterwarnings("ignore:only the kernels are checked")
@pytest.mark.parametrize(("amx_seconds", "uses_amx"), [(1, 1), (2.5, 0)])
def test_a_choice_made_without_amx_is_measured_against_it(monkeypatch, amx_seconds, uses_amx):
    """The vector units take 3 seconds by default and 2 at best. Both targets have the same records."""
    model, without = layers(256, 256, rows=128), "x86-64-v4,+avx512vnni"
    (task,) = tuning.extract_tasks(model, target=without, threads=1)
    best = task.space.complete({"contraction.rows": 1, "contraction.unroll": 1, "contraction.vectors": 1})
    with tuning.Database("tuned.db") as database:
        database.add([replace(task.choice(), schedule=best, speedup=1.5)])

    def seconds(_, schedule):
        return amx_seconds if schedule["contraction.amx"] else 2 if best.items() <= schedule.items() else 3

    monkeypatch.setattr(ModelBenchmark, "time_models", lambda *_: [[[{task.name: 1.0}, {task.name: 0.8}]] * 2])
    options = {"target": WITH_AMX, "threads": 1, "db": "tuned.db"}
    burnish.tune(model, trials=16, **options, **Fake(seconds).parts)
    (kernel,) = manifest_of(burnish.compile(model, **options)).kernels
    assert (kernel.source, kernel.schedule["contraction.amx"]) == ("database", uses_amx)
