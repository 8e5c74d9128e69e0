"""Usage: fetch_micromamba.py FOLDER

Installs conda-forge's micromamba as FOLDER/bin/micromamba.
"""

import asyncio
import sys
from pathlib import Path

import rattler


async def main(folder: Path) -> None:
    records = await rattler.solve(["conda-forge"], ["micromamba"], virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, folder, show_progress=False)


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]).resolve()))
