format: 5
budget_bytes: 235583125  # 235.6 MB

# Predictions for the plan as it was written. Any edit voids them; to price it
# again, run `python -m planner check model.py plan.yaml`.
predicted:
  peak_bytes: 235583125  # 235.6 MB
  baseline_peak_bytes: 734189484  # 734.2 MB
  host_bytes: 384022016  # 384.0 MB
  overhead: 7.85367
  solver_gap: 0.0
  peak_breakdown:
    temporaries: 184860309  # 184.9 MB
    gradients: 25408000  # 25.41 MB
    states in transit: 25165824  # 25.17 MB
    activations: 130560  # 130.6 kB
    inputs: 9216  # 9.22 kB
    optimizer state: 5120  # 5.12 kB
    parameters: 2560  # 2.56 kB
    buffers: 1024  # 1.02 kB
    held output: 512
  checkpointing_peak_bytes: 727469996  # 727.5 MB
  checkpointing_overhead: 0.18288
  priced_for: sha256-412d194a78fc5035
assumptions:
  inputs:
  - input_ids int64[6x96]
  - attention_mask int64[6x96] (unpadded)
  - labels int64[6x96]
  optimizer: adamw
  grad_accumulation: true
  precision: float32 weights
  hardware: a10g
  device: cuda
  host_budget_bytes: 16000000000
  offload_states: true
notes:
- The forward reads the values of tensors in module model, so another batch may take another branch. Training stays exact, and you get a warning if that branch needs more memory.

# Each action is one of: keep, offload, checkpoint. A layer may be in several groups
# such as {0-7}. To change it alone, copy the group and split its numbers.
decisions:
  .:
    model.embed_tokens:embedding: {action: offload, size_bytes: 110592, recompute_flops: 27648, reason: copying is its cheapest way off the device}  # 110.6 kB
    model.rotary_emb:mul#2: {action: offload, size_bytes: 4608, recompute_flops: 1152, reason: copying is its cheapest way off the device}  # 4.61 kB
    model.rotary_emb:mul#3: {action: offload, size_bytes: 4608, recompute_flops: 1152, reason: copying is its cheapest way off the device}  # 4.61 kB
    model.norm:rsqrt: {action: offload, size_bytes: 2560, recompute_flops: 576, reason: copying is its cheapest way off the device}  # 2.56 kB
    model.norm:mul: {action: offload, size_bytes: 110592, recompute_flops: 27648, reason: copying is its cheapest way off the device}  # 110.6 kB
    model.norm:mul#2: {action: keep, size_bytes: 110592, recompute_flops: 27648, reason: fits the budget}  # 110.6 kB
    lm_head:mm: {action: keep, size_bytes: 150994944, recompute_flops: 3623878656, only: [keep], reason: 'not recomputed, since the output, the loss or a Python object holds it anyway'}  # 151.0 MB
    :clone: {action: keep, size_bytes: 4608, recompute_flops: 576, reason: fits the budget}  # 4.61 kB
    :cross_entropy: {action: checkpoint, size_bytes: 150994944, recompute_flops: 75497472, only: [keep, checkpoint], slice_rows: 5, reason: 'its rows are independent, so it is rebuilt a slice at a time'}  # 151.0 MB
    model.embed_tokens:weights: {action: offload, size_bytes: 12582912, recompute_flops: 0, only: [keep, offload], reason: copying is its cheapest way off the device}  # 12.58 MB
    lm_head:weights: {action: offload, size_bytes: 12582912, recompute_flops: 0, only: [keep, offload], reason: copying is its cheapest way off the device}  # 12.58 MB
    :output#2: {action: offload, size_bytes: 150994944, recompute_flops: 0, only: [keep, offload], reason: copying is its cheapest way off the device}  # 151.0 MB
    model.embed_tokens:gradients: {action: keep, size_bytes: 12582912, recompute_flops: 0, only: [keep, offload], reason: fits the budget}  # 12.58 MB
    lm_head:gradients: {action: keep, size_bytes: 12582912, recompute_flops: 0, only: [keep, offload], reason: fits the budget}  # 12.58 MB
    model.embed_tokens:optimizer_state: {action: offload, size_bytes: 25165824, recompute_flops: 0, only: [keep, offload], reason: copying is its cheapest way off the device}  # 25.17 MB
    lm_head:optimizer_state: {action: offload, size_bytes: 25165824, recompute_flops: 0, only: [keep, offload], reason: copying is its cheapest way off the device}  # 25.17 MB
  model.layers.{0-1}:
    input_layernorm:rsqrt: {action: offload, size_bytes: 2560, recompute_flops: 576, reason: copying is its cheapest way off the device}  # 2.56 kB
    input_layernorm:mul: {action: offload, size_bytes: 110592, recompute_flops: 27648, reason: copying is its cheapest way off the device}  # 110.6 kB
    input_layernorm:mul#2: {action: offload, size_bytes: 110592, recompute_flops: 27648, reason: copying is its cheapest way off the device}  # 110.6 kB
    self_attn:clone#2: {action: offload, size_bytes: 110592, recompute_flops: 27648, reason: copying is its cheapest way off the device}  # 110.6 kB
    self_attn:mul#6: {action: offload, size_bytes: 110592, recompute_flops: 27648, reason: copying is its cheapest way off the device}  # 110.6 kB
    self_attn:clone#3: {action: offload, size_bytes: 110592, recompute_flops: 27648, reason: copying is its cheapest way off the device}  # 110.6 kB
    self_attn:safe_softmax: {action: offload, size_bytes: 884736, recompute_flops: 221184, reason: copying is its cheapest way off the device}  # 884.7 kB
    self_attn:clone#4: {action: offload, size_bytes: 110592, recompute_flops: 27648, reason: copying is its cheapest way off the device}  # 110.6 kB
    :add: {action: offload, size_bytes: 110592, recompute_flops: 27648, reason: copying is its cheapest way off the device}  # 110.6 kB
    post_attention_layernorm:rsqrt: {action: offload, size_bytes: 2560, recompute_flops: 576, reason: copying is its cheapest way off the device}  # 2.56 kB
    post_attention_layernorm:mul: {action: offload, size_bytes: 110592, recompute_flops: 27648, reason: copying is its cheapest way off the device}  # 110.6 kB
    post_attention_layernorm:mul#2: {action: offload, size_bytes: 110592, recompute_flops: 27648, reason: copying is its cheapest way off the device}  # 110.6 kB
    mlp.gate_proj:mm: {action: checkpoint, size_bytes: 368640, recompute_flops: 8847360, reason: cheap for its size}  # 368.6 kB
    mlp.act_fn:silu: {action: offload, size_bytes: 368640, recompute_flops: 92160, reason: copying is its cheapest way off the device}  # 368.6 kB
    mlp.up_proj:mm: {action: checkpoint, size_bytes: 368640, recompute_flops: 8847360, reason: cheap for its size}  # 368.6 kB
    mlp:mul: {action: offload, size_bytes: 368640, recompute_flops: 92160, reason: copying is its cheapest way off the device}  # 368.6 kB
    :add#2: {action: offload, size_bytes: 110592, recompute_flops: 27648, reason: copying is its cheapest way off the device}  # 110.6 kB
    :weights: {action: offload, size_bytes: 119808, recompute_flops: 0, only: [keep, offload], reason: copying is its cheapest way off the device}  # 119.8 kB
    :gradients: {action: keep, size_bytes: 119808, recompute_flops: 0, only: [keep, offload], reason: fits the budget}  # 119.8 kB
    :optimizer_state: {action: offload, size_bytes: 239616, recompute_flops: 0, only: [keep, offload], reason: copying is its cheapest way off the device}  # 239.6 kB

# How the plan finds its way in the model. Not for editing.
layout:
  modules:
    .: {.: LlamaForCausalLM, model: LlamaModel, model.embed_tokens: Embedding 65536x48, model.layers: ModuleList, model.norm: LlamaRMSNorm 48, model.rotary_emb: LlamaRotaryEmbedding, lm_head: Linear 65536x48}
    model.layers.{0-1}: {.: LlamaDecoderLayer, self_attn: LlamaAttention, self_attn.q_proj: Linear 48x48, self_attn.k_proj: Linear 24x48, self_attn.v_proj: Linear 24x48, self_attn.o_proj: Linear 48x48, mlp: LlamaMLP, mlp.gate_proj: Linear 160x48, mlp.up_proj: Linear 160x48, mlp.down_proj: Linear 48x160, mlp.act_fn: SiLUActivation, input_layernorm: LlamaRMSNorm 48, post_attention_layernorm: LlamaRMSNorm 48}
  unneeded:
    .: [':constant_pad_nd', 'model.norm:add', 'model.norm:mean', 'model.norm:pow', 'model.rotary_emb:cat', 'model.rotary_emb:cos', 'model.rotary_emb:mul', 'model.rotary_emb:sin', 'model.rotary_emb:to_copy', 'model:add', 'model:arange', 'model:eq', 'model:sum', 'model:to_copy']
    model.layers.{0-1}: ['input_layernorm:add', 'input_layernorm:mean', 'input_layernorm:pow', 'mlp.down_proj:mm', 'post_attention_layernorm:add', 'post_attention_layernorm:mean', 'post_attention_layernorm:pow', 'self_attn.k_proj:mm', 'self_attn.o_proj:mm', 'self_attn.q_proj:mm', 'self_attn.v_proj:mm', 'self_attn:add', 'self_attn:add#2', 'self_attn:add#3', 'self_attn:bmm', 'self_attn:bmm#2', 'self_attn:cat', 'self_attn:cat#2', 'self_attn:clone', 'self_attn:mul', 'self_attn:mul#2', 'self_attn:mul#3', 'self_attn:mul#4', 'self_attn:mul#5', 'self_attn:neg', 'self_attn:neg#2', 'self_attn:ones', 'self_attn:scalar_tensor', 'self_attn:scalar_tensor#2', 'self_attn:tril', 'self_attn:where']
  writers:
    .: [model]
  intercepted:
    .: [.]
  sections:
    rows: {losses: {':cross_entropy': {width: 65536, starts: [':log_softmax']}}}
    states: {steps_in_buckets: true}
  graph_size: [96, 316419844, 150994944, 0]
  transient_bytes: [0, 163683840]
end: of plan
