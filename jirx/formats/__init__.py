"""Paddle's files: PIR JSON, legacy ProgramDesc, and weights."""

from jirx.formats import pir_control_flow, pir_distributed, pir_renamed  # noqa: F401  (they register their readers)
