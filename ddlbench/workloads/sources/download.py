"""Fetching the small public datasets. This runs while a study is prepared, never in a job."""

import hashlib
import http.client
import sys
import urllib.request
import uuid
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from ddlbench.core.errors import InputError


@dataclass(frozen=True)
class Download:
    url: str
    files: dict[str, str]  # name: the MD5 checksum that its publisher gives


DOWNLOADS = {
    "mnist": Download(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        {
            "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
            "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
            "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
        },
    ),
    "fashion-mnist": Download(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        {
            "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
            "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
        },
    ),
    "cifar10": Download(
        "https://www.cs.toronto.edu/~kriz/",
        {"cifar-10-python.tar.gz": "c58f30108f718f92721af3b95e74349a"},
    ),
}


def download(name: str, folder: Path) -> None:
    """Fetch what is missing. A file gets its real name only once it is whole and right."""
    source = DOWNLOADS[name]
    for file, checksum in source.files.items():
        if (folder / file).exists():
            continue
        draft = folder / f".{file}.{uuid.uuid4().hex[:8]}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if _fetch(source.url + file, draft) != checksum:
                raise OSError(f"{file} arrived with the wrong checksum")
            draft.replace(folder / file)
        except (OSError, http.client.HTTPException) as error:
            files = ", ".join(source.files)
            raise InputError(
                f"{name} could not be downloaded ({getattr(error, 'reason', error)}).\n"
                f"Fetch {files} from {source.url} and put them in {folder}"
            ) from None
        finally:
            if draft.exists():
                draft.unlink()


def _fetch(url: str, target: Path) -> str:
    checksum = hashlib.md5(usedforsecurity=False)
    with urllib.request.urlopen(url, timeout=20) as response, target.open("wb") as file:
        size, label = response.length, url.rpartition("/")[2]
        with tqdm(desc=label, total=size, unit="B", unit_scale=True, file=sys.stdout) as bar:
            while block := response.read(2**16):
                file.write(block)
                checksum.update(block)
                bar.update(len(block))
    return checksum.hexdigest()
