"""Photos with an author, a copyright, a caption and a location, as programs really save them."""

import struct

from PIL import ExifTags, Image, PngImagePlugin
from PIL.ExifTags import Base as Tag

from tests import tiny

TEXTS = {"author": "Zoë Müller", "copyright": "© 2026 Müller & Söhne", "caption": "Kettle <1 l>"}
SERIAL, LATITUDE = "SN-4711-0815", (52.0, 31.0, 12.0)
XMP = """<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description xmlns:aux="http://ns.adobe.com/exif/1.0/aux/" aux:SerialNumber="SN-4711-0815"/>
<rdf:Description xmlns:dc="http://purl.org/dc/elements/1.1/">
<dc:creator><rdf:Seq><rdf:li>Zoë Müller</rdf:li></rdf:Seq></dc:creator>
<dc:rights><rdf:Alt><rdf:li xml:lang="de">Alle Rechte</rdf:li>
<rdf:li xml:lang="x-default">© 2026 Müller &amp; Söhne</rdf:li></rdf:Alt></dc:rights>
<dc:description><rdf:Alt><rdf:li xml:lang="x-default">Kettle &lt;1 l&gt;</rdf:li></rdf:Alt>
</dc:description></rdf:Description></rdf:RDF></x:xmpmeta>
<?xpacket end="w"?>\0""".encode()


def exif(encoding="utf-8", orientation=1, dpi=(300, 300)):
    tags = Image.Exif()
    names = Tag.Artist, Tag.Copyright, Tag.ImageDescription
    tags.update(zip(names, (t.encode(encoding, "replace") for t in TEXTS.values()), strict=True))
    tags.update({Tag.XResolution: dpi[0], Tag.YResolution: dpi[1], Tag.ResolutionUnit: 2})
    tags.update({Tag.Orientation: orientation, Tag.Make: "Nikon"})
    tags.get_ifd(ExifTags.IFD.Exif)[Tag.BodySerialNumber] = SERIAL
    tags.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSLatitude] = LATITUDE
    return tags.tobytes()


def iptc():
    """A JPEG's segment, as Photoshop writes it."""
    numbered = zip((80, 116, 120), (text.encode() for text in TEXTS.values()), strict=True)
    fields = b"".join(struct.pack(">BBBH", 0x1C, 2, n, len(text)) + text for n, text in numbered)
    block = b"Photoshop 3.0\0" + b"8BIM\x04\x04\0\0" + struct.pack(">I", len(fields)) + fields
    return b"\xff\xed" + struct.pack(">H", len(block) + 2) + block


def png_texts():
    info = PngImagePlugin.PngInfo()
    for keyword, text in zip(("Author", "Copyright", "Description"), TEXTS.values(), strict=True):
        info.add_text(keyword, text)
    return info


def save(path, image=None, **options):
    path.parent.mkdir(exist_ok=True)
    (image or tiny.picture()).save(path, **(options or {"exif": exif(), "xmp": XMP}))
    return path


def has_location(path):
    with Image.open(path) as image:
        latitude = image.getexif().get_ifd(ExifTags.IFD.GPSInfo).get(ExifTags.GPS.GPSLatitude)
    assert (latitude == LATITUDE) == (SERIAL.encode() in path.read_bytes())
    return latitude == LATITUDE
