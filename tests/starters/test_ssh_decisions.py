import pytest

from forgelaunch.settings.hostfile import Host
from forgelaunch.settings.schema import Settings
from forgelaunch.starters import ssh

NAMES = "PATH HF_HOME HF_TOKEN SLURM_JOB_ID HOME TMPDIR SSH_AUTH_SOCK SLURM_PROCID CUDA_VISIBLE_DEVICES"


@pytest.mark.parametrize(
    ("user", "settings", "sent"),
    [
        ("", {}, "PATH HF_HOME HF_TOKEN SLURM_JOB_ID"),
        ("other", {}, "PATH"),
        ("", {"ssh_env": "listed"}, "PATH"),
        ("other", {"forward_env": ("HF_*",), "withhold_env": ("*TOKEN",)}, "PATH HF_HOME"),
        ("", {"forward_env": ("TMP*", "CUDA_*"), "withhold_env": ("HF_*", "SLURM_*")}, "PATH TMPDIR"),
        ("", {"ssh_env": "listed", "forward_env": ("CUDA_VISIBLE_DEVICES",)}, "PATH CUDA_VISIBLE_DEVICES"),
    ],
)
def test_which_variables_are_sent(user, settings, sent):
    environ = dict.fromkeys(NAMES.split(), "x")
    assert list(ssh.sent_variables(environ, Host("a", user=user), Settings(**settings))) == sent.split()


@pytest.mark.parametrize(
    ("errors", "again"),
    [
        ("kex_exchange_identification: read: Connection reset by peer", True),
        ("Connection closed by UNKNOWN port 65535", True),
        ("channel 0: open failed: connect failed\nConnection closed by UNKNOWN port 65535", False),
        ("me@jump: Permission denied (publickey).\nkex_exchange_identification: Connection closed", False),
        ("sh: python: not found", False),
    ],
)
def test_only_a_dropped_call_is_made_again(errors, again):
    assert ssh.was_dropped(errors) is again
