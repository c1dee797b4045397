"""The variables that a script sets for NCCL and the GPUs, as read from its source."""

import pytest

from forgelaunch.node import script_variables

P2P = "NCCL_P2P_DISABLE"


def read(source, helper="", **environ):
    return script_variables.read([source.encode()], [helper.encode()], environ)


@pytest.mark.parametrize(
    "source",
    [
        "os.environ['NCCL_P2P_DISABLE'] = '1'",
        "environ['NCCL_P2P_DISABLE'] = str(1)",
        "os.environ.setdefault('NCCL_P2P_DISABLE', '1')",
        "os.environ.update({'NCCL_P2P_DISABLE': '1', 'OTHER': x})",
        "os.environ.update(NCCL_P2P_DISABLE='1')",
        "os.environ |= {'NCCL_P2P_DISABLE': '1'}",
        "RANK = int(os.getenv('RANK'))\nos.environ['NCCL_P2P_DISABLE'] = '1'\ntrain()",
        "os.putenv('NCCL_P2P_DISABLE', '1')",
        "ON = '1'\nos.environ['NCCL_P2P_DISABLE'] = ON",
        "os.environ['NCCL_P2P_DISABLE'] = '0'\nos.environ['NCCL_P2P_DISABLE'] = '1'",
        "if __name__ == '__main__':\n    os.environ['NCCL_P2P_DISABLE'] = '1'",
    ],
)
def test_a_constant_is_given_to_the_health_check(source):
    assert (read(source).constants, read(source).uncertain) == ({P2P: "1"}, ())


@pytest.mark.parametrize(
    ("source", "constants"),
    [
        ("os.environ['NCCL_P2P_DISABLE'] = sys.argv[1]", {}),
        ("if slow:\n    os.environ['NCCL_P2P_DISABLE'] = '1'", {}),
        ("for name in ['NCCL_P2P_DISABLE']:\n    os.environ[name] = '1'", {}),
        ("ON = '1'\nON = other\nos.environ['NCCL_P2P_DISABLE'] = ON", {}),
        ("dist.init_process_group()\nos.environ['NCCL_P2P_DISABLE'] = '1'", {}),
        ("train()\nos.environ['NCCL_P2P_DISABLE'] = '1'", {P2P: "1"}),
        ("def main():\n    os.environ['NCCL_P2P_DISABLE'] = '1'", {P2P: "1"}),
    ],
)
def test_what_only_running_would_tell_is_uncertain(source, constants):
    assert (read(source).constants, read(source).uncertain) == (constants, (P2P,))


@pytest.mark.parametrize(
    "source",
    [
        "print(os.environ['NCCL_P2P_DISABLE'])",
        "config['NCCL_P2P_DISABLE'] = '1'",
        "os.environ['NCCL_DEBUG'] = level",
        "os.environ['HF_HOME'] = '/data'",
        "os.environ[",
    ],
)
def test_the_rest_is_nothing_to_the_health_check(source):
    assert (read(source).constants, read(source).uncertain) == ({}, ())


def test_a_default_yields_to_the_environment_and_a_removal_is_copied():
    assert read("os.environ.setdefault('NCCL_P2P_DISABLE', '1')", NCCL_P2P_DISABLE="0").constants == {}
    assert read("os.environ.pop('NCCL_P2P_DISABLE', None)").constants == {P2P: None}


def test_a_helper_counts_but_not_its_own_main_block():
    helper = "os.environ['NCCL_NET'] = 'Socket'\nif __name__ == '__main__':\n    os.environ['NCCL_ALGO'] = 'Tree'"
    assert read("", helper).constants == {"NCCL_NET": "Socket"}


def test_only_a_certain_device_list_decides_which_gpus_are_the_jobs():
    line = "os.environ['CUDA_VISIBLE_DEVICES'] = '4,5'"
    assert read(line).device_list() == {"CUDA_VISIBLE_DEVICES": "4,5"}
    assert read(f"def never_called():\n    {line}").device_list() == {}
