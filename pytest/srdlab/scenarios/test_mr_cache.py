"""A provider that keeps its own registrations must drop those whose pages the application has replaced."""

import pytest

from srdlab.libfabric.memory import Iov
from srdlab.scenarios import pages
from srdlab.scenarios.protocols import LONG_READ, M, skip_without_mr_cache
from srdlab.scenarios.steps import transfer

pytestmark = pytest.mark.srdlab_needs("rdma-read", "two-nodes")


@pytest.mark.parametrize(
    "replace", [pages.unmap, pages.map_over, pages.discard_last_page, pages.move_away], ids=lambda way: way.__name__
)
def test_buffer_with_new_pages_is_registered_again(lab, replace):
    sender, receiver = lab.endpoints(2, tunables=LONG_READ.tunables)
    message, inbox = sender.buffer(2 * M), receiver.buffer(2 * M)
    for number, replaced in enumerate((None, message, inbox), 1):
        if replaced is not None:
            replaced.worker.call(replace, replaced.address, len(replaced))
        sender.worker.call(Iov.fill, message.iov, number)
        transfer(lab, sender, receiver, message, inbox)
        assert inbox == message
        skip_without_mr_cache(lab, sender)
        assert receiver.counters["rdma_read_bytes"] == number * len(message)
