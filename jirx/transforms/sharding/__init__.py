"""Spreads a program over a mesh: a plan says where its values lie, and constraints tell XLA."""
