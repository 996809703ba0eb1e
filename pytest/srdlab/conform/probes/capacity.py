"""Limits that the card does not state, found by reaching them. What other users hold is missing from the counts."""

import errno
import mmap
import resource
from collections.abc import Callable

from srdlab.conform.probe import Skip, Topic
from srdlab.conform.rig import error_name, need, vast_memory
from srdlab.verbs import LOCAL_WRITE, AddressHandle, Card, Region, open_context

topic = Topic("Running out")

MOST_CONTEXTS = 4096
CARD_PAGE_SIZE = 4096
LARGEST_REGION_PAGES = 2**16
MOST_PAGES = 2**30
MEMLOCK_SLACK = 2**20


def _until_refused(create: Callable[[], object], most: int) -> tuple[int, OSError | None]:
    for made in range(most):
        try:
            create()
        except OSError as error:
            return made, error
    return most, None


@topic.probe("max_contexts", disruptive=True)
def max_contexts(card: Card) -> int:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    more, error = _until_refused(lambda: open_context(card.name), MOST_CONTEXTS)
    if error is None:
        raise Skip(f"no limit up to {MOST_CONTEXTS}")
    need(error.errno != errno.EMFILE, "a higher limit on open files")
    if error.errno != errno.ENOMEM:
        raise error
    return 1 + more


@topic.probe("max_mr_pages", disruptive=True)
def max_mr_pages(card: Card) -> int:
    """Registers the same memory again and again, in ever smaller regions once the card refuses."""
    need(mmap.PAGESIZE == CARD_PAGE_SIZE, "a host with 4 KiB pages")
    address = vast_memory(LARGEST_REGION_PAGES * CARD_PAGE_SIZE)
    region_pages = min(LARGEST_REGION_PAGES, card.attributes.max_mr_size // CARD_PAGE_SIZE)
    need(region_pages, "regions of a whole page")
    pages = regions = 0
    while region_pages:
        need(regions < card.attributes.max_mr, "more MRs: they run out before the pages do")
        if pages > MOST_PAGES:
            raise Skip(f"no limit up to {MOST_PAGES}")
        try:
            Region(card, address, region_pages * CARD_PAGE_SIZE, LOCAL_WRITE)
        except OSError as error:
            if error.errno != errno.ENOMEM:
                raise
            region_pages //= 2
        else:
            pages, regions = pages + region_pages, regions + 1

    # The kernel's own limit gives ENOMEM as well.
    memlock, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    stopped_by_memlock = memlock != resource.RLIM_INFINITY and 0 <= memlock - pages * CARD_PAGE_SIZE < MEMLOCK_SLACK
    need(not stopped_by_memlock, "a higher limit on locked memory")
    return pages


@topic.probe("more AHs for one GID than max_ah", disruptive=True)
def duplicate_ahs_fill_table(card: Card) -> str:
    made, error = _until_refused(lambda: AddressHandle(card, card.gid), card.attributes.max_ah + 1)
    return f"{error_name(error)} after {made}" if error else "accepted"
