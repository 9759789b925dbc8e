"""Models in QDQ form and in 4 bits, as ONNX Runtime's quantizers write them, for tests and benchmarks."""

import runpy
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.feeds = iter(feeds)

    def get_next(self):
        return next(self.feeds, None)


def quantize(model, path, feeds, activations="uint8", per_channel=True, reduce_range=False, **extra_options):
    """Write the quantized form of a `ModelProto` to `path`, calibrated on a list of feeds."""
    if model.opset_import[0].version < 13:  # the first with a scale for each channel
        model = onnx.version_converter.convert_version(model, 13)
    quantization.quantize_static(
        model,
        path,
        _Calibration(feeds),
        per_channel=per_channel,
        reduce_range=reduce_range,
        activation_type={"uint8": quantization.QuantType.QUInt8, "int8": quantization.QuantType.QInt8}[activations],
        extra_options=extra_options,
    )
    return path


def in_four_bits(path, accuracy_level=4):
    """The file beside `path` with MatMulNBits for its products. At level 4 ONNX Runtime is fastest, in int8."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    narrow = path.with_stem(f"{path.stem}-4bit-level{accuracy_level}")
    if not narrow.exists():
        quantizer = MatMulNBitsQuantizer(
            onnx.load(path), block_size=32, is_symmetric=True, accuracy_level=accuracy_level
        )
        quantizer.process()
        onnx.save(quantizer.model.model, partial := narrow.with_suffix(".part"), format="protobuf")
        partial.replace(narrow)
    return narrow


def session(model, threads=1, exact=False):
    """Without VNNI, ONNX Runtime's products of uint8 and int8 saturate, unless it is asked to be `exact`."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_session_config_entry("session.x64quantprecision", str(int(exact)))
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def photographs():
    """scikit-learn's two, each as a batch of one for a net that was trained on ImageNet."""
    from sklearn.datasets import load_sample_images

    prepared = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "resnet18.py"))["prepared"]
    return [np.ascontiguousarray(prepared(photo)[None]) for photo in load_sample_images().images]
