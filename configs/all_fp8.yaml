# small.yaml with everything in FP8. On a GPU it needs moe-fp8[attention].
moe_fp8: blockwise
moe_fp8_dense: true
moe_fp8_attention: true
moe_fp8_dispatch: true  # Tokens travel only with an expert_model_parallel_size above 1.
fine_grained_activation_offloading: true
offload_modules: [expert_fc1]  # The experts' input, which they save in FP8.

num_layers: 4
hidden_size: 1024
num_attention_heads: 8  # On Hopper, FP8 attention needs heads of 128.
num_experts: 16
moe_ffn_hidden_size: 1024
moe_router_topk: 4

seq_length: 128
micro_batch_size: 64
micro_batches: 2
steps: 300
lr: 2e-4
warmup_steps: 50
