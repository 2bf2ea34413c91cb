"""Reads and writes the checkpoint container as its documentation describes it."""

import hashlib
import json
import struct

HEADER = b"\x89relalg\r\n\x1a\n\0" + struct.pack("<I", 1)


def read(path):
    """The manifest, with each block's bytes in the place of its size and checksum."""
    data = path.read_bytes()
    (size,) = struct.unpack("<Q", data[-40:-32])
    manifest, start = json.loads(data[-40 - size : -40]), len(HEADER)
    for i, block in enumerate(manifest["blocks"]):
        manifest["blocks"][i] = data[start : start + block["size"]]
        start += block["size"]
    return manifest


def write(path, manifest):
    blocks = manifest["blocks"]
    listed = [{"size": len(b), "sha256": hashlib.sha256(b).hexdigest()} for b in blocks]
    write_text(path, blocks, json.dumps({**manifest, "blocks": listed}).encode())


def write_text(path, blocks, text):
    trailer = struct.pack("<Q", len(text)) + hashlib.sha256(text).digest()
    path.write_bytes(b"".join([HEADER, *blocks, text, trailer]))


def rewrite(path, change):
    """Alter a checkpoint and mend its checksums."""
    manifest = read(path)
    change(manifest)
    write(path, manifest)
