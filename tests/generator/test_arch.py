import pytest

from cutlass_conv.errors import DeviceError
from cutlass_conv.generator.arch import ARCHS, arch_of_gpu, get_arch
from cutlass_conv.generator.toolchain import find_nvcc


@pytest.mark.parametrize(
    ("name", "number"),
    [("sm_80", 80), ("sm_90a", 90), ("sm_103", 100), ("sm_121a", 120), (ARCHS["sm_86"], 86)],
)
def test_names(name, number):
    assert get_arch(name).number == number


@pytest.mark.parametrize("name", ["sm_70", "hopper", "", 80, None])
def test_an_unknown_name_lists_the_choices(name):
    with pytest.raises(ValueError, match=f"{name!r}: choose one of sm_75, sm_80"):
        get_arch(name)


def test_a_gpu_gets_an_architecture_whose_cubins_it_can_load():
    for major in range(5, 14):
        for minor in range(10):
            try:
                arch = arch_of_gpu("GPU", major, minor)
            except DeviceError:
                assert f"sm_{major}{minor}" not in ARCHS
            else:
                assert arch.number // 10 == major
                assert arch.number % 10 <= minor


def test_an_unsupported_gpu_names_the_fix():
    with pytest.raises(DeviceError, match=r"V100 has compute capability 7\.0.*sm_75.*revert"):
        arch_of_gpu("V100", 7, 0)


def test_nvcc_knows_every_architecture(tmp_path):
    assert set(ARCHS) <= set(find_nvcc().run(["--list-gpu-code"], tmp_path).split())
