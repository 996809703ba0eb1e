"""Control commands with arguments that are out of the ordinary."""

import resource
from collections import defaultdict

from srdlab.conform import uverbs
from srdlab.conform.probe import Topic
from srdlab.conform.resources import aliased_memory, attempt, completion_queue, queue_pair, require
from srdlab.verbs import LOCAL_WRITE, Card, MemoryRegion

topic = Topic("Unusual arguments")

SERVICE_LEVELS = range(16)
RNR_RETRY_FOREVER = 7


@topic.probe(f"service levels 0 to {SERVICE_LEVELS[-1]}")
def service_levels(card: Card) -> str:
    cq = completion_queue(card)
    by_outcome = defaultdict(list)
    for level in SERVICE_LEVELS:
        by_outcome[attempt(lambda: queue_pair(card, cq, service_level=level).destroy())].append(level)  # noqa: B023
    *rarer, commonest = sorted(by_outcome, key=lambda word: len(by_outcome[word]))
    exceptions = [f"{' '.join(map(str, by_outcome[word]))} {word}; " for word in rarer]
    return f"{''.join(exceptions)}{'others' if rarer else 'all'} {commonest}"


@topic.probe(f"rnr_retry of {RNR_RETRY_FOREVER + 1}")
def rnr_retry_too_high(card: Card) -> str:
    require(card.can_limit_rnr, "the RNR retry capability")
    qp = queue_pair(card, ready=False)
    return attempt(lambda: qp.bring_up(rnr_retry=RNR_RETRY_FOREVER + 1))


# Disruptive since libefa never lets the firmware see such a depth.
@topic.probe("CQ depth that is no power of two", disruptive=True)
def odd_cq_depth(card: Card) -> str:
    context, entries = uverbs.Context(card), completion_queue(card).entries
    require(entries >= 4, "a CQ of 4 entries")
    context.create_cq(entries)
    return attempt(lambda: context.create_cq(entries * 3 // 4))


@topic.probe("MR above max_mr_size", disruptive=True)
def oversized_mr(card: Card) -> str:
    length = card.attributes.max_mr_size + 1
    address = aliased_memory(length)
    answer = attempt(lambda: MemoryRegion(card, address, length, LOCAL_WRITE))
    # The kernel checks RLIMIT_MEMLOCK before the card sees the command, and then gives ENOMEM.
    memlock, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    require(
        answer != "ENOMEM" or memlock == resource.RLIM_INFINITY or memlock > length, "a higher limit on locked memory"
    )
    return answer
