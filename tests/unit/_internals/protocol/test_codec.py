"""What crosses the store is checked."""

import pytest

from lightning_collguard._internals.protocol import codec
from lightning_collguard._internals.protocol.messages import Failure, Heartbeat, RankState, Wait


def test_a_heartbeat_comes_back_equal_and_carries_no_defaults():
    heartbeat = Heartbeat(3, state=RankState.LEFT, wait=Wait("barrier", "0", ((0, 4, 1),), 1.5, None), entered={"0": 2})
    assert codec.decode(Heartbeat, codec.encode(heartbeat)) == heartbeat
    assert codec.encode(Heartbeat(3)) == b'{"rank":3}'


def test_text_that_is_not_utf_8_is_sent_all_the_same():
    assert codec.decode(Failure, codec.encode(Failure("no such file: \udcff.txt"))).summary == "no such file: ?.txt"


@pytest.mark.parametrize(
    "data",
    [b"", b"\x80\x04\x95", b'{"rank": [', b'{"rank": "0"}', b'{"rank": 0, "state": "odd"}', b"[" * 10**5],
    ids=["empty", "pickle", "cut", "type", "enum", "deep"],
)
def test_anything_malformed_is_dropped(data):
    assert codec.decode(Heartbeat, data) is None


def test_a_message_past_the_limit_is_dropped():
    assert codec.decode(Failure, codec.encode(Failure("x" * codec.MAX_BYTES))) is None
