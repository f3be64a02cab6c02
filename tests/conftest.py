import os
import signal
from collections import Counter

import pytest
from needs import NEEDS, missing_for


def pytest_addoption(parser):
    parser.addoption("--update-golden", action="store_true", help="rewrite the golden files from today's output")
    parser.addoption("--require-tools", action="store_true", help="fail, not skip, if a test's tool is not installed")


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "needs(*names): skipped if the machine lacks one of these; see tests/support/needs.py"
    )
    config.addinivalue_line("markers", "sampled(every): of the cases that are not slow, all but each n-th become so")


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    seen = Counter()
    for item in items:
        if (sampled := item.get_closest_marker("sampled")) and not item.get_closest_marker("slow"):
            if seen[item.function] % sampled.kwargs["every"]:
                item.add_marker(pytest.mark.slow)
            seen[item.function] += 1


@pytest.hookimpl(tryfirst=True)  # before the fixtures, which may use what is missing
def pytest_runtest_setup(item):
    if missing := missing_for(item):
        reason = "needs " + ", ".join(f"{name} ({NEEDS[name].fix})" for name in missing)
        if item.config.getoption("--require-tools") and all(NEEDS[name].is_installable for name in missing):
            pytest.fail(reason, pytrace=False)
        item.user_properties += [("missing", name) for name in missing]  # these travel back from xdist's workers
        pytest.skip(reason)


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.getreports("skipped")
    properties = [each for report in reports for each in getattr(report, "user_properties", ())]
    if counts := Counter(name for key, name in properties if key == "missing"):
        terminalreporter.section("skipped: what is missing, how many tests need it, and how to get it")
        for name, count in sorted(counts.items()):
            terminalreporter.line(f"{name:<12}{count:>4}  {NEEDS[name].fix}")
        terminalreporter.line("On Debian or Ubuntu, .ci/run installs all the packages and runs the tests.")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps burnish's files out of the user's home. Downloaded models and zig's own libraries stay where they are."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", f"{cache}/huggingface"))
        patch.setenv("ZIG_GLOBAL_CACHE_DIR", os.environ.get("ZIG_GLOBAL_CACHE_DIR", f"{cache}/zig"))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        patch.setenv("BURNISH_HUB", "NONE")
        patch.delenv("BURNISH_DB", raising=False)
        patch.delenv("BURNISH_VARIANT", raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def ctrl_c():
    """A shell's `&` has SIGINT ignored, and the processes that tests interrupt would inherit that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
