# small.yaml, with what the experts save for backward held in host memory. To move whole layers instead, add
# fine_grained_activation_offloading=false cpu_offloading=true cpu_offloading_num_layers=2
moe_fp8: blockwise
fine_grained_activation_offloading: true
offload_modules: [expert_fc1, moe_act]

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
