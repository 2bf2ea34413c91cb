"""Times reading an OBJ file of a million triangles, in turns with trimesh."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import trimesh

from relalg import io


def write_torus(path, triangles):
    rings = max(3, round((triangles / 4) ** 0.5))
    i, j = np.indices((2 * rings, rings)).reshape(2, -1)
    u, v = np.pi * i / rings, 2 * np.pi * j / rings
    points = np.stack([(2 + np.cos(v)) * np.cos(u), (2 + np.cos(v)) * np.sin(u), np.sin(v)], 1)
    a, b, c, d = (
        (i + di) % (2 * rings) * rings + (j + dj) % rings
        for di, dj in [(0, 0), (1, 0), (1, 1), (0, 1)]
    )
    faces = np.stack([a, b, c, a, c, d], 1).reshape(-1, 3)
    with path.open("w") as file:
        file.write("# A torus\n")
        file.write("v %.8f %.8f %.8f\n" * len(points) % tuple(points.ravel().tolist()))
        file.write("f %d %d %d\n" * len(faces) % tuple((faces + 1).ravel().tolist()))
    return points, faces


def with_relalg(path):
    mesh = io.read(path)
    return mesh.points, mesh.cells["triangle"]


def with_trimesh(path):
    # Its fastest way: no merging of vertices, and no materials.
    mesh = trimesh.load(path, process=False, skip_materials=True)
    return mesh.vertices, mesh.faces


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--triangles", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    readers = {"relalg": with_relalg, "trimesh": with_trimesh}
    seconds = {name: [] for name in readers}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "torus.obj")
        points, faces = write_torus(path, options.triangles)
        print(f"{len(faces):,} triangles, {path.stat().st_size / 1e6:.0f} MB")
        for _ in range(options.repeats):
            for name, read in readers.items():
                start = time.perf_counter()
                found_points, found_faces = read(path)
                seconds[name].append(time.perf_counter() - start)
                np.testing.assert_allclose(found_points, points, rtol=0, atol=1e-8)
                np.testing.assert_array_equal(found_faces, faces)
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    for name, median in medians.items():
        print(f"{name:8} {median:.3f} s, the median of {options.repeats}")
    print(f"relalg reads {medians['trimesh'] / medians['relalg']:.2f} times as fast as trimesh")


if __name__ == "__main__":
    main()
