"""Blanks the GPU code in a shared library that one architecture can never run.

nvcc puts a container into the section .nv_fatbin for each source file, with an image for each
architecture. The library points at the containers, so they must stay where they are. The images
that are kept move to the front of theirs, and zeros, which compress to nothing, fill the rest.
NVIDIA's nvprune does the same job, but only before linking.
"""

import struct
from typing import NamedTuple

CONTAINER = struct.Struct("<IHHQ")  # magic, version, header bytes, bytes of images
CONTAINER_MAGIC = 0xBA55ED50
IMAGE = struct.Struct("<H2xIQ12xI8xQ")  # kind, header bytes, payload bytes, architecture, flags
PTX = 1
MACHINE_CODE = 2
ARCHITECTURE_SPECIFIC = 1 << 20  # sm_90a, for example

ELF_SECTIONS = struct.Struct("<40xQ10xHHH")  # offset, entry bytes, count, index of the names
ELF_SECTION = struct.Struct("<I20xQQ")  # name, offset, bytes


class Image(NamedTuple):
    kind: int
    arch: int
    flags: int
    data: bytes

    def runs_on(self, arch):
        if self.flags & ARCHITECTURE_SPECIFIC:
            return self.arch == arch
        same_major = self.arch // 10 == arch // 10
        return self.arch <= arch and (self.kind == PTX or same_major)


def prune(path, arch):
    library = bytearray(path.read_bytes())
    position, end = _section(library, b".nv_fatbin")
    if position == end:
        return
    magic = CONTAINER_MAGIC.to_bytes(4, "little")
    while (position := library.find(magic, position, end)) >= 0:
        position = _prune_container(library, position, arch)
    path.write_bytes(library)


def _section(library, name):
    """Its start and end in the file, which are equal if there is no such section."""
    table, entry_bytes, count, names_index = ELF_SECTIONS.unpack_from(library)
    entries = range(table, table + count * entry_bytes, entry_bytes)
    sections = [ELF_SECTION.unpack_from(library, entry) for entry in entries]
    _, names, _ = sections[names_index]
    for name_offset, start, size in sections:
        if library.startswith(name + b"\0", names + name_offset):
            return start, start + size
    return 0, 0


def _prune_container(library, position, arch):
    """Return where the container ends."""
    magic, version, header_bytes, size = CONTAINER.unpack_from(library, position)
    start = position + header_bytes
    images = list(_images(library, start, start + size))
    usable = [image for image in images if image.runs_on(arch)]
    machine_code = [image for image in usable if image.kind == MACHINE_CODE]
    # The driver compiles PTX only for want of machine code. A container is never left empty.
    kept = machine_code or usable or [min(images, key=lambda image: len(image.data))]
    content = b"".join(image.data for image in kept)
    CONTAINER.pack_into(library, position, magic, version, header_bytes, len(content))
    library[start : start + size] = content.ljust(size, b"\0")
    return start + size


def _images(library, position, end):
    while position < end:
        kind, header_bytes, payload_bytes, arch, flags = IMAGE.unpack_from(library, position)
        following = position + header_bytes + payload_bytes
        if header_bytes < IMAGE.size or following > end:
            raise ValueError(f"unknown layout of GPU code at byte {position}")
        yield Image(kind, arch, flags, bytes(library[position:following]))
        position = following
