"""Find a data set's files on disk, or else download them."""

import os
import warnings
from pathlib import Path
from typing import Any

from metagrad._checks import local_path

REMEDY = "Replace it with a whole copy, or delete it so that it is downloaded."


def data_folder(folder: str | os.PathLike[str] | None) -> Path:
    """`folder`, or else `$METAGRAD_DATA`, or else the user's cache."""
    if folder is None:
        folder = os.environ.get("METAGRAD_DATA") or _pooch().os_cache("metagrad")
    path = local_path(folder, "folder")
    if path.is_file():
        raise ValueError(f"The data folder {path} is a file. Pass the folder that holds the data.")
    return path


def locate(
    root: Path, data_set: str, url: str, forms: dict[str, list[str]], md5: dict[str, str]
) -> dict[str, Path]:
    """Where each part of a data set is. A part that is in none of its `forms` gets the first."""
    home = root if root.name == data_set else root / data_set
    sources, missing = {}, {}
    for part, names in forms.items():
        places = [folder / name for folder in (home, root) for name in names]
        sources[part] = next((place for place in places if place.exists()), places[0])
        if not sources[part].exists():
            missing[f"{url}/{names[0]}"] = md5[part]
    if missing:
        _download(missing, home)
    return sources


def _download(urls: dict[str, str], folder: Path) -> None:
    """Fetch each URL into `folder`. A file appears only once it has the md5 that `urls` gives."""
    pooch = _pooch()
    downloader = pooch.HTTPDownloader(stream=False)  # a streamed error leaves its socket open
    for url, md5 in urls.items():
        try:
            name = url.rpartition("/")[2]
            pooch.retrieve(url, f"md5:{md5}", name, folder, downloader=downloader)
            # It comes from a temporary file, which others who share the folder could not read.
            (folder / name).chmod(folder.stat().st_mode & 0o666)
        except (OSError, ValueError) as error:
            listing = "".join(f"\n  {url}" for url in urls)
            raise FileNotFoundError(
                f"The data is not on disk, and downloading it failed. Put these files, packed or "
                f"unpacked, into {folder}{listing}\nor set METAGRAD_DATA to a folder that has "
                f"them. The download failed with: {error}"
            ) from error


def _pooch() -> Any:
    with warnings.catch_warnings():
        # It imports tqdm, which warns in a notebook that has no ipywidgets.
        warnings.filterwarnings("ignore", "IProgress not found")
        import pooch
    return pooch
