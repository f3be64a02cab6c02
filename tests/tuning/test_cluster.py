"""Real Ray nodes, which the tests start on loopback."""

import fcntl
import json
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

import cloudpickle
import onnx
import pytest
from fakes import from_c, layers, with_format
from needs import needs

import burnish
from burnish import tuning
from burnish.tuning.cluster import Cluster
from burnish.tuning.cluster.agent import Agent, AgentSettings, _machine_lock
from burnish.tuning.cluster.connection import LocalNode
from burnish.tuning.cluster.dispatch import Dispatcher

pytestmark = needs("ray")


@pytest.fixture(scope="module", autouse=True)
def private_ray(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())  # instead of one in the user's home
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # for a test's own ray.init
        patch.setenv("RAY_health_check_initial_delay_ms", "0")  # to miss a node in 2 s, not 15
        patch.setenv("RAY_health_check_period_ms", "400")
        patch.setenv("BURNISH_MACHINE_LOCK", str(tmp_path_factory.mktemp("machine")))
        yield


@pytest.fixture(scope="module")
def head(private_ray):
    with LocalNode(cpus=1) as node:
        yield node


@pytest.fixture(scope="module")
def job():
    (task,) = tuning.extract_tasks(layers(24, 40), threads=1)
    return tuning.BuildJob(task.workload, task.space.default)


def until(condition):
    while not condition():
        time.sleep(0.05)


def children(pid):
    return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))


def kill(node, name=""):
    """Ray's processes there, or the one of that name. Its workers go with them."""
    for child in children(node.process.pid):
        if Path(f"/proc/{child}/comm").read_text().startswith(name):
            os.kill(child, signal.SIGKILL)


def stalling_link(folder):
    """A closure that notes where it ran. Once there is a file "stall", it never returns on the node "second".

    On the head it waits for the other node, which is thus sure to get its share.
    """

    def link(output, objects):
        node, stalls = os.environ.get("NODE", "head"), (folder / "stall").exists()
        if node == "second" and stalls:
            (folder / "stalled").touch()
            time.sleep(900)
        while node == "head" and not (folder / ("stalled" if stalls else "built on second")).exists():
            time.sleep(0.05)
        subprocess.run(["cc", "-shared", *objects, "-o", output, "-lm"], check=True)
        (folder / f"built on {node}").touch()

    return with_format(link)


@contextmanager
def second_node_killed_in_a_build(head, folder):
    """Gives the arguments for a run. With a lock of its own, the node counts as another machine, and so measures."""

    def after_round(*_):
        if not (folder / "stall").exists():
            (folder / "stall").touch()
            threading.Thread(target=lambda: (until((folder / "stalled").exists), kill(second)), daemon=True).start()

    environment = {"NODE": "second", "BURNISH_MACHINE_LOCK": str(folder / "lock")}
    with (
        LocalNode(head.address, 1, environment) as second,
        Cluster(head.address, stalling_link(folder), build_timeout=600) as cluster,
    ):
        yield {"builder": cluster.builder, "runner": cluster.runner, "callbacks": [after_round]}


def stored_trials(path):
    with tuning.Database(path) as database:
        return [record for record in database.records(0) if record.default is None]


def has_trials(path):
    return path.exists() and bool(stored_trials(path))


def tuner(folder, address, *options, wrapper=()):
    command = [sys.executable, "-m", "burnish", "tune", "m.onnx", "--db", "db", "--cluster", address, "--threads", "1"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*wrapper, *command, *options], cwd=folder, start_new_session=True, **pipes)


@needs("namespaces", "ip", "strace")
def test_a_local_cluster_uses_loopback_alone(tmp_path, monkeypatch):
    """In a network namespace of its own, so that a failure reaches nothing either."""
    isolated = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    traced = [*isolated, "strace", "-f", "--seccomp-bpf", "-e", "trace=bind,connect,sendto,sendmsg", "-o", "trace"]
    monkeypatch.delenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")
    monkeypatch.setenv("PYTHONSAFEPATH", "1")  # as for the installed command
    (tmp_path / "copy.so").write_text("a library, which must not hide Python's module from the workers")
    onnx.save(layers(24, 40), tmp_path / "m.onnx")
    with tuner(tmp_path, "local", "--trials", "3", "--json", wrapper=traced) as process:
        report, errors = process.communicate()  # strace ends only when every process has
    assert (process.returncode, json.loads(report)["trials"]) == (0, 3), errors
    trace = (tmp_path / "trace").read_text()
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]*)"', trace))
    assert addresses and addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert "htons(53)" not in trace


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_keeps_the_results_and_leaves_no_node(tmp_path, number):
    onnx.save(layers(24, 40), tmp_path / "m.onnx")
    with tuner(tmp_path, "local", "--json") as process:
        until(lambda: has_trials(tmp_path / "db") or process.poll() is not None)
        nodes = children(process.pid)
        os.killpg(process.pid, number)
        report = json.loads(process.communicate()[0])
    assert report["interrupted"] and report["trials"] == len(stored_trials(tmp_path / "db"))
    assert nodes and not any(Path(f"/proc/{pid}").exists() for pid in nodes)


def test_a_run_on_two_nodes_outlives_one(head, tmp_path, capfd):
    scheduler, tasks = tuning.create("round-robin"), tuning.extract_tasks(layers(24, 40, 32), threads=1)
    with (
        pytest.warns(UserWarning, match="going on without node .*: it was lost"),
        second_node_killed_in_a_build(head, tmp_path) as how,
        tuning.Database(tmp_path / "db") as database,
    ):
        scheduler.tune(tasks, max_trials=24, trials_per_round=4, database=database, **how)
    trials = stored_trials(tmp_path / "db")
    assert len(trials) == len({(trial.work.text, str(trial.schedule)) for trial in trials}) == 24
    assert all(trial.seconds and not trial.failure for trial in trials)
    assert not any(task.last_error for task in tasks)
    assert {"built on head", "built on second", "stalled"} <= set(os.listdir(tmp_path))
    assert capfd.readouterr().out == ""


@pytest.mark.slow
def test_rounds_are_built_while_others_are_measured_and_a_measuring_node_may_be_lost(head, tmp_path, monkeypatch):
    def send(dispatcher, node, jobs):
        others = [each[0] for other in dispatcher._nodes.values() for each in other.calls.values()]
        overlaps.extend({each.method, jobs[0].method} for each in others if each.workload is not jobs[0].workload)
        real_send(dispatcher, node, jobs)
        if jobs[0].method == "run" and {"build", "run"} in overlaps and not killed:
            killed.append(kill(second))

    overlaps, killed, real_send = [], [], Dispatcher._send
    monkeypatch.setattr(Dispatcher, "_send", send)
    with (
        pytest.warns(UserWarning, match="going on without node"),
        LocalNode(head.address, 1, {"BURNISH_MACHINE_LOCK": str(tmp_path / "lock")}) as second,
        Cluster(head.address) as cluster,
        tuning.Database(tmp_path / "db") as database,
    ):
        how = {"builder": cluster.builder, "runner": cluster.runner, "database": database}
        tasks = tuning.extract_tasks(layers(24, 40, 32, 48), threads=1)
        tuning.create("round-robin").tune(tasks, max_trials=48, trials_per_round=4, **how)
    trials = stored_trials(tmp_path / "db")
    assert killed and len({(trial.work.text, str(trial.schedule)) for trial in trials if trial.seconds}) == 48 == len(
        trials
    )


@pytest.mark.slow
def test_losing_the_last_node_ends_the_run_with_its_results_stored(tmp_path):
    with (
        LocalNode(cpus=0) as bare_head,
        second_node_killed_in_a_build(bare_head, tmp_path) as how,
        pytest.raises(burnish.BurnishError, match=r"(?s)no node of the cluster can.*it was lost"),
    ):
        burnish.tune(layers(24, 40), threads=1, trials=1000, db=tmp_path / "db", **how)
    assert [trial.failure for trial in stored_trials(tmp_path / "db")] == [None] * 16


@pytest.mark.slow
@pytest.mark.parametrize(("victim", "message"), [("gcs_server", "the cluster's head does not answer"), ("", "")])
def test_losing_the_head_ends_the_run_with_its_results_stored(tmp_path, victim, message):
    """If the driver's own node goes too, Ray may end the process before it can say why."""
    onnx.save(layers(24, 40), tmp_path / "m.onnx")
    with LocalNode(cpus=1) as doomed, tuner(tmp_path, doomed.address) as process:
        until(lambda: has_trials(tmp_path / "db") or process.poll() is not None)
        kill(doomed, victim)
        errors = process.communicate()[1]
    assert process.returncode == 1 and message in errors
    assert {trial.failure for trial in stored_trials(tmp_path / "db")} == {None}


def test_one_node_under_a_programs_own_connection(head, job, tmp_path):
    """Each bad candidate is one failure, the node is taken in Ray's books too, and the connection is left alone."""
    import ray

    until_released = f'int access(const char *, int), usleep(unsigned); while (access("{tmp_path}/go", 0)) usleep(9999)'
    good, crashing, hanging, waiting = (
        tuning.build_candidate(job, function).artifact
        for function in ("default", *map(from_c, ("*(volatile int *)0 = 1", "for (;;)", until_released)))
    )
    ray.init(head.address, logging_level="ERROR")
    try:
        with pytest.raises(burnish.OptionError, match="connected to Ray at"), answering(b"\0\0\0\4") as address:
            Cluster(address).__enter__()
        with Cluster(head.address) as cluster:
            built = cluster.builder.build(job).result().artifact
            runs = [cluster.runner.run(tuning.RunJob(job.workload, each, good, good)) for each in (crashing, built)]
            assert [run.result().failure for run in runs] == ["run", None]
        with Cluster("auto", run_timeout=600) as cluster:
            until(lambda: ray.available_resources().get("CPU"))
            run = cluster.runner.run(tuning.RunJob(job.workload, waiting, good, good))
            until(lambda: not ray.available_resources().get("CPU") or run.done())
            (tmp_path / "go").touch()
            assert run.result().failure == "wrong answer"  # it computes nothing, but did not time out
        with Cluster("auto", run_timeout=1) as cluster:
            run = cluster.runner.run(tuning.RunJob(job.workload, hanging, good, good))
            assert run.result().failure == "run timeout"
        assert ray.get(ray.remote(lambda: 7).remote()) == 7
    finally:
        ray.shutdown()


@pytest.mark.slow
def test_a_build_that_kills_its_agent_is_one_failure(head, job, tmp_path):
    def link(output, objects):
        (tmp_path / str(os.getpid())).touch()
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(900)

    with Cluster(head.address, with_format(link)) as cluster:
        result = cluster.builder.build(job).result()
    assert (result.failure, len(os.listdir(tmp_path))) == ("build", 3) and "ended a node's agent" in result.message


@pytest.mark.slow
def test_a_node_whose_cpus_others_hold_does_not_measure(head, job, monkeypatch):
    import ray

    monkeypatch.setattr("burnish.tuning.cluster.connection.RESERVE_TIMEOUT_S", 1)
    with Cluster(head.address) as cluster:
        assert (held := ray.util.placement_group([{"CPU": 1}])).wait(600), held
        with pytest.raises(burnish.BurnishError, match="other Ray tasks or actors have held its CPUs"):
            cluster.runner.roofline(job.workload).result()


def test_a_connection_that_is_shut_down_starts_no_new_ray(head, job, monkeypatch):
    import ray

    with Cluster(head.address) as cluster:
        elsewhere = replace(job.workload, target=replace(job.workload.target, cpu="other"))
        with pytest.raises(burnish.BurnishError, match=r"(?s)can measure.*its CPU is .*, not other"):
            cluster.runner.roofline(elsewhere).result()
        monkeypatch.setattr(ray, "init", lambda: started.append(True))
        started = []
        ray.shutdown()
        assert "was shut down" in str(cluster.builder.build(job).exception())
    assert not started


def test_a_build_function_needs_no_module_on_the_nodes(head, job, tmp_path, monkeypatch):
    (tmp_path / "only_here.py").write_text(
        "WORD = 'sent'\ndef link(output, _):\n    open(output, 'w').write(WORD)\nlink.output_format = 'txt'\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    cluster, before = Cluster(head.address, "only_here:link"), signal.getsignal(signal.SIGTERM)
    with cluster:
        assert cluster.builder.build(job).result().artifact.content == b"sent"
        assert signal.getsignal(signal.SIGTERM) is before
    with pytest.raises(burnish.OptionError, match="not open"):
        cluster.builder.build(job)


@pytest.mark.slow
def test_nodes_with_another_burnish_or_none_say_so(job, tmp_path):
    changed, missing = tmp_path / "changed", tmp_path / "missing"
    shutil.copytree(Path(burnish.__file__).parent, changed / "burnish")
    with open(changed / "burnish/version.py", "a") as file:
        file.write("# changed\n")
    missing.mkdir()
    (missing / "burnish.py").write_text("raise ModuleNotFoundError('none here')")
    with (
        LocalNode(cpus=1, environment={"PYTHONPATH": str(changed)}) as first,
        LocalNode(first.address, 1, {"PYTHONPATH": str(missing)}),
        pytest.warns(UserWarning, match="going on without"),
        Cluster(first.address) as cluster,
    ):
        message = str(cluster.builder.build(job).exception())
    assert re.search(r"it has burnish .*; install burnish .* there", message)
    assert "its Python cannot import burnish (none here)" in message


def test_agents_of_two_drivers_never_measure_beside_other_work(job, tmp_path):
    """Nor do overlapping builds keep a measurement waiting for good."""

    def link(output, objects):
        (tmp_path / "building").touch()
        until((tmp_path / "go").exists)
        Path(output).touch()
        with open(tmp_path / "order", "a") as order:
            order.write("build ")

    @contextmanager
    def reserve():
        with open(tmp_path / "order", "a") as order:
            order.write("measure ")
        was_locked.append(is_locked(folder))
        yield

    def is_locked(path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        finally:
            os.close(descriptor)
        return False

    folder, was_locked = Path(os.environ["BURNISH_MACHINE_LOCK"]), []
    settings = AgentSettings(cloudpickle.dumps(with_format(link)), 600, 30)
    builder, measurer = Agent(settings, 2, nullcontext), Agent(settings, 1, reserve)
    with ThreadPoolExecutor() as threads:
        threads.submit(builder.build, job.workload, [(job.schedule,)])
        until((tmp_path / "building").exists)
        threads.submit(measurer.run, job.workload, [])
        until(lambda: is_locked(folder / "gate") or was_locked)
        threads.submit(builder.build, job.workload, [(job.schedule,)])
        (tmp_path / "go").touch()
    builder.close()
    assert ((tmp_path / "order").read_text(), was_locked) == ("build measure build ", [True])


def test_a_lock_that_stays_held_is_an_error(job, monkeypatch):
    monkeypatch.setattr("burnish.tuning.cluster.agent.LOCK_TIMEOUT_S", 0.1)
    agent = Agent(AgentSettings(cloudpickle.dumps("default"), 60, 30), 1, nullcontext)
    with _machine_lock(fcntl.LOCK_SH), pytest.raises(burnish.BurnishError, match="another process has held"):
        agent.run(job.workload, [])


@contextmanager
def answering(reply):
    """The address of a server that says `reply` to its one caller."""

    def serve():
        with server.accept()[0] as connection:
            connection.recv(100)
            connection.sendall(reply)

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve, daemon=True).start()
        yield f"127.0.0.1:{server.getsockname()[1]}"


@pytest.mark.parametrize("address", ["", "nonsense", "ray://127.0.0.1:10001", "127.0.0.1:port", "127.0.0.1:1/x", 6379])
def test_a_malformed_address_is_refused(address):
    with pytest.raises(burnish.OptionError, match="is no address of a Ray cluster"):
        Cluster(address).__enter__()


def test_an_address_with_no_cluster_is_refused():
    with socket.socket() as deaf, pytest.raises(burnish.OptionError, match=r"no Ray cluster at .*refused"):
        deaf.bind(("127.0.0.1", 0))
        Cluster(f"127.0.0.1:{deaf.getsockname()[1]}").__enter__()
    with answering(b"HTTP/1.1 400 Bad") as address, pytest.raises(burnish.OptionError, match="something else answers"):
        Cluster(address).__enter__()


def test_without_ray_the_error_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(burnish.OptionError, match=r"needs Ray.*extra `cluster`"):
        Cluster("local").__enter__()
