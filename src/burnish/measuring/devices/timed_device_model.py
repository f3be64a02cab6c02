"""Times a whole model's kernels on a device, for the tuner."""

from collections.abc import Mapping

from burnish.compiler.ir.scalars import Array
from burnish.compiler.linking.bundle import Bundle
from burnish.measuring.devices.device import Device
from burnish.measuring.devices.device_model import DeviceModel, DeviceSession
from burnish.measuring.timed_model import TimedModel
from burnish.runtime.library import LibraryFile


class TimedDeviceModel(TimedModel):
    """Supports only `run_warm`. Its two runs are one request, or the threads would fall asleep in between."""

    session: DeviceSession

    def __init__(self, device: Device, bundle: Bundle, threads: int) -> None:
        self._device = device
        super().__init__(bundle, threads)

    def run_warm(self, feeds: Mapping[str, Array]) -> dict[str, float]:
        return self._by_kernel(self.session.profile(feeds, len(self._kernels)))

    def move(self) -> None:
        """Only the session moves, since sending the weights again would take too long."""
        self._reopen()

    def _model_of(self, file: LibraryFile) -> DeviceModel:
        return DeviceModel(file, self._device)
