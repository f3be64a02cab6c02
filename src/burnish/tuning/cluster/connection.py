"""All that a driver asks of Ray: a connection, the list of nodes, and an actor on each."""

import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from ipaddress import ip_address
from pathlib import Path
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

from burnish.errors import BurnishError, OptionError
from burnish.measuring.workload import Workload
from burnish.target import usable_cores
from burnish.tuning import interrupts
from burnish.tuning.cluster.agent import Agent, AgentSettings, NodeDescription
from burnish.tuning.cluster.dispatch import Dispatcher, Method, NodeListing

ANSWER_TIMEOUT_S = 10
RESERVE_TIMEOUT_S = 60
SILENCE_S = 25  # the head counts as lost after this much silence; after 60 s, Ray would end this process
CLOSE_TIMEOUT_S = 1
POLL_S = 1.0
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"
_ADDRESS_FIX = 'give the head\'s HOST:PORT as `ray start --head` prints it, "auto" or "local"'
_connection = threading.Lock()


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Connect to Ray for the length of the block, unless the program has connected already."""
    try:
        with interrupts.postponed():
            import ray
    except ImportError as error:
        raise OptionError(f"a cluster needs Ray ({error})", fix="install burnish's extra `cluster`") from error
    with ExitStack() as stack:
        if ray.is_initialized():
            _check_same(address, ray.get_runtime_context().gcs_address)
        else:
            if address == "local":
                # Under `uv run`, Ray would copy the working folder and fetch its packages anew.
                stack.enter_context(patch("ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV", False))
                address = stack.enter_context(LocalNode()).address
            if address != "auto" and ip_address(_find_head(address)).is_loopback:
                # Ray would swap the address for the one that it finds by connecting a socket to a public DNS server.
                stack.enter_context(patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
            # Ray would announce a lost node on stdout, among the results.
            stack.enter_context(patch("ray._private.worker.print_to_stdstream", lambda *_, **__: None))
            stack.callback(_shut_down)
            _init(address)
        yield


def _init(address: str) -> None:
    import ray

    handler = signal.getsignal(signal.SIGTERM)
    try:
        if not any(map(_is_raylet, Path("/proc").glob("[0-9]*"))):  # Ray would wait a minute for one
            raise ConnectionError("no Ray node runs on this machine")
        ray.init(address, logging_level="ERROR", log_to_driver=False)
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        fix = "run this on one of its nodes, with its versions of Ray and Python, and its token"
        raise OptionError(str(error).rstrip("."), where=f"cannot join the Ray cluster at {address}", fix=fix) from error
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)  # Ray's handler would exit without storing the rounds in flight


def _shut_down() -> None:
    import ray

    with _connection:
        ray.shutdown()


@contextmanager
def _still_connected() -> Iterator[None]:
    """Keep Ray connected during the block, or raise if it has been shut down.

    Threads that may outlive the connection need this, because a call to Ray would then start a new local cluster.
    """
    import ray

    with _connection:
        if not ray.is_initialized():
            raise BurnishError("the connection to Ray was shut down")
        yield


def _is_raylet(process: Path) -> bool:
    with suppress(OSError):
        return (process / "comm").read_bytes().startswith(b"raylet")
    return False


def _split(address: str) -> tuple[str, int]:
    with suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and parts.netloc == address:
            return parts.hostname, parts.port
    raise OptionError(f"{address!r} is no address of a Ray cluster", fix=_ADDRESS_FIX)


def _find_head(address: str) -> str:
    """Check that a gRPC server answers at `address`, and return its IP address.

    Ray itself would retry a wrong address for minutes, and ignore Ctrl-C meanwhile.
    """
    try:
        with socket.create_connection(_split(address), ANSWER_TIMEOUT_S) as connection:
            connection.sendall(_HTTP2_GREETING)
            if connection.recv(9)[3:4] == b"\4":  # gRPC's first frame is its settings
                return str(connection.getpeername()[0])
        cause = "something else answers there"
    except OSError as error:
        cause = error.strerror or str(error)
    raise OptionError(cause, where=f"there is no Ray cluster at {address}", fix=_ADDRESS_FIX)


def _check_same(address: str, present: str) -> None:
    """Raise unless `address` names the cluster at `present`, to which the program is connected already."""
    if address not in ("auto", "local", present):
        (host, port), (its_host, its_port) = _split(address), _split(present)
        found = _find_head(address)
        if port != its_port or not (its_host in (host, found) or ip_address(found).is_loopback):
            raise OptionError(f"this program is connected to Ray at {present}, not {address}", fix='give "auto"')


class LocalNode:
    """A Ray node that listens on loopback only, and ends with this process. Without `head`, it is the head."""

    def __init__(self, head: str = "", cpus: int | None = None, environment: dict[str, str] | None = None) -> None:
        self._arguments = head, str(usable_cores() if cpus is None else cpus)
        self._environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | (environment or {})

    def __enter__(self) -> "LocalNode":
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("node.py"), *self._arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,  # out of Ctrl-C's reach
                env=self._environment,
            )
            try:
                assert self.process.stdout
                self.address = self.process.stdout.readline().strip()
                if not self.address:
                    log.seek(0)
                    raise BurnishError("".join(log.readlines()[-5:]).strip(), where="cannot start a local Ray node")
            except BaseException:
                self.__exit__()
                raise
        return self

    def __exit__(self, *_: object) -> None:
        with self.process:  # it ends when its input does
            pass


@contextmanager
def watching(dispatcher: Dispatcher) -> Iterator[None]:
    """Poll Ray's list of nodes during the block, and tell the dispatcher of those that come and go."""
    import ray

    def look() -> None:
        listings = [
            NodeListing(node["NodeID"], f"node {node['NodeID'][:6]} at {node['NodeManagerAddress']}", cpus)
            for node in ray.nodes()
            if node["Alive"] and (cpus := int(node["Resources"].get("CPU", 0)))
        ]
        dispatcher.update(listings)

    def watch() -> None:
        while not stop.wait(POLL_S):
            alarm = threading.Timer(SILENCE_S, dispatcher.fail, [lost])
            alarm.start()
            with suppress(ray.exceptions.RaySystemError):  # it was shut down meanwhile
                look()
            alarm.cancel()

    look()
    lost = BurnishError("the cluster's head does not answer", fix="what has been measured is stored")
    stop, thread = threading.Event(), threading.Thread(target=watch, name="burnish-watcher", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(POLL_S)


class RayAgentClient:
    """An `AgentClient` whose agent lives in a Ray actor that is pinned to one node."""

    @_still_connected()
    def __init__(self, listing: NodeListing, fingerprint: str, settings: AgentSettings) -> None:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        unwanted = None if {"", os.getcwd()} & {*sys.path} else os.getcwd()
        self._start_arguments = (
            fingerprint,
            unwanted,
            pickle.dumps(partial(_start_agent, settings, listing.cpus, RESERVE_TIMEOUT_S)),
        )
        place = NodeAffinitySchedulingStrategy(listing.id, soft=False)
        self._actor = _host().options(scheduling_strategy=place, max_concurrency=listing.cpus + 2).remote()
        self._has_workers = False

    @_still_connected()
    def describe(self) -> Future[NodeDescription]:
        return _answer(self._actor.start.remote(*self._start_arguments))

    @_still_connected()
    def call(self, method: Method, workload: Workload, jobs: Sequence[tuple[object, ...]]) -> Future[list[Any]]:
        self._has_workers = True
        return _answer(self._actor.call.remote(method, pickle.dumps((workload, jobs))))

    def close(self) -> None:
        import ray

        with suppress(BurnishError), _still_connected():
            if self._has_workers:  # close them first: if killed, they would leave their files behind
                ray.wait([self._actor.close.remote()], timeout=CLOSE_TIMEOUT_S)
            ray.kill(self._actor)


def _answer(reference: Any) -> Future[Any]:
    """Turn an actor's reply into a future. The reply is a pickled result, or a string with the reason for a refusal."""

    def unpack(answer: Future[bytes | str]) -> None:
        try:
            if isinstance(content := answer.result(), str):
                raise BurnishError(content)
            unpacked.set_result(pickle.loads(content))
        except BurnishError as error:
            unpacked.set_exception(error)
        except Exception as error:
            raised = getattr(error, "cause", None)  # by the host's own code
            unpacked.set_exception(ConnectionError(repr(raised) if isinstance(raised, Exception) else "it was lost"))

    unpacked: Future[Any] = Future()
    reference.future().add_done_callback(unpack)
    return unpacked


@cache
def _host() -> Any:
    """Return the class of the Ray actor that holds an agent."""
    import ray

    class Host:
        """A local class is pickled by value, so it can report even from a node whose burnish is missing or differs."""

        def start(self, wanted: str, unwanted: str | None, start_agent: bytes) -> bytes | str:
            # Ray puts the driver's working folder first, where a library named copy.so would hide Python's module.
            sys.path.sort(key=lambda folder: folder == unwanted)
            try:
                from burnish.tuning.cluster.agent import fingerprint
            except Exception as error:
                return f"its Python cannot import burnish ({error}); install {wanted} there"
            if fingerprint() != wanted:
                return f"it has {fingerprint()}; install {wanted} there"
            return self._answer(lambda: self._keep(pickle.loads(start_agent)()))

        def _keep(self, agent: Any) -> object:
            self._agent = agent
            return agent.describe()

        def call(self, method: str, arguments: bytes) -> bytes | str:
            return self._answer(lambda: getattr(self._agent, method)(*pickle.loads(arguments)))

        def close(self) -> None:
            self._agent.close()

        def _answer(self, work: Callable[[], object]) -> bytes | str:
            from burnish.errors import BurnishError

            try:
                return pickle.dumps(work())
            except BurnishError as error:
                return str(error)

    return ray.remote(num_cpus=0, enable_task_events=False)(Host)


def _start_agent(settings: AgentSettings, cpus: int, reserve_timeout_s: float) -> Agent:
    return Agent(settings, cpus, partial(_reserved, cpus, reserve_timeout_s))


@contextmanager
def _reserved(cpus: int, timeout_s: float) -> Iterator[None]:
    """Reserve all of this node's CPUs with Ray, so that it schedules no other task here during a measurement."""
    import ray

    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    group = ray.util.placement_group([{"CPU": cpus}], bundle_label_selector=[here])
    try:
        if not group.wait(timeout_s):
            raise BurnishError(f"other Ray tasks or actors have held its CPUs for {timeout_s:g} s")
        yield
    finally:
        ray.util.remove_placement_group(group)
