"""Writing XML that may hold any text, such as a program's output."""

import re
from xml.etree.ElementTree import Element, tostring

# XML has no way to write most control characters, nor the surrogates that stand for bytes which are not UTF-8.
_UNWRITABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def as_xml(root: Element) -> str:
    """Returns ASCII, which suits any locale. Characters that XML cannot hold are escaped as in a Python string."""
    text = _UNWRITABLE.sub(lambda found: ascii(found[0])[1:-1], tostring(root, encoding="unicode"))
    return text.encode("ascii", "xmlcharrefreplace").decode() + "\n"
