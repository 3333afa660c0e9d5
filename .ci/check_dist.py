"""Fail unless the sdist holds what git tracks, and the wheel the package alone."""

import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path


def differences(archive: Path, held: set[str], wanted: set[str]) -> list[str]:
    """Return a line for each file that is in one set alone."""
    return [
        f"{archive.name} {'lacks' if name in wanted else 'should not hold'} {name}"
        for name in sorted(held ^ wanted)
    ]


(sdist,), (wheel,) = (Path(sys.argv[1]).glob(end) for end in ("*.tar.gz", "*.whl"))
tracked = set(subprocess.check_output(["git", "ls-files"], text=True).splitlines())
package = {name for name in tracked if name.startswith("skdiffusion/")}

with tarfile.open(sdist) as tar:
    names = [member.name.partition("/")[2] for member in tar if member.isfile()]
held = {name for name in names if ".egg-info/" not in name} - {"PKG-INFO", "setup.cfg"}
faults = differences(sdist, held, tracked - {".gitignore"})

with zipfile.ZipFile(wheel) as archive:
    held = {name for name in archive.namelist() if ".dist-info/" not in name}
faults += differences(wheel, held, package)

sys.exit("\n".join(faults) or None)
