"""What is masked in events and reports."""

import pytest

from forgelaunch.protocol.fault import Fault, FaultKind
from forgelaunch.runs.secrets import Secrets
from forgelaunch.text import masked


@pytest.mark.parametrize(
    ("variables", "arguments"),
    [
        ({"HF_TOKEN": "hunter@2"}, ()),
        ({"DATABASE_URL": "postgres://me:hunter%402@db/runs"}, ()),
        ({"DATABASE_URL": "postgres://me:hunter@2@db/runs"}, ()),
        ({"on_event": "notify --to me --api-key hunter@2 --loud"}, ()),
        ({"on_event": "curl -H 'X-Api-Key: hunter@2' https://example.org"}, ()),
        ({}, ("--api-token", "hunter@2")),
        ({}, ("--lr=1", "logger.password=hunter@2")),
        ({}, ("https://example.org/data?part=1&token=hunter@2&v=2",)),
    ],
)
def test_a_secret_is_masked_wherever_it_is_quoted(variables, arguments):
    fault = Fault(FaultKind.ERROR, "bad 'hunter@2'", "or hunter@2", "me hunter@2", hosts=("hunter@2",))
    shown = Secrets(variables, arguments).masked(fault)
    assert shown == Fault(FaultKind.ERROR, "bad '***'", "or ***", "me ***", hosts=("hunter@2",))


def test_what_is_no_secret_stays():
    secrets = Secrets(
        {"TOKENIZERS_PARALLELISM": "disabled", "KEY": "1"}, ("--max-tokens", "1000000", "--model", "llama-3")
    )
    text = "disabled 1 1000000 llama-3: argument --token is required, see https://example.org/a@b?page=1"
    assert secrets.masked(text) == text


def test_a_command_is_shown_without_its_bearer_token():
    assert "abcdefgh" not in masked("on_event", "curl -H 'Authorization: Bearer abcdefgh' -d @- https://example.org")
