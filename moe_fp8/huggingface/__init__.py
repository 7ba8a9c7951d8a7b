"""Weights to and from the block-FP8 safetensors that DeepSeek-V3 and Qwen3-FP8 are published in."""
