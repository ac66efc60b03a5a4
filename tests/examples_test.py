"""Runs the scripts in examples/ as a user would."""

import os
import subprocess
import sys
from pathlib import Path

import paddle
from absl.testing import absltest
from paddle import nn

from tests.reference import PaddleTestCase, export_layer

ROOT = Path(__file__).parents[1]


class ExamplesTest(PaddleTestCase):
    def test_paddle_reads_what_a_fine_tuned_recognizer_has_learned(self):
        class Recognizer(nn.Layer):
            def __init__(self):
                super().__init__()
                self.columns = nn.Sequential(nn.AvgPool2D(4), nn.Conv2D(3, 32, (12, 4), (1, 2)), nn.Tanh())
                self.classes = nn.Linear(32, 6)

            def forward(self, x):
                return nn.functional.softmax(self.classes(self.columns(x).squeeze(2).transpose([0, 2, 1])))

        paddle.seed(0)
        layer, folder = Recognizer(), self.folder()
        layer.eval()
        export_layer(layer, [(None, 3, 48, None)], folder)
        (folder / "ppocr_keys.txt").write_text("J\na\nx\n4\n")
        command = [sys.executable, ROOT / "examples/finetune_ocr.py", folder, "--lines=Jax,x4", "--steps=600"]
        command += ["--learning_rate=0.003", f"--output={folder}/tuned/model"]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        printed = subprocess.run(command, check=True, capture_output=True, text=True, env=environment).stdout
        self.assertNotIn("before:       ['Jax', 'x4']", printed)
        self.assertIn("Paddle reads: ['Jax', 'x4']", printed)


if __name__ == "__main__":
    absltest.main()
