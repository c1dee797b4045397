"""What is masked in events and reports."""

import json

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
        ({"MYSQL_PWD": "hunter@2"}, ()),
        ({"SAS": "https://example.org/data?sv=1&sig=hunter@2"}, ()),
        ({}, ("--options", '{"user": "me", "secret": "hunter@2"}')),
        ({}, ("--dsn", "Server=a;Password=hunter@2;Port=1")),
    ],
)
def test_a_secret_is_masked_wherever_it_is_quoted(variables, arguments):
    fault = Fault(FaultKind.ERROR, "bad 'hunter@2'", "or hunter@2", "me hunter@2", hosts=("hunter@2",))
    shown = Secrets(variables, arguments).masked(fault)
    assert shown == Fault(FaultKind.ERROR, "bad '***'", "or ***", "me ***", hosts=("hunter@2",))


@pytest.mark.parametrize("quote", [str, repr, json.dumps])
@pytest.mark.parametrize("secret", ["/K7MDENG+bPxRfiCYzEXAMPLE", "hunt\\er2", "hunt/er2"])
def test_a_secret_is_masked_whatever_its_characters(secret, quote):
    for variables in ({"DB_PASS": secret}, {"DATABASE_URL": f"postgres://me:{secret}@db/runs"}):
        assert Secrets(variables).masked(quote(secret)) == quote("***")


def test_what_is_no_secret_stays():
    secrets = Secrets(
        {"TOKENIZERS_PARALLELISM": "disabled", "KEY": "1", "PWD": "llama-3", "KEY_FILE": "/keys/a1.pem"},
        ("--max-tokens", "1000000", "--model", "llama-3"),
    )
    text = "disabled 1 1000000 llama-3: argument --token is required, see https://example.org/a@b?page=1"
    text += " or http://localhost:80/a@b, /keys/a1.pem"
    assert secrets.masked(text) == text


def test_a_command_is_shown_without_its_bearer_token():
    assert "abcdefgh" not in masked("on_event", "curl -H 'Authorization: Bearer abcdefgh' -d @- https://example.org")
