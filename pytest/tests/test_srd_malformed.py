"""The srd provider drops and counts packets that are malformed or stale. A direct endpoint sends them as they are."""

import random
import struct

import pytest

from srd_support import Exchange, K, case, endpoints_on, growth, wait_until_idle
from srdlab.scenarios.steps import check_delivery, guarded, slices

pytestmark = pytest.mark.srdlab(provider="srd")

RAW_ADDRESS, CQ_DATA, ANSWERS_NACK, CONNID = 0x1, 0x2, 0x2000, 0x8000
UINT64, DOUBLE, SUM, BOR, CSWAP = 7, 9, 2, 6, 12
READS, NACKS = 1 << 0, 1 << 6
HUGE = (1 << 64) - 1
LONG = 100 * K

# Each type's id and mandatory fields, which are written out here so as not to share the provider's own table.
LONG_CTS, LONG_READ = "size:Q send_id:I credits:I", "size:Q send_id:I sources:I"
RTR, RTA = "targets:I size:Q recv_id:I window:I", "msg_id:I targets:I datatype:I op:I recv_id:I"
MESSAGES = {
    "EAGER": (64, ""),
    "MEDIUM": (66, "size:Q offset:Q"),
    "LONGCTS": (68, LONG_CTS),
    "LONGREAD": (128, LONG_READ),
    "DC_EAGER": (133, "send_id:I padding:I"),
    "DC_MEDIUM": (135, "send_id:I padding:I size:Q offset:Q"),
    "DC_LONGCTS": (137, LONG_CTS),
    "RUNTREAD": (145, f"{LONG_READ} offset:Q runt:Q"),
}
LAYOUTS = {
    "CTS": (3, "connid:I send_id:I recv_id:I window:Q"),
    "CTSDATA": (4, "recv_id:I size:Q offset:Q"),
    "READRSP": (5, "connid:I recv_id:I send_id:I size:Q"),
    "EOR": (7, "send_id:I recv_id:I connid:I"),
    "ATOMRSP": (8, "connid:I padding:I recv_id:I size:Q"),
    "HANDSHAKE": (9, "words:I"),
    "RECEIPT": (10, "send_id:I msg_id:I connid:I"),
    "READ_NACK": (11, "send_id:I recv_id:I connid:I"),
    "PEER_ERROR": (12, "send_id:I op:I cause:I connid:I"),
    "EAGER_RTW": (70, "targets:I"),
    "LONGCTS_RTW": (71, f"targets:I {LONG_CTS}"),
    "SHORT_RTR": (72, RTR),
    "LONGCTS_RTR": (73, RTR),
    "WRITE_RTA": (74, RTA),
    "FETCH_RTA": (75, RTA),
    "COMPARE_RTA": (76, RTA),
    "LONGREAD_RTW": (130, f"targets:I {LONG_READ}"),
    "DC_EAGER_RTW": (139, "targets:I send_id:I padding:I"),
    "DC_LONGCTS_RTW": (140, f"targets:I {LONG_CTS}"),
    "DC_WRITE_RTA": (141, RTA),
    **{f"{name}_MSGRTM": (number, f"msg_id:I {fields}") for name, (number, fields) in MESSAGES.items()},
    **{f"{name}_TAGRTM": (number + 1, f"msg_id:I {fields} tag:Q") for name, (number, fields) in MESSAGES.items()},
}


def layout(name):
    names, codes = zip(*(field.split(":") for field in LAYOUTS[name][1].split()), strict=True)
    return names, struct.Struct("<BBH" + "".join(codes))


def packet(name, payload=b"", flags=0, at=(), optional=b"", origin=(), **fields):
    """`at` are its targets, and `origin` its sources. Their counts can be overridden."""
    names, form = layout(name)
    fields = {"targets": len(at), "sources": len(origin), **fields}
    targets, sources = (b"".join(struct.pack("<QQQ", *piece) for piece in each) for each in (at, origin))
    fixed = form.pack(LAYOUTS[name][0], 4, flags, *(fields.get(each, 0) for each in names))
    return fixed + targets + optional + sources + payload


class Forger:
    """A peer of the victim's that has shaken hands, and whose every packet is made by the test."""

    def __init__(self, lab, victim, features=READS | NACKS):
        self.lab, self.victim, self.msg_id = lab, victim, 0
        self.endpoint = endpoint = lab.endpoint(1, path="direct")
        endpoint.insert(victim)
        victim.insert(endpoint)
        self._outbox = endpoint.buffer(lab.card().mtu)
        self._inboxes = [(each, endpoint.recv(each)) for each in slices(endpoint.buffer(16 * 9 * K), 9 * K)]
        self.send(packet("EAGER_RTW", flags=RAW_ADDRESS, optional=self.raw_address(endpoint.name)))
        self.take("HANDSHAKE")
        self.send(packet("HANDSHAKE", struct.pack("<Q", features), words=4))

    @staticmethod
    def raw_address(name, length=36):
        return struct.pack("<I", length) + name + bytes(4)

    def send(self, content):
        """Returns once the victim has had it."""
        self._outbox.write(content)
        self.lab.wait(self.endpoint.send(self.victim, self._outbox[: len(content)]))
        self.victim.collect()

    def in_turn(self, name, *arguments, **fields):
        """A packet that has the next message id, if its type has one."""
        content = packet(name, *arguments, **{"msg_id": self.msg_id, **fields})
        self.msg_id += layout(name)[0][0] == "msg_id"
        return content

    def take(self, name):
        """The fields of the victim's next packet, which must be of that type."""
        inbox, received = self._inboxes.pop(0)
        self.lab.wait(received)
        names, form = layout(name)
        number, _, _, *values = form.unpack(bytes(inbox[: form.size]))
        assert number == LAYOUTS[name][0]
        return dict(zip(names, values, strict=True))

    def is_dropped(self, content, counted_as="malformed_packets"):
        __tracebackhide__ = True
        before = self.victim.stats
        with case(content[:64].hex(" ")):
            self.send(content)
            self.lab.until(lambda: self.victim.stats[counted_as] > before[counted_as], f"one of {counted_as}")
            changes = growth(self.victim, before)
            assert {name: n for name, n in changes.items() if not name.startswith(("received.", "sent."))} == {
                counted_as: 1
            }

    def still_delivers(self):
        received = self.victim.recv(inbox := self.victim.buffer(5), tag=77)
        self.send(self.in_turn("EAGER_TAGRTM", b"sound", tag=77))
        self.lab.wait(received)
        assert inbox == b"sound"
        wait_until_idle(self.lab, self.victim)


@pytest.fixture
def victim(lab):
    lab.require("model")
    lab.configure(device="p5en")
    return lab.endpoint(0, tunables={"PEER_PROBE_INTERVAL": 0, "TX_MIN_CREDITS": 2})


@pytest.fixture
def forger(lab, victim):
    return Forger(lab, victim)


def test_packet_that_cannot_be_parsed(victim, forger):
    known = {number for number, _ in LAYOUTS.values()}
    sound, name = packet("EAGER_MSGRTM", b"x"), forger.endpoint.name
    for content in [
        *(sound[:length] for length in range(4)),
        *(sound[:1] + bytes([version]) + sound[2:] for version in (0, 3, 5, 255)),
        *(
            bytes([number, 4]) + bytes(62)
            for number in sorted({*range(16), *range(63, 78), *range(127, 149), 255} - known)
        ),
        *(packet(each)[:-1] for each in LAYOUTS),
        packet("EAGER_MSGRTM", bytes(7), CQ_DATA),
        packet("EAGER_MSGRTM", bytes(3), CONNID),
        packet("CTSDATA", bytes(7), CONNID),
        *(packet("EAGER_MSGRTM", forger.raw_address(name, length), RAW_ADDRESS) for length in (0, 31, 37, 0xFFFFFFFF)),
        *(packet("EAGER_RTW", bytes(23), targets=count) for count in (1, 0xAAAAAAAB, 0xFFFFFFFF)),
        packet("EAGER_RTW", at=[(0, 0, 0)] * 5),
        packet("LONGREAD_MSGRTM", size=5, origin=[(0, 1, 0)] * 5),
        packet("LONGREAD_MSGRTM", size=1, sources=1),
        *(packet("HANDSHAKE", bytes(8), words=words) for words in (0, 2, 5, 0xFFFFFFFF)),
        *(packet("HANDSHAKE", bytes(8), flag, words=4) for flag in (1, 2, 4, CONNID)),
    ]:
        forger.is_dropped(content)
    forger.still_delivers()
    assert victim.take_eq_errors() == []


def test_request_that_contradicts_itself(victim, forger):
    memory = victim.buffer("64K", register=True)
    posted = victim.recv(memory)
    eight, overflowing = [memory[:8].rma_iov], [(memory.address, 1 << 63, memory.rma_iov.key)] * 2
    data, atomic = b"\xff" * 8, {"datatype": UINT64, "op": SUM}
    for name, payload, fields in [
        ("MEDIUM_MSGRTM", b"", {"size": 100}),
        ("MEDIUM_MSGRTM", data, {"size": 7}),
        ("MEDIUM_MSGRTM", data, {"size": 100, "offset": 93}),
        ("DC_MEDIUM_MSGRTM", data, {"size": 100, "offset": HUGE - 3}),
        ("LONGCTS_MSGRTM", data, {"size": 8}),
        ("DC_LONGCTS_MSGRTM", b"", {"size": 0}),
        ("LONGREAD_MSGRTM", b"", {"size": 0}),
        ("LONGREAD_MSGRTM", b"", {"size": 9, "origin": eight}),
        ("RUNTREAD_MSGRTM", data, {"size": 8, "runt": 16, "origin": eight}),
        ("RUNTREAD_MSGRTM", data, {"size": 8, "runt": 0, "origin": eight}),
        ("RUNTREAD_MSGRTM", data, {"size": 8, "runt": 8, "offset": 1, "origin": eight}),
        ("EAGER_RTW", data, {}),
        ("EAGER_RTW", data + data, {"at": eight}),
        ("DC_EAGER_RTW", data[:7], {"at": eight}),
        ("EAGER_RTW", data, {"at": overflowing + eight}),
        ("LONGCTS_RTW", data, {"size": 100, "at": eight}),
        ("DC_LONGCTS_RTW", data, {"size": 8, "at": eight}),
        ("LONGREAD_RTW", b"", {"size": 8, "at": eight}),
        ("LONGREAD_RTW", b"", {"size": 8, "origin": eight}),
        ("SHORT_RTR", b"", {"size": 9, "at": eight, "window": 9}),
        ("LONGCTS_RTR", b"", {"size": 0, "at": overflowing}),
        ("WRITE_RTA", data[:7], {"at": eight, **atomic}),
        ("WRITE_RTA", data, {"at": [memory[:4].rma_iov] * 2, **atomic}),
        ("WRITE_RTA", data, {"at": eight, "datatype": 0xFFFFFFFF, "op": SUM}),
        ("WRITE_RTA", data, {"at": eight, "datatype": UINT64, "op": 0xFFFFFFFF}),
        ("DC_WRITE_RTA", data, {"at": eight, "datatype": DOUBLE, "op": BOR}),
        ("FETCH_RTA", data * 2, {"at": eight, "datatype": UINT64, "op": CSWAP}),
        ("FETCH_RTA", b"", {"at": [memory.rma_iov], "datatype": UINT64, "op": 10}),  # reads more than fits a packet
        ("COMPARE_RTA", data * 2, {"at": eight, **atomic}),
        ("COMPARE_RTA", data, {"at": eight, "datatype": UINT64, "op": CSWAP}),
        ("CTS", b"", {"window": 0}),
        ("PEER_ERROR", b"", {"op": 99}),
        ("LONGCTS_RTR", b"", {"size": HUGE, "at": overflowing}),
        ("LONGREAD_RTW", b"", {"size": HUGE, "at": overflowing, "origin": overflowing}),
    ]:
        forger.is_dropped(forger.in_turn(name, payload, **fields))
    forger.still_delivers()
    assert not posted.done
    assert memory.untouched
    assert victim.take_eq_errors() == []


def test_request_for_memory_that_is_not_the_peers_to_use(victim, forger):
    memory = victim.buffer(4 * K, register=True)
    address, size, key = memory.rma_iov
    data = b"\xff" * 8
    for piece in [(address, 8, key + 1), (address - 1, 8, key), (address + size - 7, 8, key), (HUGE - 3, 8, key)]:
        at = [memory[:8].rma_iov, piece]
        for name, payload, fields in [
            ("EAGER_RTW", data * 2, {}),
            ("LONGCTS_RTW", data, {"size": 16}),
            ("SHORT_RTR", b"", {"size": 16, "window": 16}),
            ("FETCH_RTA", data * 2, {"datatype": UINT64, "op": SUM}),
        ]:
            with case(name, piece):
                forger.send(forger.in_turn(name, payload, at=at, **fields))
                assert [each.error for each in victim.take_eq_errors()] == ["EACCES"]
    forger.still_delivers()
    assert memory.untouched
    assert victim.counters["send_wrs"] == 1  # its handshake


def test_answer_that_nothing_waits_for(lab, victim, forger):
    sent = victim.send(forger.endpoint, victim.buffer(2 << 20))
    live = forger.take("LONGREAD_MSGRTM")["send_id"]

    def answers(number):
        fields = {"send_id": number, "recv_id": number, "size": 1, "window": 1}
        names = ("CTS", "CTSDATA", "READRSP", "ATOMRSP", "RECEIPT", "EOR", "READ_NACK", "PEER_ERROR")
        return {name: packet(name, b"x", **fields) for name in names}

    unknown_peer = Forger(lab, victim)
    for name, content in answers(live).items():
        unknown_peer.is_dropped(content, "stale_packets")
        if name not in ("EOR", "READ_NACK", "PEER_ERROR"):
            forger.is_dropped(content, "stale_packets")
    for number in (live + 1, live ^ 1 << 31, 0xFFFFFFFF):
        for content in answers(number).values():
            forger.is_dropped(content, "stale_packets")
    forger.is_dropped(packet("EOR", flags=CONNID, send_id=live, connid=forger.endpoint.qkey ^ 1), "stale_packets")
    assert not sent.done
    forger.send(answers(live)["EOR"])
    lab.wait(sent)

    # The next one has the same slot, and must not be ended by a repeat.
    sent = victim.send(forger.endpoint, victim.buffer(2 << 20))
    forger.is_dropped(answers(live)["EOR"], "stale_packets")
    forger.send(answers(forger.take("LONGREAD_MSGRTM")["send_id"])["EOR"])
    lab.wait(sent)
    forger.still_delivers()


def test_message_that_is_repeated_or_has_a_false_sender(victim, forger):
    forger.still_delivers()
    name = forger.endpoint.name
    for content in [
        packet("EAGER_MSGRTM", b"x", msg_id=0),
        packet("EAGER_MSGRTM", b"x", msg_id=0xFFFFFFFF),
        packet("LONGCTS_MSGRTM", flags=ANSWERS_NACK, msg_id=0, size=100),
        packet("EAGER_MSGRTM", b"x", CONNID, optional=struct.pack("<I", forger.endpoint.qkey ^ 1), msg_id=1),
        packet("EAGER_MSGRTM", b"x", RAW_ADDRESS, optional=forger.raw_address(victim.name[:16] + name[16:])),
        packet("EAGER_MSGRTM", b"x", RAW_ADDRESS, optional=forger.raw_address(name[:16] + b"\xff\x7f" + name[18:])),
    ]:
        forger.is_dropped(content, "stale_packets")
    forger.still_delivers()


def test_segment_that_does_not_belong_to_its_message(lab, victim, forger):
    inbox, guard = guarded(victim, 24)
    received = victim.recv(inbox)
    forger.send(forger.in_turn("MEDIUM_MSGRTM", b"a" * 16, size=24))
    for content in [
        packet("MEDIUM_MSGRTM", b"x" * 8, size=32, offset=24),
        packet("MEDIUM_MSGRTM", b"x" * 16, size=24, offset=8),
        packet("MEDIUM_MSGRTM", b"x" * 8, size=24, offset=17),
        packet("LONGCTS_MSGRTM", b"x" * 8, size=24),
        packet("LONGREAD_MSGRTM", size=24, origin=[(0, 24, 0)]),
        packet("RUNTREAD_MSGRTM", b"x" * 8, size=24, runt=24, origin=[(0, 24, 0)]),
    ]:
        forger.is_dropped(content)
    forger.send(packet("MEDIUM_MSGRTM", b"b" * 8, size=24, offset=16))
    lab.wait(received)
    assert inbox == b"a" * 16 + b"b" * 8
    assert guard.untouched
    forger.still_delivers()


def test_data_outside_the_window_is_dropped(lab, victim, forger):
    size, piece = 20 * K, 4 * K
    inbox, guard = guarded(victim, size)
    received, content = victim.recv(inbox), random.Random(1).randbytes(size)
    forger.send(forger.in_turn("LONGCTS_MSGRTM", content[:8], size=size))
    position = 8
    while position < size:
        grant = forger.take("CTS")
        end, recv_id = position + grant["window"], grant["recv_id"]
        for length, offset in [
            (0, position),
            (7, position),
            (9, position),
            (8, size - 7),
            (8, HUGE - 3),
            (8, end),
            (8, 0),
        ]:
            forger.is_dropped(packet("CTSDATA", b"x" * 8, recv_id=recv_id, size=length, offset=offset))
        forger.is_dropped(packet("READRSP", b"x" * 8, recv_id=recv_id, size=8))
        for offset in reversed(range(position, end, piece)):
            data = content[offset : min(offset + piece, end)]
            forger.send(packet("CTSDATA", data, recv_id=recv_id, size=len(data), offset=offset))
        position = end
    lab.wait(received)
    assert inbox == content
    assert guard.untouched
    forger.still_delivers()


def test_response_of_the_wrong_size(lab, victim):
    forger = Forger(lab, victim, features=0)
    remote = forger.endpoint.buffer(16)
    for request, response in [("SHORT_RTR", "READRSP"), ("FETCH_RTA", "ATOMRSP")]:
        result, guard = guarded(victim, 16)
        if request == "SHORT_RTR":
            operation = victim.read(forger.endpoint, result, remote)
        else:
            operation = victim.atomic(forger.endpoint, "sum", "uint64", victim.buffer(16), remote, result=result)
        recv_id = forger.take(request)["recv_id"]
        for size, length in [(24, 24), (16, 8), (0, 0), (HUGE, 16)]:
            forger.is_dropped(packet(response, b"x" * length, recv_id=recv_id, size=size))
        forger.send(packet(response, b"r" * 16, recv_id=recv_id, size=16))
        lab.wait(operation)
        assert result == b"r" * 16
        assert guard.untouched
    forger.still_delivers()


def test_grant_of_more_than_is_left_sends_only_the_message(lab, victim, forger):
    sent = victim.send(forger.endpoint, victim.buffer(LONG))
    forger.send(packet("CTS", send_id=forger.take("LONGCTS_MSGRTM")["send_id"], window=HUGE))
    lab.wait(sent)
    assert LONG < victim.counters["send_bytes"] < LONG + K
    forger.still_delivers()


@pytest.mark.parametrize("count", [200, pytest.param(5000, marks=pytest.mark.slow)])
def test_random_packets_harm_no_other_memory_or_peer(lab, victim, forger, count):
    chance, honest = random.Random(lab.seed), lab.endpoint(1)
    lab.connect(victim, honest)
    exposed, whole = victim.buffer(4 * K, register=True), victim.buffer(3 * K)
    before, inbox, after = slices(whole, K)
    receives = []

    def number():
        return chance.choice([0, 0, 1, 2, 3, 8, 8, 16, 16, 24, K, 9 * K, 0x7FFFFFFF, 0xFFFFFFFF, HUGE])

    def some_rma_iovs():
        return [
            (exposed.address + number() % (5 * K), number(), exposed.rma_iov.key) for _ in range(chance.randrange(3))
        ]

    for index in range(20 * count):
        # Some seeds need more packets before one is a whole message.
        if index >= count and any(each.has_ended for each in receives):
            break
        if index % 20 == 0:
            receives.append(victim.recv(inbox, source=forger.endpoint, tag=chance.choice([None, 0]), ignore=HUGE))
        name = chance.choice(list(LAYOUTS))
        names, form = layout(name)
        fields = {
            each: number() % (1 << 8 * struct.calcsize(code))
            for each, code in zip(names, form.format[4:], strict=True)
            if each not in ("targets", "sources", "msg_id")
        }
        fields |= {
            key: some_rma_iovs() for key, counter in (("at", "targets"), ("origin", "sources")) if counter in names
        }
        if "size" in names and chance.random() < 0.7:
            fields["size"] = (
                sum(length for _, length, _ in fields.get("at") or fields.get("origin") or [(0, 24, 0)]) & HUGE
            )
        next_msg_id, parsed = forger.msg_id, victim.stats[f"received.{name}"]
        if names[0] == "msg_id" and chance.random() < 0.3:
            content = packet(name, b"x" * 8, msg_id=max(forger.msg_id - 1, 0), **fields)
        else:
            content = forger.in_turn(name, b"x" * chance.choice([0, 8, 16]), **fields)
        forger.send(content)
        # A header that cannot be parsed uses up no msg_id, and every later packet would only wait for that one.
        if victim.stats[f"received.{name}"] == parsed:
            forger.msg_id = next_msg_id

    stats = victim.stats
    assert min(stats["malformed_packets"], stats["stale_packets"]) > 0
    assert any(each.done for each in receives)
    assert before.untouched
    assert after.untouched
    received = victim.recv(inbox, source=honest, tag=5)
    lab.wait(received, honest.send(victim, message := honest.buffer(K, fill="random"), tag=5))
    assert inbox == message
    forger.endpoint.kill()
    victim.remove(forger.endpoint)

    def drained():
        for tag in (None, 0):
            victim.recv(inbox, tag=tag, ignore=HUGE)
        return victim.stats["unexpected_messages"] == 0

    lab.until(drained, "the forger's messages to be used up")
    wait_until_idle(lab, victim)


@pytest.mark.srdlab_needs("model")
def test_packet_that_is_damaged_on_the_wire(lab):
    """Its type is inverted, so the sender's message id is lost with it; another sender is not held up."""
    sender, receiver, other = endpoints_on(lab, "p5en", 3)
    with lab.fault("corrupt", node=sender, pkt="EAGER_MSGRTM", bytes=12, count=1):
        lab.wait(sender.send(receiver, sender.buffer(0)))
    lab.until(lambda: receiver.stats["malformed_packets"] == 1, "the packet to be counted")
    check_delivery(lab, other, receiver)
    Exchange("long-cts", receiver, sender).start().succeeds(lab)
    wait_until_idle(lab, sender, receiver, other)
