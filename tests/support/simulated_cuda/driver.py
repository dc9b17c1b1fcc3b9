"""libcuda, as far as adaptgrit calls it. Each function returns a status, and writes its result through a pointer."""

from dataclasses import dataclass

from adaptgrit.system import cuda

_MANAGED_MEMORY, _CONCURRENT_MANAGED_ACCESS = 83, 89
_ERROR_NOT_SUPPORTED = 801


@dataclass
class Library:
    version: int = 13000
    init_status: int = 0
    reports_managed_memory: bool = True
    reports_concurrent_access: bool = True
    allocates_managed_memory: bool = True
    num_allocations: int = 0

    def cuInit(self, flags):
        return self.init_status

    def cuDriverGetVersion(self, version):
        version[0] = self.version
        return 0

    def cuDeviceGet(self, device, ordinal):
        device[0] = ordinal
        return 0

    def cuDeviceGetAttribute(self, value, attribute, device):
        values = {
            _MANAGED_MEMORY: self.reports_managed_memory,
            _CONCURRENT_MANAGED_ACCESS: self.reports_concurrent_access,
        }
        value[0] = values[attribute]
        return 0

    def cuMemAllocManaged(self, address, num_bytes, flags):
        if not self.allocates_managed_memory:
            return _ERROR_NOT_SUPPORTED
        self.num_allocations += 1
        return 0

    def cuMemFree_v2(self, address):
        self.num_allocations -= 1
        return 0


library = Library()


def install():
    cuda.load_library = lambda: library
