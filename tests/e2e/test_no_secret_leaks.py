"""No file, logger, post or message of the package's holds a credential."""

import sys

from lightning.pytorch.loggers import TensorBoardLogger

from harness import webhooks
from harness.recovering import Attempts, Bucket

SECRET = "".join(["hunter", "2"] * 2)  # so that no traceback quotes it


def fails_on_a_signed_url(run):
    if (run.step, run.rank) == (4, 1):
        raise OSError(f"403 for url: https://data.example/shard-7?X-Amz-Signature={SECRET}")


def uses_a_password(run):
    strip = Bucket._strip_protocol
    Bucket._strip_protocol = classmethod(lambda _, path: strip(str(path).replace(f"ann:{SECRET}@", "")))
    run.dirpath = f"bucket://ann:{SECRET}@ckpts"
    run.trainer = {"logger": TensorBoardLogger("logs")}
    sys.excepthook = lambda *_: None  # Python's own traceback is not the package's to change


def test_neither_a_password_in_dirpath_nor_a_signed_url_in_an_error(tmp_path):
    attempts = Attempts(tmp_path, hooks={"before": uses_a_password})
    with webhooks.listening() as (env, posts):
        job = attempts.run(hooks={"before": uses_a_password, "forward": fails_on_a_signed_url}, env=env)
    job.verdict("raised", [1])
    assert "shard-7?***" in posts[0]["text"] and "bucket://ann:***@ckpts" in job.output, job.gist
    attempts.goes_on_from(4)
    assert [path for path in tmp_path.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()] == []
