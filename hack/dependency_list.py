"""Writes the crates in the binary to stdout, as the contents of cargo-auditable's `.dep-v0` section.

Usage: dependency_list.py MANIFEST TARGET
"""

from __future__ import annotations

import json
import re
import subprocess
import sys
import zlib
from typing import NamedTuple


class Crate(NamedTuple):
    name: str
    version: str


def tree(manifest: str, target: str, edges: str) -> list[tuple[int, Crate]]:
    """Each line's depth and crate. Unlike `cargo metadata`, this leaves out what only the tests' features bring in."""
    command = ["cargo", "tree", "--locked", "--color=never", "--prefix=depth"]
    command += ["--manifest-path", manifest, "--target", target, "--edges", edges]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    lines = re.findall(r"^(\d+)(\S+) v(\S+)", output, re.MULTILINE)
    return [(int(depth), Crate(name, version)) for depth, name, version in lines]


def dependencies(lines: list[tuple[int, Crate]]) -> dict[Crate, set[Crate]]:
    graph: dict[Crate, set[Crate]] = {crate: set() for _, crate in lines}
    path: list[Crate] = []
    for depth, crate in lines:
        path[depth:] = [crate]
        if depth > 0:
            graph[path[-2]].add(crate)
    return graph


def packages(manifest: str, target: str) -> list[dict[str, object]]:
    lines = tree(manifest, target, "normal,build")
    graph, (_, root) = dependencies(lines), lines[0]
    linked = {crate for _, crate in tree(manifest, target, "normal,no-proc-macro")}
    crates = sorted(graph)
    return [
        {
            "name": crate.name,
            "version": crate.version,
            # deny.toml allows no other source.
            "source": "local" if crate == root else "crates.io",
            "kind": "runtime" if crate in linked else "build",
            "dependencies": sorted(crates.index(each) for each in graph[crate]),
            "root": crate == root,
        }
        for crate in crates
    ]


if __name__ == "__main__":
    sys.stdout.buffer.write(zlib.compress(json.dumps({"packages": packages(*sys.argv[1:])}).encode()))
