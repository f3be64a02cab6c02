"""Turns a MODEL|LIB argument into a model that runs on the machine that `--device` names.

The compiler is imported only for a model, because a library runs without it.
"""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path

from burnish.cli.sources import is_library, refuse_compiler_flags
from burnish.measuring.devices.cpu import before_connecting
from burnish.measuring.devices.device import Device
from burnish.measuring.devices.device_model import DeviceModel
from burnish.options import Options
from burnish.pytorch import as_onnx
from burnish.runtime.library import LibraryFile
from burnish.target import Target


def open_on_device(path: Path, options: Options, url: str) -> AbstractContextManager[DeviceModel]:
    """Connect to the device, and give it a library, or a model compiled for its CPU."""
    if is_library(path):
        refuse_compiler_flags(options)
        return library_on_device(path, url)
    return _compiled_on_device(path, options, url)


@contextmanager
def library_on_device(path: Path, url: str) -> Iterator[DeviceModel]:
    library = LibraryFile(path)
    with Device(url, library.manifest.triple) as device:
        yield DeviceModel(library, device)


@contextmanager
def _compiled_on_device(path: Path, options: Options, url: str) -> Iterator[DeviceModel]:
    from burnish.compiler.pipeline import compile_model

    with device_for(url, options) as device:
        target = device.cpu.target(options.target, options.threads)
        yield DeviceModel(compile_model(as_onnx(path), options, target=target), device)


def device_target(url: str, options: Options) -> Target:
    """Connect to the device only to learn its CPU and caches."""
    with device_for(url, options) as device:
        return device.cpu.target(options.target, options.threads)


def device_for(url: str, options: Options) -> Device:
    """The options say what qemu:// should emulate. They are checked here, before any connection is made."""
    from burnish.compiler.pipeline import target_of

    return Device(url, target_of(replace(options, target=before_connecting(options.target))).triple)


def warn_if_emulated(device: Device) -> None:
    if device.cpu.is_emulated:
        warnings.warn(f"the CPU of {device.route.url} is emulated, so these times mean nothing", stacklevel=1)
