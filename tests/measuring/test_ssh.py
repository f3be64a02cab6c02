"""This machine as a device, through the real OpenSSH client and server."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from cross import emulated
from fakes import BURNISH_FOR_20_TRIALS, another_cpu, from_c, layers
from models import assert_same, encoder, normal, parse, reference, tokens
from needs import needs
from paths import ROOT
from sshd import Sshd, leftovers

import burnish
from burnish import tuning
from burnish.cli.commands import app
from burnish.measuring.devices import connection, cpu, device
from burnish.model import manifest_of
from burnish.records.describe import describe_cpu
from burnish.target import find_target
from burnish.tuning.search.space import key_of

pytestmark = [
    needs("ssh"),
    pytest.mark.filterwarnings("ignore:connecting to .* again", "ignore:the new schedules are checked singly"),
]
MODEL, FEEDS = layers(64, 96, 32), {"x0": normal(40, 64)}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    sshd = Sshd(tmp_path_factory.mktemp("sshd"))
    yield sshd
    sshd.close()


@pytest.fixture
def sshd(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{server.bin}:{os.environ['PATH']}")
    monkeypatch.setattr(device, "RETRY_WAITS_S", (0.01, 0.01))
    onnx.save(MODEL, "model.onnx")
    np.savez("in.npz", **FEEDS)
    yield server
    server.reset()
    assert not leftovers(server.tmp)


def command(*arguments):
    done = CliRunner().invoke(app, list(arguments), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done


def stored_trials():
    with tuning.Database(Path("t.db")) as database:
        return [record for record in database.records() if record.default is None]


def built(task, schedule=None, build_func="default"):
    return tuning.build_candidate(tuning.BuildJob(task.workload, schedule or task.best), build_func).artifact


class ShortRounds(tuning.RandomSearch):
    def propose(self, task, count, cost_model):
        return super().propose(task, min(count, 3), cost_model)


def tune_briefly(url, *callbacks):
    """A round of four trials for each task, the default's included."""
    with tuning.LocalBuilder(workers=1) as builder:
        parts = {"builder": builder, "search": ShortRounds(), "scheduler": "round-robin", "callbacks": callbacks}
        return burnish.tune(MODEL, device=url, trials=8, db="t.db", **parts)


def insist(scheduler, task_id, _):
    """Whether or not anything beats the default today, there must be something to judge."""
    task = scheduler.tasks[task_id]
    task.best = next(trial.schedule for trial in task.trials if trial.schedule != task.space.default)
    scheduler._database.add([task.choice()])


def test_run_verify_and_bench(sshd):
    onnx.save(encoder(), "encoder.onnx")
    np.savez("tokens.npz", **tokens(3, 7))
    command("run", "encoder.onnx", "--inputs", "tokens.npz", "-o", "out.npz", "--device", sshd.url)
    assert_same(list(np.load("out.npz").values()), reference(encoder(), tokens(3, 7)))

    folder = Path("""a 'b' "c" $(d);`e`""").absolute()
    folder.mkdir()
    command("compile", "model.onnx", "-o", "m.so", "--name", "other", "--device", "ssh://board")
    url = f"ssh://board{quote(str(folder))}"
    assert json.loads(command("verify", "m.so", "--against", "model.onnx", "--json", "--device", url).stdout)["ok"]
    assert not list(folder.iterdir())

    report = json.loads(command("bench", "m.so", "--rounds", "1", "--threads", "3", "--json", "--device", url).stdout)
    assert (report["threads"], report["emulated"]) == (3, False) and report["engines"]["burnish"]["runs"] >= 2
    assert sshd.relay.connections == 4


def test_late_sizes_are_returned_and_observed_there(sshd):
    text = "g (float[n, 8] x, bool[n] keep) => (y) { kept = Compress<axis=0>(x, keep)  y = MatMul(kept, w) }"
    model, feeds = parse(text, w=normal(8, 16)), {"x": normal(20, 8), "keep": np.arange(20) % 4 == 0}
    onnx.save(model, "late.onnx")
    np.savez("in.npz", **feeds)
    command("run", "late.onnx", "--inputs", "in.npz", "-o", "out.npz", "--device", sshd.url)
    assert_same(list(np.load("out.npz").values()), reference(model, feeds))
    flags = ["--inputs", "in.npz", "--trials", "1", "--db", "t.db", "--json", "--device", sshd.url]
    tasks = json.loads(command("tune", "late.onnx", *flags).stdout)["tasks"]
    assert round(tasks[-1]["flop"]) == 2 * 5 * 8 * 16


def test_errors_of_a_run_are_those_of_a_local_one(sshd):
    onnx.save(parse("g (int64[n] i) => (y) { y = Gather(w, i) }", w=normal(5)), "gather.onnx")
    for array, kind, message in [
        (np.int64([7]), burnish.RunError, "7"),
        (np.int64([[1]]), burnish.InputError, r"int64\[1, 1\]"),
        (np.int32([1]), burnish.InputError, "astype"),
    ]:
        np.savez("in.npz", i=array)
        with pytest.raises(kind, match=message):
            command("run", "gather.onnx", "--inputs", "in.npz", "-o", "out.npz", "--device", sshd.url)


def test_the_device_is_described_as_native_would_be_there(sshd):
    with device.Device(sshd.url) as board:
        assert board.cpu.target() == find_target("native") and not board.cpu.is_emulated
        with pytest.raises(burnish.OptionError, match=r"is for \w+-unknown-linux-musl, and the device is"):
            board.cpu.target(f"{os.uname().machine}-linux-musl")
    sshd.log_in_with(f"taskset -c {min(os.sched_getaffinity(0))}")
    with tuning.DeviceRunner(sshd.url) as runner:
        assert runner.options["threads"] == 1
        assert tuning.extract_tasks(MODEL, **runner.options)[0].key == tuning.extract_tasks(MODEL, threads=1)[0].key


@pytest.mark.parametrize("key", ["stranger", None])
def test_an_unknown_or_changed_host_key_is_refused(sshd, key):
    sshd.trust(key)
    with pytest.raises(burnish.DeviceError, match="Host key verification failed"):
        burnish.tune(MODEL, device=sshd.url)
    assert sshd.relay.connections == 1


@needs("namespaces")
def test_a_noexec_folder_is_passed_over_or_refused(sshd):
    mounting = 'mount -t tmpfs -o noexec,size=1m none "$TMPDIR" && exec "$@"'
    sshd.log_in_with(f"unshare -rm sh -c {shlex.quote(mounting)} sh")
    command("run", "model.onnx", "--inputs", "in.npz", "-o", "out.npz", "--device", sshd.url)
    with pytest.raises(burnish.DeviceError, match=r"cannot be written and run in .*not mounted noexec"):
        burnish.tune(MODEL, device=sshd.url + quote(str(sshd.tmp)))

    sshd.log_in_with(f"unshare -rm sh -c {shlex.quote(mounting.replace('noexec,', ''))} sh")
    onnx.save(layers(600, 600), "large.onnx")
    with pytest.raises(burnish.DeviceError, match="No space left on device; make room"):
        command("bench", "large.onnx", "--device", sshd.url)


def with_tools(sshd, **scripts):
    """The device finds these before its real ones."""
    for name, script in scripts.items():
        Path(name).write_text(f"#!/bin/sh\n{script}\n")
        Path(name).chmod(0o755)
    sshd.log_in_with(f"env PATH={Path.cwd()}:/usr/bin:/bin")


def as_arm_board(sshd):
    """Its `dd` hides the harness behind a script that starts QEMU, as binfmt_misc would."""
    starter = f'#!/bin/sh\nexec {shutil.which("qemu-aarch64")} -L /usr/aarch64-linux-gnu "$0.arm" "$@"'
    dd = f'/bin/dd "$1" "$2" "$3.arm" && chmod +x "${{3#of=}}.arm" && echo {shlex.quote(starter)} >"${{3#of=}}"'
    with_tools(sshd, uname='[ "$1" = -s ] && echo Linux || echo aarch64', dd=dd)


def test_a_32_bit_device_is_refused(sshd):
    with_tools(sshd, uname='[ "$1" = -s ] && echo Linux || echo armv7l')
    with pytest.raises(burnish.DeviceError, match="it is Linux on armv7l"):
        burnish.tune(MODEL, device=sshd.url)


@emulated
def test_a_device_that_is_emulated_cannot_tune(sshd):
    as_arm_board(sshd)
    with pytest.raises(burnish.OptionError, match=r"cannot tune on ssh://.*: its CPU is emulated"):
        burnish.tune(MODEL, device=sshd.url, db="t.db")
    assert not stored_trials()


@emulated
@pytest.mark.slow
def test_a_device_of_another_architecture_tunes(sshd, monkeypatch):
    as_arm_board(sshd)
    monkeypatch.setattr(cpu, "is_emulated", lambda _: False)  # the times are of no interest
    report = tune_briefly(sshd.url, insist)
    assert [(each.cpu, each.failure) for each in stored_trials()] == [("aarch64-linux/generic", None)] * 8
    assert report.error < 1e-5 and report.options["target"] == "aarch64-linux-gnu,generic,+dotprod,+i8mm"


@needs("mksh", "toybox")
def test_androids_shell_and_tools_are_enough(sshd):
    Path("sh").symlink_to(shutil.which("mksh"))
    Path("dd").symlink_to(shutil.which("dd"))  # Android's toybox has one, but not Debian's
    for name in ("chmod", "mkdir", "rm", "uname"):
        Path(name).symlink_to(shutil.which("toybox"))
    sshd.log_in_with(f"env PATH={Path.cwd()}")
    command("run", "model.onnx", "--inputs", "in.npz", "-o", "out.npz", "--device", sshd.url)
    assert_same(list(np.load("out.npz").values()), reference(MODEL, FEEDS))


def test_each_failure_costs_one_candidate_of_a_batch_and_no_connection(sshd):
    task = tuning.extract_tasks(layers(24, 40))[0]
    good = built(task)
    bodies = ["for (;;)", "*(volatile int *)0 = 1", "y[0] = 1", "return 1"]
    hanging, *candidates = (built(task, build_func=from_c(body)) for body in bodies)
    candidates += [replace(good, content=b"junk"), built(task, build_func="tar")]
    with tuning.DeviceRunner(sshd.url, timeout=1) as runner:
        assert runner.run(tuning.RunJob(task.workload, hanging, good, good)).result().failure == "run timeout"
        runner._timeout_s = 600
        jobs = [tuning.RunJob(task.workload, each, good, good) for bad in candidates for each in (good, bad)]
        results = [future.result() for future in list(map(runner.run, jobs))]
    assert [each.failure for each in results[1::2]] == ["run", "wrong answer", "run", "load", None]
    assert all(each.seconds > 0 < each.speedup for each in results[::2])
    assert "Segmentation fault" in results[1].message and sshd.relay.connections == 1


def test_weights_are_not_sent_at_their_size_and_jobs_go_in_batches(sshd, monkeypatch):
    (task,) = tuning.extract_tasks(layers(1024, 2048, rows=4))  # 8 MB, packed anew for each width
    widths = [task.space.complete({"contraction.vectors": count}) for count in (1, 2, 3)]
    artifacts, batches, receive = (
        [built(task, schedule) for schedule in widths],
        [],
        connection.DeviceConnection.receive,
    )
    assert len({recipes for each in artifacts for _, recipes in each.made_from.values()}) == 3
    with tuning.DeviceRunner(sshd.url) as runner:
        jobs = [tuning.RunJob(task.workload, each, artifacts[0], artifacts[0]) for each in artifacts]
        assert runner.run(jobs[0]).result().failure is None
        monkeypatch.setattr(tuning.workers.device, "BATCH_S", 1e6)
        monkeypatch.setattr(
            connection.DeviceConnection,
            "receive",
            lambda to, *a, **k: batches.append(bool(to._sending)) or receive(to, *a, **k),
        )
        with runner.device._lock:  # until all are submitted
            futures = list(map(runner.run, jobs[1:] * 2))
        assert [future.result().failure for future in futures] == [None] * 4
    assert sshd.relay.sent < 3 * 8e6 / 20
    assert not any(batches[batches.index(False) :])  # nothing had to be sent after an answer


def test_a_silent_link_is_given_up_and_made_again(sshd, monkeypatch):
    with device.Device(sshd.url) as board:
        known = board.cpu
        sshd.relay.mute()
        monkeypatch.setattr(connection, "CLEANUP_S", 0.1)
        monkeypatch.setattr(connection, "SILENCE_S", 0.2)
        sshd.relay.on_send = lambda relay: relay.connections > 1 and setattr(connection, "SILENCE_S", 600)
        with pytest.warns(UserWarning, match="again, after: no answer for 0.2 s"):
            assert board.attempt(cpu.detect) == known
        assert sshd.relay.connections == 2


def test_a_silent_link_is_not_made_again_through_a_shared_connection(sshd, monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as short:  # a socket's path has few characters
        sharing = f"ControlMaster auto\nControlPersist 60\nControlPath {short}/master\n"
        Path("config").write_text(sharing + (sshd.folder / "config").read_text())
        Path("ssh").write_text((sshd.bin / "ssh").read_text().replace(str(sshd.folder), str(Path.cwd())))
        Path("ssh").chmod(0o755)
        monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")
        try:
            test_a_silent_link_is_given_up_and_made_again(sshd, monkeypatch)
        finally:
            assert not subprocess.run(["ssh", "-O", "exit", "board"], capture_output=True, check=False).returncode


@emulated
def test_a_url_that_leads_to_another_machine_after_a_cut_is_given_up(sshd):
    with pytest.raises(burnish.DeviceError, match=r"(?s)leads to another machine.*emulated.*The 4 trials so far"):
        tune_briefly(sshd.url, lambda *_: (as_arm_board(sshd), sshd.relay.cut()))
    assert len(stored_trials()) == 4


@emulated
def test_native_with_features_means_the_device(sshd):
    as_arm_board(sshd)
    command("compile", "model.onnx", "-o", "m.so", "--target", "native,+dotprod", "--device", sshd.url)
    assert "dotprod" in json.loads(command("inspect", "m.so", "--json").stdout)["features"]


def test_a_device_does_not_tune_for_another_cpu(sshd):
    with pytest.raises(burnish.OptionError, match=f"its CPU is .*, not {another_cpu()}"):
        burnish.tune(MODEL, device=sshd.url, target=another_cpu())


def test_a_kill_from_outside_is_not_blamed_on_a_candidate_unless_it_repeats(sshd):
    task = tuning.extract_tasks(layers(24, 40))[0]
    killing = f'int mkdir(const char *, int), raise(int); if (!mkdir("{Path.cwd()}/once", 0700) || {{}}) raise(9)'
    with tuning.DeviceRunner(sshd.url) as runner:
        for again, failure in ((0, "wrong answer"), (1, "run")):  # it computes nothing
            job = tuning.RunJob(
                task.workload, built(task, build_func=from_c(killing.format(again))), *[built(task)] * 2
            )
            assert runner.run(job).result().failure == failure


def test_rounds_overlap_only_if_the_device_is_another_machine(sshd, monkeypatch):
    with tuning.DeviceRunner(sshd.url) as runner:
        assert runner.rounds_at_once == 1
    monkeypatch.setattr(cpu, "_BOOT_ID", "/proc/sys/kernel/random/uuid")
    with tuning.DeviceRunner(sshd.url) as runner:
        assert runner.rounds_at_once == 2
    assert tune_briefly(sshd.url).trials == 8 and [each.failure for each in stored_trials()] == [None] * 8


def test_tuning_goes_on_after_a_cut_and_is_judged_on_the_device(sshd, monkeypatch):
    def cut_in_the_second_round(scheduler, task_id, _):
        if task_id == 0:
            sshd.relay.on_send = lambda relay: (relay.cut(), setattr(relay, "on_send", lambda _: None))

    monkeypatch.setattr(burnish.model, "NativeLibrary", None)  # no model can be loaded here
    report = tune_briefly(sshd.url, cut_in_the_second_round, insist)
    trials = stored_trials()
    assert len({(each.work.text, key_of(each.schedule)) for each in trials}) == len(trials) == report.trials == 8
    assert not any(each.failure for each in trials) and sshd.relay.connections == 2
    assert report.speedup > 0 and report.error < 1e-5
    for options in (report.options, {}):
        assert {each.source for each in manifest_of(burnish.compile(MODEL, db="t.db", **options)).kernels} == {
            "database"
        }


def test_a_connection_that_stays_down_ends_the_run_with_its_results_saved(sshd):
    def go_down_in_the_next_round(*_):
        sshd.relay.is_down, sshd.relay.on_send = True, lambda relay: relay.cut()

    with pytest.raises(burnish.DeviceError, match=r"(?s)is lost, and 2 retries failed.*The 4 trials so far are stored"):
        tune_briefly(sshd.url, go_down_in_the_next_round)
    assert [each.failure for each in stored_trials()] == [None] * 4 and sshd.relay.connections == 3
    assert not leftovers(sshd.tmp)

    sshd.reset()
    said = command("tune", "model.onnx", "--trials", "2", "--db", "t.db", "--device", sshd.url).stderr
    assert len({(each.work.text, key_of(each.schedule)) for each in stored_trials()}) == 6
    flags = re.search("`compile` finds these results with (.*)", said)[1].split()
    assert {each.key[:2] for each in stored_trials()} == {(describe_cpu(find_target(flags[1])), int(flags[3]))}


@pytest.mark.parametrize("how", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)])
def test_ctrl_c_and_kill_leave_nothing_on_the_device(sshd, how):
    is_measuring = threading.Event()  # by then it has sent the harness and the untuned model
    sshd.relay.on_send = lambda relay: relay.sent > 150_000 and is_measuring.set()
    words = [sys.executable, "-m", "burnish", "tune", "model.onnx", "--db", "t.db", "--device", sshd.url]
    words += ["--time", "1h"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, process_group=0) as tuner:
        assert is_measuring.wait(600) and list(sshd.tmp.iterdir())
        os.killpg(tuner.pid, how)
        report, errors = tuner.communicate()
    assert how == signal.SIGKILL or (tuner.returncode == 0 and "interrupted after" in report), errors
    assert not leftovers(sshd.tmp) and not any(each.failure for each in stored_trials())


def test_a_hanging_candidate_does_not_outlive_the_connection(sshd):
    task = tuning.extract_tasks(layers(24, 40))[0]
    os.mkfifo("started")
    hanging = f'int creat(const char *, int), close(int); close(creat("{Path.cwd()}/started", 0)); for (;;)'
    job = tuning.RunJob(task.workload, built(task, build_func=from_c(hanging)), built(task), built(task))
    with tuning.DeviceRunner(sshd.url, timeout=600) as runner:
        future = runner.run(job)
        Path("started").read_bytes()
    assert isinstance(future.exception(), burnish.DeviceError) and not leftovers(sshd.tmp)


@pytest.mark.slow
def test_compile_tunes_on_the_device(sshd):
    words = ["compile", "model.onnx", "-o", "m.so", "--tune", "1h", "--db", "NONE", "--device", sshd.url]
    said = subprocess.run([*BURNISH_FOR_20_TRIALS, *words], capture_output=True, text=True, check=True).stderr
    assert "from record files" in said and sshd.relay.connections == 1
    assert_same(burnish.load("m.so").session().run(None, FEEDS), reference(MODEL, FEEDS))


@pytest.mark.slow
def test_the_example_in_the_docs_runs(sshd):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/devices.md").read_text(), re.DOTALL)
    exec(code.replace("ssh://pi@raspberrypi", sshd.url).replace("200", "3"), names := {"tuning": tuning})
    assert [trial.failure for task in names["tasks"] for trial in task.trials] == [None] * 3
