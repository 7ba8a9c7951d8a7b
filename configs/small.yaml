# 220 million parameters, for one GPU. Add moe_fp8=off to train the same job on Megatron's own BF16 experts.
moe_fp8: blockwise

num_layers: 4
hidden_size: 1024
num_attention_heads: 8
num_experts: 16
moe_ffn_hidden_size: 1024
moe_router_topk: 4

seq_length: 128
micro_batch_size: 64
micro_batches: 2
steps: 300
lr: 2e-4
warmup_steps: 50
