"""Matrix products: their inner loops, the layout of their weights, and the kernels around those."""
