"""Exporting through another build function than the default."""

import subprocess
import tarfile
from pathlib import Path

import pytest
from models import assert_same, dense, normal, reference

import burnish

FEEDS = {"x": normal(5, 24)}


def link(output, objects):
    subprocess.run(["cc", "-shared", *objects, "-o", output, "-lm", "-pthread"], check=True)


link.output_format = "so"


@pytest.mark.parametrize("build_func", [link, f"{__name__}:link"])
def test_a_users_function_links_a_model_that_has_already_run(tmp_path, build_func):
    (model := burnish.compile(dense())).session()
    model.export_library(tmp_path / "m.so", build_func)
    assert_same((loaded := burnish.load(tmp_path / "m.so")).session().run(None, FEEDS), reference(dense(), FEEDS))
    with pytest.raises(burnish.OptionError, match="linked already"):
        loaded.export_library(tmp_path / "m.tar", "tar")


def test_an_archive_links_statically(tmp_path):
    burnish.compile(dense()).export_library(tmp_path / "m.tar", "tar")
    with tarfile.open(tmp_path / "m.tar") as archive:
        archive.extractall(tmp_path, filter="data")
    example = Path(__file__).parents[1] / "examples/run_model.c"
    subprocess.run(
        ["cc", "-static", example, *tmp_path.glob("*.o"), "-I.", "-lm", "-pthread"], cwd=tmp_path, check=True
    )
    assert "y" in subprocess.run(["./a.out"], cwd=tmp_path, capture_output=True, text=True, check=True).stdout


def test_a_function_that_writes_nothing_leaves_the_old_library(tmp_path):
    def idle(output, objects):
        pass

    idle.output_format = "so"
    (tmp_path / "m.so").write_bytes(b"old")
    with pytest.raises(burnish.BuildError, match="did not write"):
        burnish.compile(dense()).export_library(tmp_path / "m.so", idle)
    assert (tmp_path / "m.so").read_bytes() == b"old"


def test_without_an_ndk_the_error_says_what_to_set(tmp_path, monkeypatch):
    for name in ("ANDROID_NDK_HOME", "ANDROID_NDK_ROOT", "ANDROID_NDK"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(burnish.BuildError, match=r"set \$ANDROID_NDK_HOME"):
        burnish.compile(dense()).export_library(tmp_path / "m.so", "ndk")
