"""The notebook runs from top to bottom, and again without a restart."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
from declaring import forgetting_new_ops

NOTEBOOK = Path(__file__).parents[1] / "examples" / "rule_to_model.ipynb"


def test_the_notebook_trains_a_model_that_runs_elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cells = json.loads(NOTEBOOK.read_text(encoding="utf-8"))["cells"]
    sources, scope = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"], {}
    with forgetting_new_ops():
        for source in [*sources, *(source for source in sources if "of.check" not in source)]:
            exec(source, scope)
    assert scope["accuracy"] > 0.95
    (logits,) = onnxruntime.InferenceSession("bags.onnx").run(None, {"bags": scope["unseen"]["bags"]})
    np.testing.assert_array_equal(logits.argmax(1), scope["guesses"])
