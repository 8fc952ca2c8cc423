"""Each way to install gives an `afmesh serve` that works outside the checkout, on a machine with no C compiler.

Run by `make check-install`. The wheel is built from the sdist, and pip builds a git URL as it does a clone.
"""

import platform
import shutil
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import psutil
import pytest

from support.checkpoints import reference
from support.mesh import serve

ROOT = Path(__file__).parents[2]


@pytest.fixture
def no_compiler(tmp_path, monkeypatch):
    tools = tmp_path / "bin"
    tools.mkdir()
    (tools / "git").symlink_to(shutil.which("git"))
    monkeypatch.setenv("PATH", str(tools))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))  # no wheel or kernel that was built earlier


@pytest.mark.timeout(900)
@pytest.mark.usefixtures("no_compiler")
@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_install(kind, model, tmp_path):
    target = f"git+file://{ROOT}"
    if kind == "wheel":
        subprocess.run([sys.executable, "-m", "build", "-o", tmp_path, ROOT], check=True)
        [target] = tmp_path.glob("*.whl")
        assert target.name.endswith(f"-py3-none-manylinux_2_28_{platform.machine()}.whl")
        names = zipfile.ZipFile(target).namelist()
        assert {"afmesh/transport/libloop.so", "afmesh/transport/libmerging.so"} <= set(names)
        tops = {name.partition("/")[0] for name in names}
        assert {top for top in tops if not top.endswith(".dist-info")} == {"afmesh"}

    # Dependencies are borrowed, to save gigabytes. A folder named in a .pth file is not searched for further
    # .pth files, so the editable install stays out of sight.
    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    subprocess.run([venv / "bin/pip", "install", "--quiet", "--no-deps", target], check=True)
    assert not (tmp_path / "cache/zig").exists()
    [packages] = venv.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(site.getsitepackages()[0])
    found = subprocess.check_output([venv / "bin/python", "-c", "import afmesh; print(*afmesh.__path__)"], cwd=tmp_path)
    assert found.decode().split() == [str(packages / "afmesh")]

    with serve(model, command=[venv / "bin/afmesh"], cwd=tmp_path) as client:
        assert client.tokens([5, 6], 8) == reference(model).greedy([5, 6], 8)
        assert all(psutil.Process(member["pid"]).cmdline()[0].startswith(str(venv)) for member in client.members())
