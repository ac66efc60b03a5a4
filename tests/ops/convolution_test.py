import jax
import numpy as np
import paddle
from absl.testing import absltest, parameterized
from jax.test_util import check_grads
from paddle.nn import functional

import jirx
from jirx import ops
from tests.reference import PaddleTestCase


class ConvolutionTest(PaddleTestCase):
    def draw(self, rank, channels, layout):
        sizes = self.rng.integers(6, 10, rank).tolist()
        return self.normal(2, channels, *sizes) if layout[1] == "C" else self.normal(2, *sizes, channels)

    def settings(self, rank):
        explicit = self.rng.integers(0, 3, rank * self.rng.integers(1, 3)).tolist()
        padding = (explicit, explicit, "SAME", "VALID")[self.rng.integers(4)]
        stride, dilation = (self.rng.integers(1, 3, rank).tolist() for _ in range(2))
        return {"padding": padding, "stride": stride, "dilation": dilation}

    @parameterized.product(groups=(1, 2, 4), layout=("NCHW", "NHWC"), draw=(0, 1))
    def test_conv2d(self, groups, layout, draw):
        window, settings = self.rng.integers(1, 4, 2).tolist(), self.settings(2)
        x, w = self.draw(2, 4, layout), self.normal(4 + 4 * draw, 4 // groups, *window)
        self.check(
            "depthwise_conv2d" if groups == 4 else "conv2d",
            lambda x, w: functional.conv2d(x, w, groups=groups, data_format=layout, **settings),
            *(x, w),
        )

    @parameterized.parameters(1, 2)
    def test_pointwise(self, stride):
        x, w = self.normal(2, 3, 5, 4), self.normal(6, 3, 1, 1)
        self.check("conv2d", lambda x, w: functional.conv2d(x, w, stride=stride), x, w)

    @parameterized.parameters((1, "NCDHW"), (2, "NDHWC"), (4, "NCDHW"))
    def test_conv3d(self, groups, layout):
        x, w, settings = self.draw(3, 4, layout), self.normal(4, 4 // groups, 2, 1, 3), self.settings(3)
        self.check(
            "conv3d",
            lambda x, w: functional.conv3d(x, w, groups=groups, data_format=layout, **settings),
            x,
            w,
        )

    @parameterized.product(groups=(1, 2, 4), layout=("NCHW", "NHWC"))
    def test_conv2d_transpose(self, groups, layout):
        x, w, settings = self.draw(2, 4, layout), self.normal(4, 4 // groups, 3, 2), self.settings(2)
        self.check(
            "depthwise_conv2d_transpose" if groups == 4 else "conv2d_transpose",
            lambda x, w: functional.conv2d_transpose(x, w, groups=groups, data_format=layout, **settings),
            *(x, w),
        )

    @parameterized.parameters(
        {"stride": (2, 3)},
        {"stride": 3, "output_padding": (2, 1), "padding": 1},
        {"stride": 2, "output_size": (9, 11)},
    )
    def test_sizes_of_a_transposed_convolution(self, **settings):
        x, w = self.normal(2, 3, 4, 5), self.normal(3, 2, 2, 3)
        self.check("conv2d_transpose", lambda x, w: functional.conv2d_transpose(x, w, **settings), x, w)

    @parameterized.parameters({"stride": 2}, {"stride": (1, 2, 1), "padding": 1, "groups": 2})
    def test_conv3d_transpose(self, **settings):
        x, w = self.normal(1, 4, 3, 4, 3), self.normal(4, 3, 2, 2, 2)
        self.check("conv3d_transpose", lambda x, w: functional.conv3d_transpose(x, w, **settings), x, w)

    @parameterized.parameters(
        ((1, 3, 190, 181), (16, 3, 3, 3), {"stride": 2, "padding": [1, 0, 1, 1]}),
        ((1, 1, 181, 190), (8, 1, 5, 2), {"dilation": 2}),
        ((2, 48, 25, 22), (32, 48, 3, 3), {"padding": [1, 0, 2, 1]}),
    )
    def test_narrow_convolutions(self, image, filter, settings):
        x, w = self.normal(*image), self.normal(*filter)
        model = self.check("conv2d", lambda x, w: functional.conv2d(x, w, **settings), x, w)
        self.assertNotIn("stablehlo.convolution", jax.jit(model).lower(x, w).as_text())

    def test_many_narrow_groups(self):
        x, w = self.draw(2, 20, "NCHW"), self.normal(30, 2, 3, 2)
        settings = {"dilation": (2, 1), "stride": 2, "padding": [1, 0, 2, 1]}
        model = self.check("conv2d", lambda x, w: functional.conv2d(x, w, groups=10, **settings), x, w)
        self.assertNotIn("stablehlo.convolution", jax.jit(model).lower(x, w).as_text())

    def test_depthwise_has_second_derivatives_in_both_modes(self):
        def convolve(x, w):
            return ops.depthwise_conv2d(x, w, strides=(2, 1), paddings=(1, 0), groups=2)

        with jax.enable_x64(True):
            inputs = self.normal(1, 2, 4, 3, dtype="float64"), self.normal(2, 1, 2, 2, dtype="float64")
            check_grads(convolve, inputs, order=2)

    def test_channels_last_kernel(self):
        x, w = self.normal(1, 5, 5, 2), self.normal(3, 2, 2, 2)
        actual = ops.conv_channels_last(x, w.transpose(2, 3, 1, 0), (1, 1), (0, 0), "VALID", (1, 1), 1)
        self.assert_close(
            actual, functional.conv2d(paddle.to_tensor(x), paddle.to_tensor(w), data_format="NHWC")
        )

    def test_bad_shapes_are_named(self):
        with self.assertRaisesRegex(jirx.InputError, "does not fit 3 channels"):
            ops.conv2d(np.ones((1, 3, 4, 4), "f"), np.ones((1, 2, 3, 3), "f"))
        with self.assertRaisesRegex(jirx.InputError, r"window of \[5, 5\]"):
            ops.conv2d(np.ones((1, 2, 4, 4), "f"), np.ones((1, 2, 5, 5), "f"))


if __name__ == "__main__":
    absltest.main()
