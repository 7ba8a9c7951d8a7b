# Small enough for a laptop's CPU. `moe-fp8 train` runs this job when it is given none.
moe_fp8: blockwise

num_layers: 2
hidden_size: 128
num_attention_heads: 4
num_experts: 4
moe_ffn_hidden_size: 128
moe_router_topk: 2

seq_length: 128
micro_batch_size: 4
micro_batches: 2
steps: 100
lr: 3e-3
warmup_steps: 10
