"""What NVIDIA's management library says of the GPUs while they train, and their published peaks."""

import ctypes
import re
import threading
from statistics import mean
from typing import Any

LIBRARY = "libnvidia-ml.so.1"
#: Dense TFLOP/s from the makers' data sheets, by the name that torch gives. Others have no peak.
PEAKS = {
    r"Tesla V100-SXM2-\d+GB": {"fp32": 15.7, "fp16": 125},
    r"NVIDIA A100[- ](SXM4-\d+GB|PCIE-40GB|80GB PCIe)":
        {"fp32": 19.5, "tf32": 156, "fp16": 312, "bf16": 312},
    r"NVIDIA (H100 80GB HBM3|H200|GH200 .*GB.*)":
        {"fp32": 67, "tf32": 494.5, "fp16": 989.5, "bf16": 989.5},
    r"AMD Instinct MI250X": {"fp32": 47.9, "fp16": 191.5, "bf16": 191.5},  # one die
}  # fmt: skip


def peak_flops(name: str | None, precision: str, tf32: bool | None) -> float | None:
    peaks = next(
        (v for k, v in PEAKS.items() if name and re.fullmatch(k, name) and "MIG" not in name), {}
    )
    if precision == "fp32" and "tf32" in peaks and tf32 is not False:
        precision = "tf32" if tf32 else ""  # by torch's default, only convolutions use it
    return peaks[precision] * 1e12 if precision in peaks else None


class Sensors:
    """Energy and utilisation between each `start` and `stop`. What cannot be read stays None."""

    def __init__(self, uuids: list[str]) -> None:
        self.joules: float | None = 0.0
        self.warmup_joules = 0.0
        self._busy: list[float] = []
        self._handles = [ctypes.c_void_p() for _ in uuids]
        self._stopping, self._sampler = threading.Event(), threading.Thread()
        try:
            self._nvml: Any = ctypes.CDLL(LIBRARY) if uuids else None
        except OSError:
            self._nvml = None
        if (
            not self._nvml
            or self._nvml.nvmlInit_v2()
            or any(
                self._nvml.nvmlDeviceGetHandleByUUID(uuid.encode(), ctypes.byref(handle))
                for uuid, handle in zip(uuids, self._handles, strict=True)
            )
        ):
            self._handles, self.joules = [], None

    def start(self) -> None:
        if self._handles:
            self._count_energy(-1)
            self._stopping.clear()
            self._sampler = threading.Thread(target=self._sample, daemon=True)
            self._sampler.start()

    def stop(self) -> None:
        if self._handles:
            self._count_energy(+1)
            self._stopping.set()
            self._sampler.join()

    def end_warmup(self) -> None:
        self.stop()
        self.warmup_joules = self.joules or 0.0
        self._busy.clear()
        self.start()

    @property
    def utilisation(self) -> float | None:
        return mean(self._busy) if self._busy else None

    def _count_energy(self, sign: int) -> None:
        for handle in self._handles:
            millijoules = ctypes.c_ulonglong()
            failed = self._nvml.nvmlDeviceGetTotalEnergyConsumption(
                handle, ctypes.byref(millijoules)
            )
            is_known = not failed and self.joules is not None
            self.joules = (self.joules or 0) + sign * millijoules.value / 1000 if is_known else None

    def _sample(self) -> None:
        while not self._stopping.wait(0.25):
            for handle in self._handles:
                percent = (ctypes.c_uint * 2)()  # of the GPU, and of its memory
                if not self._nvml.nvmlDeviceGetUtilizationRates(handle, percent):
                    self._busy.append(percent[0] / 100)
