"""`images --backbone` on Omniglot, which is far from the photographs that the backbone knows.

`$METAGRAD_DATA` must hold `omniglot/images_background.zip`. Other flags go to the command.
"""

import argparse
import collections
import os
import subprocess
import sys
import zipfile
from pathlib import Path, PurePosixPath

import numpy as np


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("METAGRAD_DATA", "."))
    parser.add_argument("--out", type=Path, default="runs/backbone")
    parser.add_argument("--backbone", default="facebook/dinov2-small")
    parser.add_argument("--characters", type=int, default=300)
    parser.add_argument("--drawings", type=int, default=8, help="of each character")
    args, flags = parser.parse_known_args()
    folder = args.out / f"{args.characters}x{args.drawings}"
    with zipfile.ZipFile(args.data / "omniglot" / "images_background.zip") as archive:
        drawings = collections.defaultdict(list)
        for name in sorted(x for x in archive.namelist() if x.endswith(".png")):
            drawings[PurePosixPath(name).parent].append(name)
        chosen = np.random.default_rng(0).permutation(len(drawings))[: args.characters]
        for names in map(list(drawings.values()).__getitem__, chosen):
            archive.extractall(folder, names[: args.drawings])
    command = ["images", folder, "--depth", 2, "--backbone", args.backbone, *flags]
    command += ["--out", args.out / "run"]
    subprocess.run([sys.executable, "-m", "metagrad", *map(str, command)], check=True)


if __name__ == "__main__":
    main()
