import pytest
from diffusers.utils.torch_utils import TorchDeviceBackend


@pytest.fixture
def detected(machine):
    """diffusers looks for a GPU only once, and may have done so before the virtual ones came."""
    TorchDeviceBackend._detect_device_type.cache_clear()
    yield machine
    TorchDeviceBackend._detect_device_type.cache_clear()
