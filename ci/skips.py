"""skips.py JUNIT...: print what this machine lacked, going by the tests that were skipped."""

import re
import sys
from collections import Counter
from xml.etree import ElementTree

# Skips that no tool would prevent: they follow from the provider, the card, the target, the kernel or the user.
FAIR = "|".join(
    (
        r"\S+ on libfabric \d",
        r"\S+ in libfabric \S+ does not offer",
        r"needs an (rma_iov_limit|MR cache)",
        r"fi_efa_info_test has the name efa built in",
        r"needs \S+, which the card|needs a card",
        r"needs (the model|hardware|two nodes|\d+ hosts)|the (option|fault) '.*' needs the model",
        r"needs (a kernel|a guest, and this host has|root)|needs .*Debian 12",
        r"there is no CUDA driver|the CUDA driver finds no accelerator",
    )
)


def lacks(paths: list[str]) -> list[str]:
    cases = [case for path in paths for case in ElementTree.parse(path).iter("testcase")]
    skips = [skip for case in cases for skip in case.iter("skipped") if skip.get("type") != "pytest.xfail"]
    unfair = Counter(reason for skip in skips if not re.match(FAIR, reason := skip.get("message", "")))
    found = [f"{reason.removeprefix('needs ')} ({count} skipped)" for reason, count in unfair.items()]
    return found or ["a test that is not skipped"] * (len(skips) == len(cases))


if __name__ == "__main__":
    print("; ".join(lacks(sys.argv[1:])))
