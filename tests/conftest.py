import functools
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
# The models are tiny and processes outnumber cores, so further threads would only wait for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of hundreds of processes would compile the source anew

from support import checkpoints, pictures, quantized  # noqa: E402
from support.bystander import bystander  # noqa: E402
from support.mesh import serve  # noqa: E402
from support.scripted import scripted  # noqa: E402

# Whole files are dealt to the pytest processes in order. The longest go first and the unit tests last, so that no
# process is left alone with a long file at the end.
LONGEST = [
    "operations",
    "faults",
    "restarts",
    "resizing",
    "real_models",
    "seeing",
    "tools",
    "stalls",
    "equality",
    "hybrids",
    "python_api",
    "plan_calibration",
]


def turn_of(item):
    name = item.path.stem.removeprefix("test_")
    return item.path.parent.name == "unit", LONGEST.index(name) if name in LONGEST else len(LONGEST)


def pytest_addoption(parser):
    parser.addoption("--engine", default="native", help="of the attention worker in the `mesh` fixture")
    parser.addoption("--pin", action="store_true", help="at a release: adds today's public surface to tests/released")


def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):  # under pytest-xdist
        items.sort(key=turn_of)
    for item in items:
        if item.get_closest_marker("native") and config.option.engine != "native":
            item.add_marker(pytest.mark.skip(reason="concerns the native engine alone"))
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives the folder of a family's small random checkpoint."""
    return functools.cache(
        lambda family, **changes: checkpoints.save_checkpoint(family, tmp_path_factory.mktemp(family), **changes)
    )


@pytest.fixture(scope="session")
def fp8_pair(tmp_path_factory):
    """Gives the folders of a family's FP8 checkpoint and of its float32 twin."""
    return functools.cache(lambda family: quantized.save_fp8_pair(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def model(checkpoint):
    return checkpoint("qwen")


@pytest.fixture(scope="session")
def mesh(model, pytestconfig):
    """One attention and one FFN worker, for tests that leave the mesh as they found it."""
    flags = ("--served-model-name", "tiny", "--max-num-batched-tokens", 64, "--engine", pytestconfig.option.engine)
    with serve(model, *flags) as client:
        yield client


@pytest.fixture
def shared(mesh, model):
    """`mesh`, while another client streams from it. That client must come to no harm."""
    with bystander(mesh, model):
        yield mesh


@pytest.fixture(scope="session")
def marked_model(model, tmp_path_factory):
    return checkpoints.copy_with_markers(model, tmp_path_factory.mktemp("marked"))


@pytest.fixture(scope="session")
def puppet(marked_model, tmp_path_factory):
    """A router with the API key "secret", whose model says what `puppet.script` tells it to."""
    with scripted(marked_model, tmp_path_factory.mktemp("script"), context=1024, api_key="secret") as client:
        yield client


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    return pictures.save_vision_checkpoint(tmp_path_factory.mktemp("vision"))


@pytest.fixture(params=[torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)], ids=str)
def dtype(request):
    """For a test of kernels."""
    return request.param


@pytest.fixture
def true_rounding_to_fp8(monkeypatch):
    """Triton's interpreter drops the carry when a value rounds up to a power of two. GPUs do not."""
    from triton.runtime import interpreter

    convert = interpreter._convert_float

    def mended(values, source, target, rounding):
        if target.is_fp8() and source.is_fp32():
            return torch.tensor(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
        return convert(values, source, target, rounding)

    monkeypatch.setattr(interpreter, "_convert_float", mended)
