"""The disk cache behind InferenceSession."""

import errno
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from models import assert_same, normal, parse

import burnish
from burnish.cache import source_digest
from burnish.compiler import pipeline
from burnish.inference.cache import folder as cache_folder
from burnish.inference.cache import keys, loading
from burnish.inference.cache.folder import CacheFolder, configured_folder
from burnish.inference.edits import Edits
from burnish.options import Options
from burnish.target import usable_cores

X = normal(2, 8)
A, B, C, D = (letter * 64 for letter in "abcd")


@pytest.fixture(autouse=True)
def libraries(tmp_path, monkeypatch):
    monkeypatch.setenv("BURNISH_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("BURNISH_CACHE_SIZE", raising=False)
    return tmp_path / "cache" / "libraries"


@pytest.fixture
def compilations(monkeypatch):
    calls, compile_model = [], pipeline.compile_model
    monkeypatch.setattr(pipeline, "compile_model", lambda *given: calls.append(given) or compile_model(*given))
    return calls


def adder(seed=0):
    return parse("g (float[N, 8] x) => (float[N, 8] y) { y = Add(x, w) }", w=normal(8, seed=seed))


def use(source=None, seed=0):
    session = burnish.InferenceSession(source or adder(seed).SerializeToString())
    assert_same(session.run(None, {"x": X}), [X + normal(8, seed=seed)])
    return session


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def kept(folder):
    """The entries that are libraries."""
    return [path for path in files(folder) if path.read_bytes().startswith(b"\x7fELF")]


def python(program, *arguments):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def put(folder, key, size=96):
    with folder.drafting(key) as draft:
        draft.write_bytes(bytes(size))
        folder.keep(key, draft)


def test_the_same_content_compiles_once(tmp_path, libraries, compilations):
    onnx.save(adder(), path := tmp_path / "model.onnx")
    for source in (path, path.read_bytes(), shutil.copy(path, tmp_path / "copy.onnx"), adder()):
        use(source)
    assert len(compilations) == len(kept(libraries)) == 1
    assert libraries.stat().st_mode & 0o077 == 0
    onnx.save(adder(seed=1), path)
    use(path, seed=1)


def test_spellings_of_the_same_options_share_an_entry(compilations):
    def open_with(threads, size=2, exact=False):
        options = burnish.SessionOptions(intra_op_num_threads=threads)
        options.add_free_dimension_override_by_name("N", size)
        burnish.InferenceSession(adder(), options, exact=exact)

    for threads in (0, usable_cores(), -1):
        open_with(threads)
    open_with(np.int64(usable_cores()), size=np.int64(2), exact=0)
    assert len(compilations) == 1
    open_with(usable_cores() + 1)
    assert len(compilations) == 2


def test_external_data_is_part_of_the_content(tmp_path, compilations):
    onnx.save(adder(), path := tmp_path / "model.onnx", save_as_external_data=True, location="w", size_threshold=0)
    for seed in (0, 1, 0):
        (tmp_path / "w").write_bytes(normal(8, seed=seed).tobytes())
        os.utime(tmp_path / "w", (0, 0))
        use(path, seed)
    assert len(compilations) == 2


def test_a_hit_can_compile_later_from_another_working_folder(tmp_path, monkeypatch):
    model = parse("g (float[2, 8] x, int64[1] s) => (float[] y) { a = Add(x, w)\n y = ReduceSum(a, s) }", w=normal(8))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="w", size_threshold=0)
    monkeypatch.chdir(tmp_path)
    miss, hit = (burnish.InferenceSession("model.onnx") for _ in range(2))
    monkeypatch.chdir(tmp_path / "cache")
    assert_same(hit.run(None, {"x": X, "s": [0]}), [(X + normal(8)).sum(0, keepdims=True)])
    for fact in ("get_inputs", "get_outputs", "get_modelmeta"):
        assert getattr(hit, fact)() == getattr(miss, fact)()


def test_a_live_session_does_not_mix_old_and_new_external_data(tmp_path):
    model = parse("g (float[2, 8] x, int64[1] s) => (float[] y) { a = Add(x, w)\n y = ReduceSum(a, s) }", w=normal(8))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="w", size_threshold=0)
    session = burnish.InferenceSession(tmp_path / "model.onnx")
    session.run(None, {"x": X, "s": [0]})
    (tmp_path / "w").write_bytes(normal(9).tobytes())
    assert_same(session.run(None, {"x": X, "s": [0]}), [(X + normal(8)).sum(0, keepdims=True)])
    with pytest.raises(burnish.ModelError, match="external data 'w' has changed"):
        session.run(None, {"x": X, "s": [-1]})


def test_data_that_changes_under_the_compiler_is_not_cached(tmp_path, libraries, monkeypatch):
    onnx.save(adder(), path := tmp_path / "model.onnx", save_as_external_data=True, location="w", size_threshold=0)
    compile_model = pipeline.compile_model

    def interfering(*given):
        (tmp_path / "w").write_bytes(normal(8, seed=1).tobytes() + b"longer")
        return compile_model(*given)

    monkeypatch.setattr(pipeline, "compile_model", interfering)
    use(path, seed=1)
    assert not kept(libraries)


def test_everything_that_steers_the_compiler_is_in_the_key(monkeypatch):
    model = keys.ModelKeys("digest", None, ())
    values = [np.array([1, 2]), np.array([2, 1]), np.array([[1, 2]]), np.array([1, 2], np.uint64)]
    choices = [Options(), Options(threads=7), Options(dims={"N": 1}), Options(dims={"N": 2}), Options(target="x86-64")]
    choices += [Options(shapes={"x": (1, 8)}), *(Options(values={"s": value}) for value in values)]
    found = [model.key(options, Edits()) for options in choices] + [model.key(Options(), Edits(("w",)))]
    assert found[0] == model.key(Options(), Edits())
    for name in ("describe_machine", "describe_compiler"):
        monkeypatch.setattr(keys, name, lambda: ["another"])
        found.append(model.key(Options(), Edits()))
    assert len(set(found)) == len(found)


def test_editing_the_package_changes_the_key(tmp_path, monkeypatch):
    monkeypatch.setattr(keys.version, "__file__", str(tmp_path / "version.py"))
    seen = []
    for text in ("int a;", "int b;", "int a;"):
        (tmp_path / "runtime.c").write_text(text)
        seen.append(source_digest.__wrapped__())
    assert seen[0] == seen[2] != seen[1]


def test_processes_share_one_compilation_and_a_hit_needs_no_compiler(tmp_path):
    onnx.save(parse("g (float[2, 3] x, int64[1] s) => (float[] y) { y = ReduceSum(x, s) }"), tmp_path / "model.onnx")
    program = """if True:
        import sys, burnish
        session = burnish.InferenceSession(sys.argv[1])
        print(flush=True)
        input()
        shape = session.run(None, {"x": [[0.0] * 3] * 2, "s": [0]})[0].shape
        print(shape, bool({"onnx", "llvmlite", "burnish.compiler.pipeline"} & sys.modules.keys()))
    """
    burnish.InferenceSession(tmp_path / "model.onnx")  # leaves the demand for `s`
    racers = [python(program, tmp_path / "model.onnx") for _ in range(2)]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        print(file=racer.stdin, flush=True)
    assert sorted(racer.communicate()[0] for racer in racers) == ["(1, 3) False\n", "(1, 3) True\n"]


def test_a_damaged_entry_is_rebuilt(libraries, compilations):
    use()
    (entry,) = kept(libraries)
    whole = entry.read_bytes()
    other_weights = whole.replace(normal(8).tobytes(), normal(8, seed=1).tobytes())
    assert other_weights != whole
    for damaged in (b"", whole[: len(whole) // 2], other_weights):
        entry.unlink()
        entry.write_bytes(damaged)
        use()
    (summary,) = set(files(libraries)) - {entry}
    summary.write_bytes(summary.read_bytes().replace(b'"x"', b'"z"'))
    use()
    assert len(compilations) == 4


def test_a_session_outlives_its_entry(libraries):
    use()
    session = use()
    shutil.rmtree(libraries)
    assert_same(session.run(None, {"x": X}), [X + normal(8)])


@pytest.mark.parametrize("is_hit", [False, True])
def test_a_session_outlives_eviction_by_another_host(tmp_path, libraries, is_hit):
    """Truncating a file takes its pages from those who have mapped it, as deleting it does on NFS."""
    program = """if True:
        import sys, burnish
        from burnish.inference.cache import loading
        loading._file_system_of = lambda path: 0x6969  # NFS
        session = burnish.InferenceSession(sys.argv[1])
        print("burnish.compiler.pipeline" not in sys.modules, flush=True)
        input()
        print(session.run(None, {"x": [[0.0] * 8]})[0].tolist())
    """
    onnx.save(adder(), path := tmp_path / "model.onnx")
    if is_hit:
        use(path)
    with python(program, path) as user:
        assert user.stdout.readline() == f"{is_hit}\n"
        (entry,) = kept(libraries)
        os.truncate(entry, 0)
        assert (user.communicate("\n")[0], user.returncode) == (f"{[normal(8).tolist()]}\n", 0)


def test_a_local_entry_is_mapped_so_that_processes_share_it(libraries, monkeypatch):
    libraries.mkdir(parents=True)
    kind = int(subprocess.check_output(["stat", "--file-system", "--format=%t", libraries]), 16)
    monkeypatch.setattr(loading, "_LOCAL_FILE_SYSTEMS", {kind: "this one"})
    sessions = [use()]
    (entry,) = kept(libraries)
    assert str(entry) in Path("/proc/self/maps").read_text(), sessions


def test_files_that_another_host_has_deleted_are_no_failure(libraries, monkeypatch):
    """NFS calls them stale: here a lock that was waited for, and an entry that was listed."""
    folder = CacheFolder(libraries, limit_bytes=10**6)
    put(folder, A)
    stale = OSError(errno.ESTALE, "Stale file handle")
    flock, stat, failures = fcntl.flock, Path.stat, [stale]

    def flock_stale_once(*given):
        if failures:
            raise failures.pop()
        flock(*given)

    def stat_stale(path, **options):
        if path.name == A:
            raise stale
        return stat(path, **options)

    monkeypatch.setattr(fcntl, "flock", flock_stale_once)
    monkeypatch.setattr(Path, "stat", stat_stale)
    put(folder, B)
    assert folder.find(B) and not failures


def test_the_least_recently_used_go_first(libraries):
    folder = CacheFolder(libraries, limit_bytes=300)
    for key in (A, B, C):
        put(folder, key)
    (libraries / "notes.txt").write_text("not the cache's to delete" * 100)
    assert folder.find(A)
    put(folder, D)
    assert [path.name for path in files(libraries)] == [A, C, D, "notes.txt"]
    put(folder, B, size=1000)
    assert [path.name for path in files(libraries)] == [A, C, D, "notes.txt"]


def test_the_number_of_entries_is_bounded(libraries, monkeypatch):
    monkeypatch.setattr(cache_folder, "MOST_ENTRIES", 2)
    for key in (A, B, C):
        put(CacheFolder(libraries, limit_bytes=10**6), key)
    assert [path.name for path in files(libraries)] == [B, C]


@pytest.mark.parametrize(("variable", "value"), [("BURNISH_CACHE_SIZE", "100"), ("BURNISH_CACHE_DIR", "NONE")])
def test_works_with_nothing_kept(tmp_path, monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    monkeypatch.chdir(tmp_path)
    with warnings.catch_warnings(action="error"):
        use()
    assert not files(tmp_path)


def test_settings(tmp_path, monkeypatch):
    monkeypatch.delenv("BURNISH_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for text, size in [("", 10 << 30), ("500M", 500 << 20), ("1.5 GiB", 3 << 29), ("4096", 4096)]:
        monkeypatch.setenv("BURNISH_CACHE_SIZE", text)
        assert configured_folder() == CacheFolder(tmp_path / "burnish" / "libraries", size)
    monkeypatch.setenv("BURNISH_CACHE_SIZE", "lots")
    with pytest.raises(burnish.OptionError, match=r"BURNISH_CACHE_SIZE.*500M"):
        use()


def test_the_draft_of_a_killed_process_is_removed_and_a_live_one_is_not(libraries):
    program = """if True:
        import sys
        from burnish.inference.cache.folder import configured_folder
        with configured_folder().drafting(sys.argv[1]) as draft:
            draft.write_text("half")
            print(draft, flush=True)
            input()
    """
    with python(program, A) as writer:
        draft = writer.stdout.readline().strip()
        use()
        assert os.path.exists(draft)
        writer.send_signal(signal.SIGKILL)
    use()
    assert not os.listdir(libraries / "drafts")


@pytest.mark.parametrize("is_hit", [False, True])
def test_any_next_session_removes_the_weights_of_a_killed_compilation(tmp_path, libraries, is_hit):
    """The process dies at the worst moment: its library is linked, and is not yet an entry."""
    program = """if True:
        import os, signal, sys, burnish
        from burnish.inference.cache import cached_model
        cached_model.load_entry = lambda draft: os.kill(os.getpid(), signal.SIGKILL)
        burnish.InferenceSession(sys.argv[1])
    """

    def copies():
        return [path for path in files(libraries) if normal(8, seed=1).tobytes() in path.read_bytes()]

    if is_hit:
        use()
    onnx.save(adder(seed=1), path := tmp_path / "model.onnx")
    with python(program, path) as victim:
        assert victim.wait() == -signal.SIGKILL
    assert copies()
    use()
    assert not copies() and not os.listdir(libraries / "drafts")


def test_one_lock_that_cannot_be_opened_does_not_end_the_sweep(libraries):
    for number in range(20):
        workspace, lock = (libraries / "drafts" / f"{number:064}{suffix}" for suffix in ("", ".lock"))
        if number % 2:
            lock.mkdir(parents=True)
        else:
            workspace.mkdir(parents=True)
            (workspace / "entry.so").write_text("weights")
            lock.touch()
    CacheFolder(libraries, limit_bytes=10**6).sweep()
    assert not files(libraries)


def test_an_unwritable_cache_warns_once_and_works(libraries):
    libraries.parent.write_text("a file where the folder should be")
    with pytest.warns(UserWarning, match="BURNISH_CACHE_DIR") as caught:
        use()
        use(seed=1)
    assert len(caught) == 1


def test_a_missing_linker_is_not_blamed_on_the_cache(libraries, monkeypatch):
    monkeypatch.setenv("CC", "false")
    with warnings.catch_warnings(action="error"), pytest.raises(burnish.BuildError, match="C compiler failed"):
        use()
    assert not kept(libraries)


def test_custom_operators_bypass_the_cache(libraries):
    model = parse("g (float[N, 8] x) => (float[N, 8] y) { y = com.example.Scale(x) }")
    model.opset_import.add(domain="com.example", version=1)
    for factor in (2, 3):

        def scale(node, x, factor=factor):
            return node.compute(x.shape, lambda i: x[i] * factor)

        session = burnish.InferenceSession(model.SerializeToString(), custom_ops={"com.example.Scale": scale})
        assert_same(session.run(None, {"x": X}), [X * factor])
    assert not files(libraries)
