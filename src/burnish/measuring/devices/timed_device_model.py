"""Times a whole model's kernels on a device, for the tuner."""

from burnish.compiler.ir.scalars import Array
from burnish.compiler.linking.bundle import Bundle
from burnish.measuring.devices.device import Device
from burnish.measuring.devices.device_model import DeviceModel, DeviceSession
from burnish.measuring.regimes import Regime
from burnish.measuring.timed_model import TimedModel
from burnish.runtime.library import LibraryFile


class TimedDeviceModel(TimedModel):
    """Every run is a warm one. Its two runs are one request, or the threads would fall asleep in between."""

    session: DeviceSession

    def __init__(self, device: Device, bundle: Bundle, threads: int) -> None:
        self._device = device
        super().__init__(bundle, threads)

    def run_warm(self, regime: Regime) -> dict[str, float]:
        return self.run(regime)

    def _step_ns(self, regime: Regime) -> Array:
        return self.session.profile(regime.feeds, len(self._kernels))

    def move(self) -> None:
        """Only the session moves, since sending the weights again would take too long."""
        self.reopen()

    def _model_of(self, file: LibraryFile) -> DeviceModel:
        return DeviceModel(file, self._device)
