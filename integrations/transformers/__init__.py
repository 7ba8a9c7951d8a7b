"""Importing this gives Hugging Face transformers `experts_implementation="moe_fp8"`."""

from .plugin import install

install()
