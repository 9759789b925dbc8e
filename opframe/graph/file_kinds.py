"""The kinds of model file, on which saving and loading must agree."""

from pathlib import Path

ONNX_EXTENSION = ".onnx"
CAFFE2_EXTENSIONS = (".pb", ".pbtxt", ".prototxt")
FOREIGN_EXTENSIONS = (ONNX_EXTENSION, *CAFFE2_EXTENSIONS)


def is_safetensors(file: Path) -> bool:
    """Such a file opens with the length of its JSON header, in 8 bytes, and then with that header."""
    try:
        with file.open("rb") as opened:
            start = opened.read(10)
    except OSError:  # the reader that the extension picks will say why
        return False
    return start[8:] == b'{"' and int.from_bytes(start[:8], "little") < file.stat().st_size
