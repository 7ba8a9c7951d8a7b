# 105 million parameters and 30.7 million tokens, for `moe-fp8 parity` on one GPU. docs/parity.md makes the text.
moe_fp8: blockwise
data: runs/torch.txt

num_layers: 4
hidden_size: 512
num_attention_heads: 8
num_experts: 32
moe_ffn_hidden_size: 512
moe_router_topk: 4

# With long sequences or a high rate, rounding alone moves the step at which the loss drops, and so the final loss.
seq_length: 128
micro_batch_size: 192
micro_batches: 1
steps: 1250
lr: 3e-4
warmup_steps: 100
