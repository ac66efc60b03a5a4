"""Damages valid files at random: each must load, or be refused with an error of jirx's own.

`JIRX_FUZZ_ROUNDS=20000 JIRX_FUZZ_SEED=1 pytest tests/formats/fuzz_test.py` searches for longer.
"""

import contextlib
import copy
import json
import os
import random

import safetensors.numpy
from absl.testing import absltest, parameterized

import jirx
from jirx.formats import proto
from jirx.transforms.drawing import to_dot
from tests import legacy_programs
from tests.formats import samples

ROUNDS, SEED = int(os.environ.get("JIRX_FUZZ_ROUNDS", 150)), int(os.environ.get("JIRX_FUZZ_SEED", 0))
ODD_VALUES = [
    None,
    True,
    -1,
    0,
    7,
    2**63,
    -(2**70),
    1.5,
    float("nan"),
    "",
    "\x1b",
    "\ud800",
    [],
    [[]],
    {},
    {"#": "NULL"},
]


def damage_bytes(content, rng):
    content = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        at, source = rng.randrange(len(content) + 1), rng.randrange(len(content) + 1)
        patch = rng.choice([rng.randbytes(1), b"\xff" * 4, bytes(4), b"", content[source : source + 12]])
        content[at : at + rng.choice([0, len(patch), len(patch), len(patch), 5, len(content)])] = patch
    return bytes(content)


def damage_json(content, rng):
    """Changes the structure and keeps the syntax, so that the reader gets further."""
    document = json.loads(content)
    places = [([document], 0)]
    for owner, key in places:
        if isinstance(item := owner[key], dict | list):
            places += [(item, inner) for inner in (item if isinstance(item, dict) else range(len(item)))]
    owner, key = rng.choice(places[1:])
    if rng.random() < 0.2:
        del owner[key]
    else:
        twins = [other[inner] for other, inner in places if inner == key]
        owner[key] = copy.deepcopy(rng.choice(rng.choice([ODD_VALUES, twins])))
    return json.dumps(document).encode()


def damage_proto(content, rng):
    desc = proto.ProgramDesc.FromString(content)
    messages, places = [desc], []
    for message in messages:
        for field, value in message.ListFields():
            places.append((message, field, value))
            if field.message_type:
                messages += value if hasattr(value, "add") else [value]
    message, field, value = rng.choice(places)
    twin = rng.choice([other for _, same, other in places if same == field])
    if isinstance(value, int | str | bytes | float):
        setattr(message, field.name, rng.choice([twin, -1, 1, 13, 99]) if type(value) is int else twin)
    elif hasattr(value, "extend") and rng.random() < 0.7:
        del value[rng.randrange(len(value))]
        value.extend(list(twin)[: rng.randrange(3)])
    else:
        message.ClearField(field.name)
    return desc.SerializeToString()


def _pir_with_regions():
    def function(x, n):
        def body(i, x):
            return i + 1, jirx.ops.cond(i > 1, lambda: jirx.ops.concat([x, x])[:3], lambda: x * 2)

        return jirx.ops.while_loop(lambda i, x: i < n, body, [n * 0, x])[1]

    return samples.pir_of(function, x=jirx.TensorType((3,)), n=jirx.TensorType((), "int32"))


def _legacy_with_regions():
    desc = samples.legacy_desc()
    block, body = desc.blocks[0], desc.blocks.add(index=1, parent=0)
    again = legacy_programs.add_feed(block, "again", (1,), "bool")
    legacy_programs.add_op(body, "scale", {"X": "total"}, {"Out": "total"}, {"scale": 2.0})
    legacy_programs.add_op(body, "logical_not", {"X": again}, {"Out": again})
    inputs = {"Condition": again, "X": ["total"]}
    legacy_programs.add_op(block, "while", inputs, {"Out": ["total", again]}, {"sub_block": ("block", 1)})
    legacy_programs.add_fetch(block, "total")
    return desc.SerializeToString()


PIR = {"m.json": samples.pir_program(), "m.pdiparams": samples.records()}
LEGACY = {
    "m.pdmodel": _legacy_with_regions(),
    "m.pdiparams": samples.records(),
    "m.pdiparams.info": samples.info(),
}


class FuzzTest(samples.FilesTestCase):
    @parameterized.named_parameters(
        ("json_bytes", PIR, "m.json", damage_bytes),
        ("json", PIR, "m.json", damage_json),
        ("json_regions", {"m.json": _pir_with_regions()}, "m.json", damage_json),
        ("proto_bytes", LEGACY, "m.pdmodel", damage_bytes),
        ("proto", LEGACY, "m.pdmodel", damage_proto),
        ("records", PIR, "m.pdiparams", damage_bytes),
        ("info", LEGACY, "m.pdiparams.info", damage_bytes),
        ("pickle_2", {**PIR, "m.pdparams": samples.state_dict(2)}, "m.pdparams", damage_bytes),
        ("pickle_4", {**PIR, "m.pdparams": samples.state_dict(4)}, "m.pdparams", damage_bytes),
        (
            "safetensors",
            {**PIR, "m.safetensors": safetensors.numpy.save(samples.WEIGHTS)},
            "m.safetensors",
            damage_bytes,
        ),
        ("tar", {"m.tar": samples.tar(PIR).rstrip(b"\0") + bytes(1024)}, "m.tar", damage_bytes),
        ("tar_gz", {"m.tar": samples.tar(PIR, "w:gz")}, "m.tar", damage_bytes),
    )
    def test_damaged(self, files, name, damage):
        path, rng, refused = self.write(files) / name, random.Random(SEED), 0
        jirx.load(path)
        for _ in range(ROUNDS):
            path.write_bytes(damage(files[name], rng))
            try:
                with contextlib.suppress(jirx.UnsupportedOpError):
                    model = jirx.load(path)
                    self.assertNotEmpty((repr(model) + str(model.program) + to_dot(model.program)).encode())
            except jirx.FormatError as error:
                self.assertIn(str(path.parent), str(error))
                refused += 1
        self.assertGreater(refused, ROUNDS // 10)


if __name__ == "__main__":
    absltest.main()
