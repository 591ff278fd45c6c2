"""An XMP packet, as far as it has a photo's author, copyright and caption, and our settings."""

import re
from collections.abc import Mapping
from xml.etree import ElementTree

_NAMESPACES = {
    "x": "adobe:ns:meta/",
    "rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
    "dc": "http://purl.org/dc/elements/1.1/",
    "shardstudio": "urn:shardstudio:1/",
}
# By our name for each text: its property, and the kind of list that holds it.
_PROPERTIES = {
    "author": ("dc:creator", "rdf:Seq"),
    "copyright": ("dc:rights", "rdf:Alt"),
    "caption": ("dc:description", "rdf:Alt"),
    "settings": ("shardstudio:settings", None),
}
_LANGUAGE = "{http://www.w3.org/XML/1998/namespace}lang"
_AUTHORS = "; "  # between several, as EXIF has them
_START, _END = '<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>', '<?xpacket end="w"?>'


def read_texts(packet: bytes | str) -> dict[str, str]:
    """Raises ValueError for a damaged packet."""
    text = packet.decode() if isinstance(packet, bytes) else packet
    if "<!DOCTYPE" in text:  # XMP allows none, and its entities could fill the memory
        raise ValueError("not XMP")
    try:
        root = ElementTree.fromstring(text.strip("\0 \t\r\n"))
    except ElementTree.ParseError as error:
        raise ValueError(error) from None
    found = {name: _value(root, *place) for name, place in _PROPERTIES.items()}
    return {name: value for name, value in found.items() if value}


def _value(root: ElementTree.Element, name: str, kind: str | None) -> str:
    prefix, local = name.split(":")
    full = f"{{{_NAMESPACES[prefix]}}}{local}"
    # Deeper down are those of other files, such as the layers of a montage.
    holder = root if root.tag.endswith("}RDF") else root.find("rdf:RDF", _NAMESPACES)
    for description in () if holder is None else holder:
        if full in description.attrib:
            return description.attrib[full]
        if (element := description.find(full)) is None:
            continue
        items = element.findall("*/rdf:li", _NAMESPACES) or [element]
        items.sort(key=lambda item: item.get(_LANGUAGE) != "x-default")
        texts = [text for item in items if (text := (item.text or "").strip())]
        return _AUTHORS.join(texts if kind == "rdf:Seq" else texts[:1])
    return ""


def packet_of(texts: Mapping[str, str]) -> bytes:
    root = ElementTree.Element("x:xmpmeta", {f"xmlns:{p}": uri for p, uri in _NAMESPACES.items()})
    holder = ElementTree.SubElement(root, "rdf:RDF")
    description = ElementTree.SubElement(holder, "rdf:Description", {"rdf:about": ""})
    for key, text in texts.items():
        name, kind = _PROPERTIES[key]
        element = ElementTree.SubElement(description, name)
        text = re.sub("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]", "", text)  # which XML forbids
        if kind is None:
            element.text = text
            continue
        items = ElementTree.SubElement(element, kind)
        language = {"xml:lang": "x-default"} if kind == "rdf:Alt" else {}
        for item in text.split(_AUTHORS) if kind == "rdf:Seq" else [text]:
            ElementTree.SubElement(items, "rdf:li", language).text = item
    return f"{_START}{ElementTree.tostring(root, 'unicode')}{_END}".encode()
