import pytest
import torch

import torchreparam as tr

pytest_plugins = ["devices"]


@pytest.fixture(params=["native", "torch"])
def backend(request):
    """Runs the test on each back end. In mode "native", a failed build raises."""
    with tr.use_backend(request.param):
        yield request.param


@pytest.fixture
def native():
    with tr.use_backend("native"):
        yield


@pytest.fixture(autouse=True)
def fresh_globals():
    """A seed, and torch's default validation, which the first torch.compile turns off."""
    torch.manual_seed(0)
    torch.distributions.Distribution.set_default_validate_args(True)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
