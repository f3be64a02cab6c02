"""Libraries used from C, and the parts of the runtime that only C can reach."""

import platform
import re
import subprocess

import numpy as np
import pytest
from amx import WITH_AMX
from models import dense, encoder, parse, reference
from needs import needs
from paths import C_PROGRAMS, ROOT

import burnish
from burnish.runtime.header import C_FOLDER
from burnish.target import find_target, runs_here

STRICT = ["-Wall", "-Wextra", "-Werror"]


def output_of(*command, folder):
    return subprocess.check_output(command, cwd=folder, text=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("c")
    pick = "g (int64[2] index, int64[2] divisor) => (y) { found = Gather(table, index) y = Div(found, divisor) }"
    burnish.compile(parse(pick, table=np.int64([10, 20, 30])), name="pick").export_library(folder / "pick.so")
    grow = "g (float[n] x) => (y) { y = Concat<axis=0>(x, x) }"
    burnish.compile(parse(grow), name="grow").export_library(folder / "grow.so")
    burnish.compile(encoder()).export_library(folder / "model.so")
    return folder


def test_the_example_runs_with_no_python(folder):
    output_of("cc", *STRICT, ROOT / "examples/run_model.c", "-I.", "./model.so", "-o", "example", folder=folder)
    head, numbers = subprocess.check_output(["./example"], cwd=folder, env={}, text=True).split(":")
    (want,) = reference(encoder(), {"ids": np.ones((4, 4), np.int64), "mask": np.ones((4, 4), np.int64)})
    assert head == f"y, {want.size} elements"
    np.testing.assert_allclose(np.float32(numbers.split()), want.flat[:4], atol=1e-5)


def test_a_library_needs_only_libc_and_exports_only_its_prefix(folder):
    needed = re.findall(r"\blib(\w+)\.so", output_of("ldd", "./model.so", folder=folder))
    assert {"c"} <= set(needed) <= {"c", "m", "pthread"}
    exported = output_of("nm", "-D", "--defined-only", "--format=just-symbols", "pick.so", folder=folder).split()
    declared = re.findall(r"\b(pick_\w+)\(", (folder / "pick.h").read_text())
    assert set(exported) == {
        *declared,
        *(f"pick_private_{name}" for name in ("profile", "init", "inputs_fit", "number_runs", "use_openmp")),
    }


def test_the_abi_reports_every_misuse(folder):
    output_of(
        "cc", "-std=c99", *STRICT, C_PROGRAMS / "abi.c", "-I.", "./pick.so", "./grow.so", "-o", "abi", folder=folder
    )
    assert [line.strip() for line in output_of("./abi", folder=folder).splitlines()] == [
        "threads: 1 threads must be from 0 to 1024, not -1",
        "create: 0",
        "run: 0",
        "result: 10 2",
        "count: 1 expected 2 inputs, got 1",
        "session: 1 the session is NULL",
        "output: 1 output 'y': expected int64[2], got int64[3]; dimension 0 must be 2",
        "type: 1 input 'index': expected int64[2], got int32[2]",
        "data: 1 input 'index': its data is NULL or misaligned",
        "index: 2 Gather node 'found': an index is out of range: 3 on an axis of 3 elements",
        "zero: 2 Div node 'y': integer division by zero",
        "quiet: 2",
        f"grown: 0 {3 * 2**20}",
        "info: x -1 1",
    ]


@needs("sanitisers")
def test_the_pool_runs_each_task_once_with_no_data_race(tmp_path):
    flags = ["-O1", "-fsanitize=thread", "-pthread", f"-I{C_FOLDER}"]
    output_of("cc", *STRICT, *flags, C_PROGRAMS / "pool.c", "-o", "pool", folder=tmp_path)
    # ThreadSanitizer cannot cope with the wider address randomisation of newer kernels.
    output_of("setarch", platform.machine(), "-R", "./pool", folder=tmp_path)


@needs("x86-64")
def test_a_small_signal_stack_is_named_as_the_reason_why_amx_is_refused(tmp_path):
    """AMX's registers alone take 8 kB of a signal's frame. A library with a variant that does without still runs."""
    (tmp_path / "main.c").write_text("""#include <signal.h>
        #include <stdio.h>
        #include <stdlib.h>
        #include "model.h"
        int main(int count, char **arguments) {
            size_t size = atoi(arguments[1]);
            if (sigaltstack(&(stack_t){.ss_sp = malloc(size), .ss_size = size}, NULL)) return 1;
            burnish_error error;
            burnish_session *session;
            puts(model_session_create(1, &session, &error) ? error.message : model_session_variant(session));
        }""")

    def outcome(target, stack_bytes):
        burnish.compile(dense(), target=target).export_library(tmp_path / "model.so")
        output_of("cc", "main.c", "./model.so", folder=tmp_path)
        return output_of("./a.out", str(stack_bytes), folder=tmp_path).strip()

    assert outcome([WITH_AMX, "x86-64"], 8192) == "x86-64"
    if runs_here(find_target(WITH_AMX)):
        assert re.search("Linux refuses .* sigaltstack is too small", outcome(WITH_AMX, 8192))
        assert outcome(WITH_AMX, 65536).endswith("+amx-tile+amx-int8+amx-bf16")
    else:
        assert re.search("this machine lacks:.* amx-tile", outcome(WITH_AMX, 8192))
