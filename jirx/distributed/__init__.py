"""Meshes and placements, in Paddle's vocabulary."""
