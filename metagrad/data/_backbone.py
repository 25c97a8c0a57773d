"""A frozen Hugging Face vision model, which turns a picture into features."""

import hashlib
import os
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from metagrad._checks import local_path

_KEY_BYTES = 16


class Backbone:
    """A pretrained vision model with its own preprocessing, for `images` and `image`.

    The features are its pooled output, or else its first token's. It runs in PyTorch, on a GPU if
    PyTorch has one.

    Args:
        model: A name on the Hugging Face hub, or a folder. No code from there is run.
        cache: A folder that keeps the features, so that each picture's are computed only once.

    Attributes:
        checksum: Of the weights, the model's settings and the preprocessing.
        width: How many features a picture has.

    >>> from metagrad import data
    >>> data.images("photos", backbone=Backbone("facebook/dinov2-small"))  # doctest: +SKIP
    """

    def __init__(
        self, model: str | os.PathLike[str], *, cache: str | os.PathLike[str] | None = None
    ) -> None:
        try:
            import torch
        except ImportError as error:
            raise ImportError(f'{error}. Install metagrad with its extra "[torch]".') from error
        from PIL import Image

        name = os.path.expanduser(model)
        try:
            self._model, self._processor, self._pools = _loaded(name)
            self._model.to("cuda" if torch.cuda.is_available() else "cpu")
            self.width = len(self._features(self._inputs(Image.new("RGB", (64, 64)))))
        except Exception as error:  # each library beneath has its own
            cause = str(error).strip().partition("\n")[0][:200]
            raise ValueError(
                f"Cannot use {name!r} as a backbone ({cause}). Pass the name or the folder of a "
                "Hugging Face vision model with its image processor, such as facebook/dinov2-small."
            ) from error
        self.checksum = _checksum(self._model, self._processor)
        self._known: dict[bytes, np.ndarray] = {}
        self._file: Path | None = None
        self._record = np.dtype(
            [("key", f"V{_KEY_BYTES}"), ("row", "<f4", self.width), ("crc", "<u4")]
        )
        if cache is not None:
            self._file = local_path(cache, "cache") / f"features-{self.checksum:08x}.bin"
            self._read(self._file)

    def __call__(self, picture: Any) -> np.ndarray:
        """The features of an RGB picture from Pillow."""
        inputs = self._inputs(picture)
        content = b"".join(str(x.shape).encode() + x.numpy().tobytes() for x in inputs.values())
        if (key := hashlib.sha256(content).digest()[:_KEY_BYTES]) not in self._known:
            row = self._known[key] = self._features(inputs)
            if self._file:
                self._file.parent.mkdir(parents=True, exist_ok=True)
                with self._file.open("ab") as file:
                    record = key, row, zlib.crc32(key + row.tobytes())
                    file.write(np.array(record, self._record).tobytes())
        return self._known[key]

    def _read(self, path: Path) -> None:
        """A record that a kill cut short, or that is damaged, is computed again."""
        if not path.exists():
            return
        count, torn = divmod(path.stat().st_size, self._record.itemsize)
        if torn:
            os.truncate(path, count * self._record.itemsize)
        for key, row, crc in np.fromfile(path, self._record):
            if zlib.crc32(key.tobytes() + row.tobytes()) == crc:
                self._known[key.tobytes()] = row

    def _inputs(self, picture: Any) -> Any:
        return self._processor(images=picture, return_tensors="pt")

    def _features(self, inputs: Any) -> np.ndarray:
        import torch

        run = getattr(self._model, "get_image_features", self._model)  # of a model like CLIP
        with torch.no_grad():
            found = run(**inputs.to(self._model.device))
        if self._pools and found.get("pooler_output") is not None:
            return found.pooler_output.flatten().cpu().numpy()
        states = found.last_hidden_state[0]
        return (states[0] if states.ndim == 2 else states.mean((1, 2))).cpu().numpy()


def _loaded(name: str) -> tuple[Any, Any, bool]:
    """The model, its processor, and whether the checkpoint has its pooling layer."""
    import torch
    import transformers as hf

    processor = hf.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    model, found = hf.AutoModel.from_pretrained(
        name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
    )
    if lost := sorted(key for key in found["missing_keys"] if not key.startswith("pooler.")):
        raise ValueError(f"its checkpoint lacks {lost[0]}, which would be random")
    if found["missing_keys"]:
        model.pooler = None
    if getattr(model.config, "mask_ratio", 0):  # a masked autoencoder would drop patches at random
        model.config.mask_ratio = 0.0
    return model.eval(), processor, not found["missing_keys"]


def _checksum(model: Any, processor: Any) -> int:
    settings = model.config.to_diff_dict() | processor.to_dict()
    # These tell only which release saved or loaded it.
    kept = {k: x for k, x in settings.items() if not k.endswith(("_version", "processor_type"))}
    found = zlib.crc32(repr(sorted(kept.items())).encode())
    for tensor in model.state_dict().values():
        found = zlib.crc32(tensor.cpu().numpy().tobytes(), found)
    return found
