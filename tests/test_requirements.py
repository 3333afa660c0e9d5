"""What an installer is told to fetch on each kind of machine."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())


def allows(name, version, system, machine):
    where = {"sys_platform": system, "platform_machine": machine}
    return all(
        version in each.specifier
        for each in map(Requirement, PROJECT["project"]["dependencies"])
        if each.name == name and (each.marker is None or each.marker.evaluate(where))
    )


@pytest.mark.parametrize(
    ("name", "last", "later"),
    [("llvmlite", "0.45.1", "0.46.0"), ("numba", "0.62.1", "0.63.0")],
)
def test_only_an_intel_mac_stops_at_the_last_release_with_its_wheels(name, last, later):
    assert allows(name, last, "darwin", "x86_64")
    assert not allows(name, later, "darwin", "x86_64")
    assert allows(name, later, "darwin", "arm64")
    assert allows(name, later, "linux", "x86_64")
