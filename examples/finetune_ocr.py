"""Fine-tunes an exported PP-OCR text recognizer with CTC, and saves it for Paddle.

    python examples/finetune_ocr.py MODEL_FOLDER --characters ppocr_keys.txt --output tuned/inference

The lines are drawn in mirror image, which the published models misread. A few steps teach the model these
lines: to teach it mirror writing in general, or your own labels, give it far more of them. Drawing needs
Pillow. If Paddle is installed, it reads the lines again from the saved files.
"""

import importlib.util
import itertools
from pathlib import Path

import numpy as np
import optax
from absl import app, flags
from flax import nnx
from PIL import Image, ImageDraw, ImageFont, ImageOps

import jirx

CHARACTERS = flags.DEFINE_string("characters", None, "The model's dictionary. Default: its ppocr_keys.txt.")
OUTPUT = flags.DEFINE_string("output", "tuned/inference", "The prefix of the files to write.")
LINES = flags.DEFINE_list("lines", ["Jax42", "Paddle", "R2D7", "fresh"], "The texts to draw.")
STEPS = flags.DEFINE_integer("steps", 100, "The most steps to take.", lower_bound=1)
LEARNING_RATE = flags.DEFINE_float("learning_rate", 2e-4, "Adam's learning rate.")

HEIGHT = 48
GOOD_LOSS = 0.1


def draw(lines):
    """Returns mirrored lines of text as PP-OCR takes them: NCHW, from -1 to 1."""
    font = ImageFont.load_default(32)
    width = 16 + 8 * int(max(map(font.getlength, lines)) / 8 + 1)
    images = []
    for line in lines:
        image = Image.new("RGB", (width, HEIGHT), "white")
        ImageDraw.Draw(image).text((width / 2, HEIGHT / 2), line, "black", font, anchor="mm")
        images.append(np.asarray(ImageOps.mirror(image), np.float32))
    return np.stack(images).transpose(0, 3, 1, 2) / 127.5 - 1


def encode(lines, alphabet):
    """Returns the class of each character, with zeros after the end of a line."""
    labels = np.zeros((len(lines), max(map(len, lines))), np.int32)
    for row, line in zip(labels, lines, strict=True):
        row[: len(line)] = [alphabet.index(character) for character in line]
    return labels


def decode(scores, alphabet):
    """Takes the best class at each position, and merges repeats. The blank is the empty string."""
    return ["".join(alphabet[i] for i, _ in itertools.groupby(row)) for row in np.asarray(scores).argmax(-1)]


@nnx.jit
def train_step(module, optimizer, images, labels):
    def loss_of(module):
        logits = module(images)
        return optax.ctc_loss(logits, np.zeros(logits.shape[:2], np.float32), labels, labels == 0).mean()

    loss, gradients = nnx.value_and_grad(loss_of)(module)
    optimizer.update(module, gradients)
    return loss


def run_in_paddle(prefix, images):
    import paddle

    program = next(path for suffix in (".json", ".pdmodel") if (path := Path(prefix + suffix)).exists())
    config = paddle.inference.Config(str(program), prefix + ".pdiparams")
    config.disable_glog_info()
    config.disable_mkldnn()
    return paddle.inference.create_predictor(config).run([paddle.to_tensor(images)])[0].numpy()


def main(argv):
    if len(argv) != 2:
        raise app.UsageError("give one model folder")
    dictionary = Path(CHARACTERS.value or Path(argv[1]) / "ppocr_keys.txt")
    if not dictionary.is_file():
        raise app.UsageError(f"there is no {dictionary}: name the model's dictionary with --characters")
    alphabet = ["", *dictionary.read_text(encoding="utf-8").splitlines(), " "]
    images, labels = draw(LINES.value), encode(LINES.value, alphabet)

    model = jirx.load(argv[1])
    print("drawn:       ", LINES.value)
    print("before:      ", decode(model(images), alphabet))

    # A batch this small would spoil the statistics of batch norm.
    logits = model.transform(jirx.transforms.remove_final_softmax)
    module = jirx.nnx.Module(logits, rngs=nnx.Rngs(0), freeze_statistics=True)
    module.train()
    optimizer = nnx.Optimizer(module, optax.adam(LEARNING_RATE.value), wrt=nnx.Param)
    for step in range(1, STEPS.value + 1):
        loss = train_step(module, optimizer, images, labels)
        print(f"step {step}: loss {loss:.3f}")
        if loss < GOOD_LOSS:
            break

    tuned = module.to_model(model)
    tuned.save(OUTPUT.value)
    print("after:       ", decode(tuned(images), alphabet))
    if importlib.util.find_spec("paddle"):
        print("Paddle reads:", decode(run_in_paddle(OUTPUT.value, images), alphabet))


if __name__ == "__main__":
    app.run(main)
