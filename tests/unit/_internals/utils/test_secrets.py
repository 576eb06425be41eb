import pytest

from lightning_collguard._internals.utils import locations
from lightning_collguard._internals.utils.secrets import redact, redact_all


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("in ftp://ann:hunter2@host/ckpts: no", "in ftp://ann:***@host/ckpts: no"),
        ("s3://AKIA:a/b+c@d@bucket/x", "s3://AKIA:***@bucket/x"),
        ("https://ghp_123@example.org/a.git", "https://***@example.org/a.git"),
        ("403 for 'https://b.example/k?X-Amz-Signature=ab&e=1'.", "403 for 'https://b.example/k?***'."),
        ("Max retries exceeded with url: /k?sig=ab%3D (Caused by", "Max retries exceeded with url: /k?*** (Caused by"),
        ("{'Authorization': 'Bearer abc.def-ghi'}", "{'Authorization': 'Bearer ***'}"),
        ("aws_secret_access_key='abc/def+1', region", "aws_secret_access_key='***', region"),
        ("AccountName=a;AccountKey=abcdef==;End", "AccountName=a;AccountKey=***;End"),
        ("https://bob@corp.com:hunter2hunter2@host/a", "https://bob@corp.com:***@host/a"),
        ("sftp://bob:1234/abcd@host/a", "sftp://bob:***@host/a"),
        ("connect(password='Tr0ub&dor 3;x', user='bob')", "connect(password='***', user='bob')"),
        ('{"token": "hf_abcdefgh", "a": 1}', '{"token": "***", "a": 1}'),
        ("sas_token='sv=1&sig=abc'", "sas_token='***'"),
        ("login --token hf_abcdefgh --db-password hunter22 -v", "login --token *** --db-password *** -v"),
        ("['login', '--api-key', 'abcdefgh']' returned", "['login', '--api-key', '***']' returned"),
        ("POST https://hooks.slack.com/services/T0/B0/x failed", "POST https://hooks.slack.com/*** failed"),
        ("the key is from-the-environment.", "the key is ***."),
    ],
)
def test_a_secret_is_removed(monkeypatch, text, expected):
    monkeypatch.setenv("SOME_API_KEY", "from-the-environment")
    assert redact(text) == redact(expected) == expected
    assert redact_all({"a": [(text, 1)]}) == {"a": [(expected, 1)]}


@pytest.mark.parametrize(
    "text",
    [
        "abfs://container@account.dfs.core.windows.net/ckpts",
        "http://localhost:5000/runs/user@example.org",
        "simplecache::s3://bucket/step=4.ckpt",
        "pad_token='<|endoftext|>', KeyError: 'password'",
        "--pad_token endoftext --password --verbose",
        "train.py:88 in training_step, is it https://example.org/docs?",
    ],
)
def test_other_text_stays(text):
    assert redact(text) == text


@pytest.mark.parametrize(
    ("path", "folder", "stored"),
    [
        ("ftp://a:p/w@host/run/best.ckpt", "ftp://a:p/w@host/run/ckpts", "../best.ckpt"),
        ("s3://other/best.ckpt", "s3://bucket/ckpts", "s3://other/best.ckpt"),
        ("/logs/best.ckpt", "s3://bucket", "/logs/best.ckpt"),
        ("/logs/best.ckpt", "/logs/ckpts", "../best.ckpt"),
    ],
)
def test_a_path_on_the_same_server_is_stored_without_its_password(path, folder, stored):
    assert locations.relative(path, folder) == stored and locations.resolve(stored, folder) == path
