"""The tap logs a work request however it was posted, with the status that it came to."""

import pytest

from support import build

pytestmark = [pytest.mark.srdlab(device="p5en"), pytest.mark.srdlab_needs("model", "tap")]
FLUSHED, BAD_RKEY = 1, 7


def test_every_way_of_posting_is_logged(lab, tmp_path):
    qp = int(lab.run([build("every_post", tmp_path, "-libverbs", "-lefa")]).output)
    posts, _ = lab.testbed.posts(0, 0)
    receives, sends = posts[:3], posts[3:]
    assert [(post.op, post.length) for post in receives] == [("recv", 64)] * 3
    assert [(post.op, post.length, post.header, post.status) for post in sends] == [
        ("send", 1, b"0", 0),
        ("read", 2, b"", 0),
        ("write", 3, b"", 0),
        ("write-imm", 4, b"", 0),
        ("write", 5, b"", BAD_RKEY),
        ("send", 6, b"890123", 0),
        ("write", 7, b"", FLUSHED),
    ]
    assert {(post.qp, post.peer_gid, post.peer_qp) for post in sends} == {(qp, lab.card().gid, qp)}
    assert [post.batch - sends[0].batch for post in sends] == [0, 0, 0, 0, 1, 2, 2]
