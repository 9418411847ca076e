import subprocess
import sys

import pytest
import torch
import typer
from typer.testing import CliRunner

import cutlass_conv as cc
from cutlass_conv.ops import functional
from cutlass_conv.tools.bench import command
from cutlass_conv.tools.bench.results import Status, read
from cutlass_conv.tools.bench.selection import Selection
from tests.tools.bench.support import HostClock, tiny

app = typer.Typer()
app.command()(command.command)


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), env={"COLUMNS": "200"})


def run_tiny(csv):
    with cc.simulate("sm_80"):
        return command.run(tiny(passes=("fprop",)), HostClock(), csv)


def test_without_a_gpu_it_says_so_and_fails(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.chdir(tmp_path)
    result = invoke("--quick")
    assert result.exit_code == 1
    assert "needs an NVIDIA GPU" in result.output
    assert not list(tmp_path.iterdir())


def test_importing_the_command_imports_nothing_slow():
    code = f"import sys, {command.__name__}; print({{'torch', 'matplotlib'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_options_reach_the_run(monkeypatch):
    runs = []
    monkeypatch.setattr(command, "benchmark", lambda selection, csv: runs.append(selection) or 0)
    assert invoke().exit_code == 0
    options = (
        "--suite fused --suite layers --network vgg16 --pass fprop,wgrad --batch 4 --batch 8 "
        "--layout nchw --mode graph --dtype bf16 --no-compile --rounds 3 --minutes 0.5"
    )
    assert invoke(*options.split()).exit_code == 0
    networks = (command.NETWORKS["vgg16"],)
    narrowed = ("fprop", "wgrad"), (4, 8), ("nchw",), ("graph",), "bf16", (), 3, 30
    assert runs == [Selection(), Selection(("fused", "layers"), networks, *narrowed, decoders=())]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--network alexnet", "unknown network 'alexnet': choose from resnet50"),
        ("--dtype fp64", "unknown dtype 'fp64'"),
        ("--batch 0", "batch must be above 0, got 0"),
        ("--rounds 0", "rounds must be above 0"),
        ("--minutes nan", "minutes must be above 0"),
    ],
)
def test_a_bad_option_is_named(options, message):
    result = invoke(*options.split())
    assert result.exit_code == 2
    assert message in result.output


def test_a_selection_with_no_case_is_refused(tmp_path):
    with pytest.raises(ValueError, match="fused has no wgrad"):
        command.run(tiny(suites=("fused",), passes=("wgrad",)), HostClock(), tmp_path / "times.csv")


def test_a_run_writes_a_file_that_can_be_reported_and_plotted_later(tmp_path, monkeypatch, capsys):
    csv = tmp_path / "times.csv"
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "matplotlib", None)
        assert run_tiny(csv) == 0
    printed = capsys.readouterr().out
    assert f"pip install matplotlib, then run cutlass-conv bench --report {csv}" in printed
    assert read(csv).machine.torch == torch.__version__
    result = invoke("--report", csv)
    assert result.exit_code == 0
    assert result.output.partition("Results:")[0] == printed.partition("Results:")[0]
    assert (tmp_path / "times-layers-2-nhwc.png").exists()


def test_a_wrong_result_fails_the_run(tmp_path, monkeypatch, capsys):
    real = functional.conv2d
    monkeypatch.setattr(functional, "conv2d", lambda x, *a: real(x, *a) * (1 + (x.shape[1] == 8)))
    assert run_tiny(tmp_path / "times.csv") == 1
    assert "WRONG: layers: 8>16 3x3 s2 @7" in capsys.readouterr().out


def test_an_interrupted_run_reports_what_it_has(tmp_path, monkeypatch, capsys):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(HostClock, "busy_seconds", interrupt)
    assert run_tiny(tmp_path / "times.csv") == 1
    for row in read(tmp_path / "times.csv").rows:
        assert row.status is (Status.SKIPPED if row.mode == "kernel" else Status.OK)
    assert "Stopped early: the run was interrupted" in capsys.readouterr().err
