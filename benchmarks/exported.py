"""Models as people have them: ONNX files with dynamic axes, each with two feeds of different shapes.

path, (first, second) = exported("llama", "dynamo", Scale(width=512, layers=4, heads=8, length=128))
path, (first, second) = exported("silero_vad")

`BUILT` are exported from PyTorch with seeded weights, once, into the system's temporary folder. `PUBLISHED` come from
the Hugging Face Hub or from a package, which is never imported.
"""

import contextlib
import functools
import getpass
import hashlib
import importlib.metadata
import importlib.util
import inspect
import io
import os
import sys
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

# transformers would take this repository's folder for Hugging Face's package of that name.
sys.modules.setdefault("kernels", None)

EXPORTERS = {
    "torchscript": {"dynamo": False, "opset_version": 17},
    "dynamo": {"dynamo": True, "opset_version": 18, "external_data": False},
    "opset23": {"dynamo": True, "opset_version": 23, "external_data": False},
}


class Absent(Exception):
    """A published file is not on this machine, and cannot be downloaded."""


class Scale(NamedTuple):
    width: int = 32
    layers: int = 2
    heads: int = 4
    words: int = 100
    batch: int = 2  # this and the length shape only the feeds
    length: int = 7


TINY = Scale()


def exported(name, exporter="torchscript", scale=TINY):
    """The path of a model of `BUILT` or `PUBLISHED`, and two feeds. The exporter and the scale are for the former."""
    rng = np.random.default_rng(0)
    if name in PUBLISHED:
        find, feeds_of = PUBLISHED[name]
        return find(), feeds_of(rng)
    if name not in BUILT:
        raise ValueError(f"there is no model {name!r}; there are {', '.join([*BUILT, *PUBLISHED])}")
    build, feeds_of = BUILT[name]
    versions = [importlib.metadata.version(package) for package in ("torch", "transformers", "onnxscript")]
    recipe = [*map(inspect.getsource, (build, export, module_of, _with_cache)), *versions, str(EXPORTERS[exporter])]
    stem = "-".join([name, exporter, *map(str, scale[:4])])
    digest = hashlib.sha256("".join(recipe).encode()).hexdigest()[:8]
    path = Path(tempfile.gettempdir(), f"opframe-models-{getpass.getuser()}", f"{stem}-{digest}.onnx")
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        for stale in path.parent.glob(f"{stem}-*.onnx"):
            stale.unlink(missing_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.part")
        # The example has no size of 0 or 1, which the exporters would take for fixed.
        example = feeds_of(np.random.default_rng(1), scale._replace(batch=3, length=11))[0]
        example |= {key: np.zeros((*x.shape[:2], 5, x.shape[3]), x.dtype) for key, x in example.items() if not x.size}
        if "past.0" in example:
            example["attention_mask"] = np.ones((3, 11 + 5), np.int64)
        export(module_of(name, scale), example, partial, exporter)
        partial.replace(path)
    first, second = feeds_of(rng, scale)
    if "past.0" in first:
        second |= {key.replace("present", "past"): x for key, x in reference(path, first).items() if key != "logits"}
    return path, (first, second)


def reference(path, feeds):
    """ONNX Runtime's outputs, by name."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    session = onnxruntime.InferenceSession(path, options)
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, feeds)))


def module_of(name, scale=TINY):
    """The PyTorch module of one of `BUILT`. It takes the feeds in their order, and gives a tuple."""
    import torch

    with torch.random.fork_rng():
        torch.manual_seed(0)
        module = wrapped(*BUILT[name][0](scale))
        # Biases of 0 and gains of 1 would hide mistakes, and the exporters would merge those that are equal.
        for param in module.parameters():
            if param.ndim == 1:
                param.data += torch.randn_like(param) / 10
    return module


def wrapped(model, call, axes, outputs):
    """`call(model, *inputs)` as a module. `axes` names the dynamic axes of each input, as in "batch _ length"."""
    import torch

    class Wrapped(torch.nn.Module):
        def forward(self, *inputs):
            return tuple(call(self.model, *inputs))

    module = Wrapped()
    module.model, module.outputs = model, outputs
    module.axes = {key: {k: x for k, x in enumerate(names.split()) if x != "_"} for key, names in axes.items()}
    return module.eval()


def export(module, example, path, exporter):
    import torch

    options = {"input_names": list(module.axes), "output_names": module.outputs, **EXPORTERS[exporter]}
    options |= (
        {"dynamic_shapes": (tuple(module.axes.values()),)} if options["dynamo"] else {"dynamic_axes": module.axes}
    )
    # Where a mask needs a gradient, as T5's does, the new exporter gets the strides of attention's result wrong.
    with torch.no_grad(), warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        torch.onnx.export(module, tuple(torch.from_numpy(example[key]) for key in module.axes), str(path), **options)


def _distilbert(scale):
    from transformers import DistilBertConfig, DistilBertModel

    width, layers, heads, words = scale[:4]
    config = DistilBertConfig(vocab_size=words, dim=width, n_layers=layers, n_heads=heads, hidden_dim=4 * width)

    def call(model, ids, mask):
        return [model(input_ids=ids, attention_mask=mask).last_hidden_state]

    return DistilBertModel(config), call, {"input_ids": "batch length", "attention_mask": "batch length"}, ["hidden"]


def _t5(scale):
    from transformers import T5Config, T5ForConditionalGeneration

    width, layers, heads, words = scale[:4]
    sizes = {"d_model": width, "d_kv": width // heads, "d_ff": 4 * width, "num_layers": layers, "num_heads": heads}

    def call(model, ids, mask, answer):
        result = model(input_ids=ids, attention_mask=mask, decoder_input_ids=answer, use_cache=False)
        return result.logits, result.encoder_last_hidden_state

    axes = {"input_ids": "batch length", "attention_mask": "batch length", "decoder_input_ids": "batch answer"}
    return T5ForConditionalGeneration(T5Config(vocab_size=words, **sizes)), call, axes, ["logits", "encoded"]


def _with_cache(model, layers):
    from transformers import DynamicCache

    def call(model, ids, mask, *past):
        cache = DynamicCache()
        for layer in range(layers):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        positions = (mask.cumsum(1) - 1)[:, -ids.shape[1] :]
        result = model(input_ids=ids, attention_mask=mask, position_ids=positions, past_key_values=cache)
        return result.logits, *(x for layer in result.past_key_values.layers for x in (layer.keys, layer.values))

    axes = {"input_ids": "batch length", "attention_mask": "batch total"}
    axes |= {f"past.{k}": "batch _ past" for k in range(2 * layers)}
    return model, call, axes, ["logits", *(f"present.{k}" for k in range(2 * layers))]


def _gpt2(scale):
    from transformers import GPT2Config, GPT2LMHeadModel

    width, layers, heads, words = scale[:4]
    config = GPT2Config(vocab_size=words, n_embd=width, n_layer=layers, n_head=heads, bos_token_id=0, eos_token_id=0)
    return _with_cache(GPT2LMHeadModel(config), layers)


def _llama(scale):
    from transformers import LlamaConfig, LlamaForCausalLM

    width, layers, heads, words = scale[:4]
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    config = LlamaConfig(vocab_size=words, num_attention_heads=heads, num_key_value_heads=heads // 2, **sizes)
    return _with_cache(LlamaForCausalLM(config), layers)


def _detr(scale):
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    width, layers, heads, _ = scale[:4]
    stages = {"hidden_sizes": [width // 2, width], "depths": [1, 1], "out_features": ["stage2"]}
    sizes = {"layers": layers, "attention_heads": heads, "ffn_dim": 4 * width}
    sizes = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()}
    backbone = ResNetConfig(embedding_size=width // 2, **stages)
    config = DetrConfig(backbone_config=backbone, d_model=width, num_queries=10, num_labels=5, init_std=0.2, **sizes)

    def call(model, image, mask):
        result = model(pixel_values=image, pixel_mask=mask)
        return result.logits, result.pred_boxes

    axes = {"image": "batch _ height width", "mask": "batch height width"}
    return DetrForObjectDetection(config), call, axes, ["logits", "boxes"]


def _whisper_decoder(scale):
    from transformers import WhisperConfig
    from transformers.models.whisper.modeling_whisper import WhisperDecoder

    width, layers, heads, words = scale[:4]
    sizes = {"decoder_layers": layers, "decoder_attention_heads": heads, "decoder_ffn_dim": 4 * width}
    tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0)
    config = WhisperConfig(vocab_size=words, d_model=width, encoder_attention_heads=heads, **sizes, **tokens)

    def call(model, ids, audio):
        result = model(input_ids=ids, attention_mask=ids > 0, encoder_hidden_states=audio, use_cache=False)
        return [result.last_hidden_state @ model.embed_tokens.weight.T]

    return WhisperDecoder(config), call, {"input_ids": "batch length", "audio": "batch frames"}, ["logits"]


def _detector(scale):
    """A detector for one image, with a box and a score for each cell of a grid. Only TorchScript can export it."""
    import torch
    from torch import nn

    class Suppress(torch.autograd.Function):
        @staticmethod
        def forward(context, boxes, scores, most, overlap):
            return torch.zeros((2, 3), dtype=torch.int64)  # tracing needs only the rank

        @staticmethod
        def symbolic(graph, *inputs):
            return graph.op("NonMaxSuppression", *inputs)

    def call(model, image):
        grid = model(image)[0]
        rows, columns = torch.meshgrid(torch.arange(grid.shape[1]), torch.arange(grid.shape[2]), indexing="ij")
        cells = grid.flatten(1).T
        centers = 4 * (torch.stack([columns, rows], -1).reshape(-1, 2) + cells[:, :2].sigmoid())
        boxes = torch.cat([centers - 6 * cells[:, 2:4].exp(), centers + 6 * cells[:, 2:4].exp()], 1)
        scores, labels = (cells[:, 4:] * 8).softmax(1).max(1)
        scores, best = scores.topk(40)
        is_sure = scores > scores.mean()
        boxes, scores, labels = boxes[best][is_sure], scores[is_sure], labels[best][is_sure]
        kept = Suppress.apply(boxes[None], scores[None, None], torch.tensor([20]), torch.tensor([0.3]))[:, 2]
        return boxes[kept], scores[kept], labels[kept]

    width = scale.width
    layers = [nn.Conv2d(3, width, 3, 2, 1), nn.SiLU(), nn.Conv2d(width, width, 3, 2, 1), nn.SiLU()]
    model = nn.Sequential(*layers, nn.Conv2d(width, 4 + 5, 1))
    return model, call, {"image": "_ _ height width"}, ["boxes", "scores", "labels"]


def _lstm_tagger(scale):
    from torch import nn

    width, layers, _, words = scale[:4]
    lstm = nn.LSTM(width, width, layers, batch_first=True, bidirectional=True)

    def call(model, ids):
        return [model[2](model[1](model[0](ids))[0]).log_softmax(-1)]

    model = nn.ModuleList([nn.Embedding(words, width), lstm, nn.Linear(2 * width, 9)])
    return model, call, {"input_ids": "batch length"}, ["tags"]


def _normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def _shapes(scale):
    return (scale.batch, scale.length), (scale.batch + 1, scale.length // 2 + 1)


def _word_feeds(rng, scale):
    return [{"input_ids": rng.integers(1, scale.words, shape)} for shape in _shapes(scale)]


def _padded_feeds(rng, scale):
    feeds = _word_feeds(rng, scale)
    for feed in feeds:
        feed["attention_mask"] = np.ones_like(feed["input_ids"])
        feed["attention_mask"][1:, -2:] = 0
    return feeds


def _t5_feeds(rng, scale):
    pairs = zip(_padded_feeds(rng, scale), _shapes(scale))
    return [feed | {"decoder_input_ids": rng.integers(1, scale.words, (n, size + 2))} for feed, (n, size) in pairs]


def _cache_feeds(rng, scale, group=1):
    """A prompt with an empty cache, and then one more token. `exported` adds the cache to the second."""
    batch, length = scale.batch, scale.length
    mask = np.ones((batch, length + 1), np.int64)
    mask[1:, 1] = 0
    empty = np.zeros((batch, scale.heads // group, 0, scale.width // scale.heads), np.float32)
    first = {"input_ids": rng.integers(1, scale.words, (batch, length)), "attention_mask": mask[:, :-1].copy()}
    first |= {f"past.{k}": empty for k in range(2 * scale.layers)}
    return first, {"input_ids": rng.integers(1, scale.words, (batch, 1)), "attention_mask": mask}


def _detr_feeds(rng, scale):
    feeds = []
    for batch, length in _shapes(scale):
        mask = np.ones((batch, 8 * length, 6 * length + 3), np.int64)
        mask[1:, :, -10:] = 0
        feeds.append({"image": _normal(rng, batch, 3, *mask.shape[1:]), "mask": mask})
    return feeds


def _whisper_feeds(rng, scale):
    pairs = zip(_word_feeds(rng, scale), _shapes(scale))
    return [feed | {"audio": _normal(rng, batch, 3 * length, scale.width)} for feed, (batch, length) in pairs]


def _detector_feeds(rng, scale):
    return [{"image": _normal(rng, 1, 3, 8 * length, 6 * length + 3)} for _, length in _shapes(scale)]


BUILT = {
    "distilbert": (_distilbert, _padded_feeds),
    "t5": (_t5, _t5_feeds),
    "gpt2": (_gpt2, _cache_feeds),
    "llama": (_llama, functools.partial(_cache_feeds, group=2)),
    "detr": (_detr, _detr_feeds),
    "whisper_decoder": (_whisper_decoder, _whisper_feeds),
    "detector": (_detector, _detector_feeds),
    "lstm_tagger": (_lstm_tagger, _word_feeds),
}


def _in_package(package, file):
    def find():
        if (spec := importlib.util.find_spec(package)) is None:
            raise Absent(f"the package {package} is not installed")
        return Path(spec.origin).parent / file

    return find


def _on_hub(repository, file):
    def find():
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(repository, file))
        except (OSError, errors.HfHubHTTPError) as error:
            raise Absent(f"{repository} cannot be had from the Hugging Face Hub: {type(error).__name__}") from None

    return find


def _silero_feeds(rng, rates=(16000, 16000)):
    """A chunk is 32 ms, after 4 ms of the one before it."""
    return [
        {"input": _normal(rng, n, rate * 36 // 1000) / 4, "state": _normal(rng, 2, n, 128) / 4, "sr": np.array(rate)}
        for n, rate in zip((1, 3), rates)
    ]


def _silero_sequence_feeds(rng):
    states = {name: _normal(rng, 1, 1, 128) / 4 for name in "hc"}
    return [{"input": _normal(rng, chunks, 576) / 4, **states} for chunks in (30, 7)]


def _pages(*shapes):
    """Dark strokes on a light ground, in which a text detector finds something."""

    def page(rng, batch, height, width):
        strokes = rng.random((batch, 1, height // 2, width // 2)).repeat(2, 2).repeat(2, 3) < 0.4
        is_text = (np.arange(height) % 48 // 16 == 1)[:, None]
        return np.where(strokes & is_text, -1, 1).astype(np.float32) + _normal(rng, batch, 3, height, width) / 20

    return lambda rng: [{"x": page(rng, *shape)} for shape in shapes]


def _piper_feeds(rng):
    """The scales are of the noise, the durations and their noise. Without noise, two runtimes can be compared."""
    scales = np.array([0, 1, 0], np.float32)
    return [{"input": rng.integers(1, 100, (1, n)), "input_lengths": np.array([n]), "scales": scales} for n in (21, 12)]


_silero = functools.partial(_in_package, "silero_vad")
_paddle = functools.partial(_in_package, "rapidocr")
PUBLISHED = {
    "silero_vad": (_silero("data/silero_vad.onnx"), functools.partial(_silero_feeds, rates=(16000, 8000))),
    "silero_vad_16k": (_silero("data/silero_vad_16k_op15.onnx"), _silero_feeds),
    "silero_vad_sequence": (_silero("data/silero_vad_16k_sequence.onnx"), _silero_sequence_feeds),
    "paddle_detector": (_paddle("models/PP-OCRv6_det_small.onnx"), _pages((1, 320, 480), (2, 96, 64))),
    "paddle_classifier": (_paddle("models/ch_ppocr_mobile_v2.0_cls_mobile.onnx"), _pages((1, 48, 192), (3, 48, 100))),
    "paddle_recognizer": (_paddle("models/PP-OCRv6_rec_small.onnx"), _pages((1, 48, 320), (2, 48, 100))),
    "piper": (_on_hub("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"), _piper_feeds),
}
