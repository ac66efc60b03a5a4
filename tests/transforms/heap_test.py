import platform
from unittest import mock

import jax
import numpy as np
from absl.testing import absltest

import jirx
from jirx.transforms import heap


@absltest.skipUnless(platform.libc_ver()[0] == "glibc", "only glibc keeps what XLA has freed")
class HeapTest(absltest.TestCase):
    def test_only_a_long_compilation_is_followed_by_a_trim(self):
        model, x = jirx.build(jirx.ops.relu, x=jirx.TensorType((None,))), np.ones(5, "float32")
        model(x)
        library = self.enter_context(mock.patch.object(heap.ctypes, "CDLL", wraps=heap.ctypes.CDLL))
        for shortest, trims in ((1000, 0), (0, 1)):
            with mock.patch.object(heap, "_SHORTEST_SECONDS", shortest):
                jax.jit(lambda x, shortest=shortest: model(x) + shortest)(x)
            self.assertEqual(library.call_count, trims)


if __name__ == "__main__":
    absltest.main()
