"""What users stored with a release still loads, and gives the result that it gave then.

`write.py` made the files in each release's folder. A failure here is a broken promise: add a
migration, and leave the files alone.
"""

import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch

import cutlass_conv as cc
from cutlass_conv import cli
from cutlass_conv.dispatch import records
from cutlass_conv.tools.bench import command, results
from tests.release import models
from tests.support import kernels

FILES = Path(__file__).with_name("73c5c88")
STORED = torch.load(FILES / "results.pt")
X = STORED["input"]


def assert_stored_result(model, name):
    """On the kernels, and on PyTorch. Returns the kernels that ran."""
    with torch.no_grad():
        with cc.simulate("sm_89" if name == "fp8" else "sm_80"), cc.strict(), cc.trace() as ran:
            torch.testing.assert_close(model(X), STORED[name], rtol=0, atol=0)
        torch.testing.assert_close(model(X), STORED[name], rtol=0, atol=0)
    assert ran.launches
    return kernels(ran)


@pytest.mark.parametrize("name", models.KINDS)
def test_a_pickled_model(name):
    model = torch.load(FILES / f"{name}.model.pt", weights_only=False)
    ran = assert_stored_result(model, name)
    assert (models.PINNED in ran) == (name == "pinned")
    other = models.KINDS[name](1)
    other.load_state_dict(model.state_dict())
    assert_stored_result(other, name)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("name", models.KINDS)
def test_a_state_dict(name, assign):
    model = models.KINDS[name](1)
    assert not torch.equal(model(X), STORED[name])
    state = torch.load(FILES / f"{name}.state.pt")
    # Or distributed checkpoints would not load. A fused one is migrated, so it is converted first.
    assert model.state_dict().keys() == state.keys() or name == "fused"
    model.load_state_dict(state, assign=assign)
    assert_stored_result(model, name)


@pytest.mark.parametrize("name", models.EXPORTED)
def test_an_exported_program(name):
    models.KINDS[name](0)  # which registers the operators
    assert_stored_result(torch.export.load(FILES / f"{name}.pt2").module(), name)


def test_tuning_records(monkeypatch, tmp_path):
    def choice():
        monkeypatch.setattr(records, "_loaded", {})
        with cc.simulate("sm_80", sm_count=3), torch.no_grad():
            (one,) = cc.explain(models.subclassed(0), X).passes
        return one.kernel, one.is_tuned

    monkeypatch.setenv("CUTLASS_CONV_CACHE", str(tmp_path))
    winner = STORED["tuned"].split()[0]
    assert choice()[0] != winner
    shutil.copy(FILES / "tuning-v1-simulator_sm_80-3sm.json", tmp_path)
    assert choice() == (winner, True)


def test_a_benchmark_csv(tmp_path, capsys):
    found = results.read(FILES / "bench.csv")
    assert [row.median_us for row in found.rows] == [326.828, 33.593, 183.863, 22.2542]
    assert (found.rows[0].label.flops, found.machine.cutlass_conv) == (73728, "0.1.0")
    assert command.present(Path(shutil.copy(FILES / "bench.csv", tmp_path))) == 0
    assert "326.8" in capsys.readouterr().out


@pytest.fixture
def bundle(tmp_path):
    with tarfile.open(FILES / "bundle.tar.xz") as archive:
        archive.extractall(tmp_path / "bundle", filter="data")
    return tmp_path / "bundle"


def serve(bundle, *names, compiling, fails=False):
    """In a new process, which has loaded no kernel. Returns the folders that they came from."""
    script = (
        "import os, sys, torch, cutlass_conv as cc\n"
        "from cutlass_conv.devices.simulator import runtime\n"
        "from tests.release import models, test_stored\n"
        "cases = models.bundled()\n"
        "runtime.load_runtime()\n"
        "os.environ |= {'CUTLASS_CONV_BUNDLE': sys.argv[1], 'CUTLASS_CONV_COMPILE': sys.argv[2]}\n"
        "for name in sys.argv[3:]:\n"
        "    arch, model, x = cases[name]\n"
        "    with cc.simulate(arch), cc.strict(), cc.trace() as ran, torch.no_grad():\n"
        "        assert torch.equal(model(x), test_stored.STORED[f'bundled {name}']), name\n"
        "    print(*(launch.ptx.parent for launch in ran.launches), sep='\\n')\n"
    )
    words = [sys.executable, "-c", script, bundle, str(int(compiling)), *names]
    done = subprocess.run(words, cwd=FILES.parents[2], env=os.environ, capture_output=True)
    assert done.returncode == fails, done.stderr.decode()
    return {Path(line) for line in done.stdout.decode().splitlines()}, done.stderr.decode()


def test_with_no_compiler_an_outdated_kernel_names_the_command_that_upgrades(bundle):
    folders, said = serve(bundle, "precision", "stem", compiling=False, fails=True)
    assert folders == set(bundle.glob("kernels/sm_80/rounding_*"))  # they are still current
    assert said.strip().endswith(f"cutlass-conv generate --upgrade {bundle}")


def test_with_a_compiler_only_outdated_kernels_are_built_again(bundle):
    before = {path: path.read_bytes() for path in bundle.rglob("*.*")}
    folders, _ = serve(bundle, "stem", "precision", compiling=True)
    rebuilt = {folder.name.split("_")[0] for folder in folders if not folder.is_relative_to(bundle)}
    assert rebuilt == {"mma"}
    kept = {folder for folder in folders if folder.is_relative_to(bundle)}
    assert kept == set(bundle.glob("kernels/sm_80/rounding_*")) != set()
    assert {path: path.read_bytes() for path in bundle.rglob("*.*")} == before


def test_every_kernel_of_an_upgraded_bundle_runs_with_no_compiler(bundle):
    held = set(bundle.glob("kernels/*/*"))
    with pytest.raises(SystemExit, match="0"):
        cli.main(["generate", "--upgrade", str(bundle)])
    assert serve(bundle, *models.bundled(), compiling=False)[0] == held
