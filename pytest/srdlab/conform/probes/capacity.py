"""Limits that the card does not state, found by reaching them. The counts leave out other users' objects."""

import errno
import mmap
import resource
from collections.abc import Callable

from srdlab.conform.probe import Skip, Topic
from srdlab.conform.resources import aliased_memory, error_name, require
from srdlab.verbs import LOCAL_WRITE, AddressHandle, Card, MemoryRegion, open_context

topic = Topic("Running out")

MAX_CONTEXTS = 4096
CARD_PAGE_SIZE = 4096
MAX_PAGES_PER_MR = 2**16
MAX_PAGES = 2**30
MEMLOCK_SLACK = 2**20


def _until_refused(create: Callable[[], object], limit: int) -> tuple[int, OSError | None]:
    for made in range(limit):
        try:
            create()
        except OSError as error:
            return made, error
    return limit, None


@topic.probe("max_contexts", disruptive=True)
def max_contexts(card: Card) -> int:
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    more, error = _until_refused(lambda: open_context(card.name), MAX_CONTEXTS)
    if error is None:
        raise Skip(f"no limit up to {MAX_CONTEXTS}")
    require(error.errno != errno.EMFILE, "a higher limit on open files")
    if error.errno != errno.ENOMEM:
        raise error
    return 1 + more


@topic.probe("max_mr_pages", disruptive=True)
def max_mr_pages(card: Card) -> int:
    """Registers the same memory again and again, halving the size of the MRs whenever the card refuses one."""
    require(mmap.PAGESIZE == CARD_PAGE_SIZE, "a host with 4 KiB pages")
    address = aliased_memory(MAX_PAGES_PER_MR * CARD_PAGE_SIZE)
    mr_pages = min(MAX_PAGES_PER_MR, card.attributes.max_mr_size // CARD_PAGE_SIZE)
    require(mr_pages, "MRs of a whole page")
    pages = mrs = 0
    while mr_pages:
        require(mrs < card.attributes.max_mr, "more MRs: they run out before the pages do")
        if pages > MAX_PAGES:
            raise Skip(f"no limit up to {MAX_PAGES}")
        try:
            MemoryRegion(card, address, mr_pages * CARD_PAGE_SIZE, LOCAL_WRITE)
        except OSError as error:
            if error.errno != errno.ENOMEM:
                raise
            mr_pages //= 2
        else:
            pages, mrs = pages + mr_pages, mrs + 1

    # RLIMIT_MEMLOCK gives ENOMEM too.
    memlock, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    stopped_by_memlock = memlock != resource.RLIM_INFINITY and 0 <= memlock - pages * CARD_PAGE_SIZE < MEMLOCK_SLACK
    require(not stopped_by_memlock, "a higher limit on locked memory")
    return pages


@topic.probe("more AHs for one GID than max_ah", disruptive=True)
def duplicate_ahs_fill_table(card: Card) -> str:
    made, error = _until_refused(lambda: AddressHandle(card, card.gid), card.attributes.max_ah + 1)
    return f"{error_name(error)} after {made}" if error else "accepted"
