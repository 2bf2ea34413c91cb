"""Telling which program wrote a .mesh or .msh file, since many use those suffixes."""

import re

_CONVERT = "Convert it to Gmsh, Medit or VTK."
# How a file starts, what it then is, and what to do with it. The group is the telling word.
_SIGNATURES = [
    (rb"(MFEM) ", "an MFEM mesh", "Save it as VTK, with MFEM's Mesh::PrintVTK."),
    (rb"(\$MeshFormat|\$Comments)\b", "a Gmsh file", "Rename it to end in .msh."),
    (rb"(\$NOD)\b", "a Gmsh file of version 1", "Export it as version 4.1 or 2.2, to a .msh file."),
    (rb"(MeshVersionFormatted)\b", "a Medit file", "Rename it to end in .mesh."),
    (rb"(mesh3d|areamesh2|surfacemesh)\b", "a Netgen mesh", "Export it in Gmsh2 format, as .msh."),
    (rb"(MESH)\s+(\"[^\"]*\"\s+)?(?i:dimension)\b", "a GiD mesh", _CONVERT),
    (rb"(\(\d+)\s+[(\"\w]", "a Fluent mesh", _CONVERT),
    (rb"(version) \d\.\d\d\b", "a Roblox mesh", "Export it as OBJ."),
    (rb"(?:\0\x10|\x10\0)(\[MeshSerializer)", "an Ogre mesh", "Export it as OBJ."),
    (rb"(<\?xml|<mesh)\b", "XML", _CONVERT),
    (rb"# (vtk) DataFile", "a VTK file", "Rename it to end in .vtk."),
]
_COMMENTS = rb"(?:\xef\xbb\xbf)?(?:\s|#[^\n]*\n)*?"


def other_format(data: bytes, own: str) -> tuple[str, str] | None:
    """The word that shows a file to be not what `own` says, and sentences on what it is."""
    for signature, what, advice in _SIGNATURES:
        if what != own and (found := re.match(_COMMENTS + signature, data[:4096])):
            return found[1].decode(), f"this is {what}. {advice}"
    return None
