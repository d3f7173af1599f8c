format: 5
budget_bytes: 15423508  # 15.42 MB

# Predictions for the plan as it was written. Any edit voids them; to price it
# again, run `python -m planner check model.py plan.yaml`.
predicted:
  peak_bytes: 15423508  # 15.42 MB
  baseline_peak_bytes: 74096404  # 74.10 MB
  host_bytes: 20733696  # 20.73 MB
  overhead: 1.10041
  solver_gap: 0.0
  peak_breakdown:
    temporaries: 9492996  # 9.49 MB
    optimizer state: 3386388  # 3.39 MB
    parameters: 1693152  # 1.69 MB
    gradients: 786432  # 786.4 kB
    activations: 55296  # 55.30 kB
    inputs: 9216  # 9.22 kB
    buffers: 24
    held output: 4
  checkpointing_peak_bytes: 71488276  # 71.49 MB
  checkpointing_overhead: 0.06303
  priced_for: sha256-6f6164674728c4db
assumptions:
  inputs:
  - input_ids int64[6x96]
  - attention_mask int64[6x96] (unpadded)
  - labels int64[6x96]
  optimizer: adamw
  grad_accumulation: false
  precision: bfloat16 weights
  hardware: cpu
  device: cpu
notes:
- The forward reads the values of tensors in module model, so another batch may take another branch. Training stays exact, and you get a warning if that branch needs more memory.

# Each action is one of: keep, offload, checkpoint. A layer may be in several groups
# such as {0-7}. To change it alone, copy the group and split its numbers.
decisions:
  .:
    model.rotary_emb:to_copy#3: {action: offload, size_bytes: 2304, recompute_flops: 1152, reason: copying is its cheapest way off the device}  # 2.30 kB
    model.rotary_emb:to_copy#4: {action: offload, size_bytes: 2304, recompute_flops: 1152, reason: copying is its cheapest way off the device}  # 2.30 kB
    model.norm:to_copy: {action: offload, size_bytes: 110592, recompute_flops: 27648, reason: copying is its cheapest way off the device}  # 110.6 kB
    model.norm:rsqrt: {action: offload, size_bytes: 2304, recompute_flops: 576, reason: copying is its cheapest way off the device}  # 2.30 kB
    model.norm:to_copy#2: {action: offload, size_bytes: 55296, recompute_flops: 27648, reason: copying is its cheapest way off the device}  # 55.30 kB
    model.norm:mul#2: {action: keep, size_bytes: 55296, recompute_flops: 27648, reason: fits the budget}  # 55.30 kB
    lm_head:mm: {action: keep, size_bytes: 9437184, recompute_flops: 452984832, only: [keep], reason: 'not recomputed, since the output, the loss or a Python object holds it anyway'}  # 9.44 MB
    :clone: {action: keep, size_bytes: 4608, recompute_flops: 576, reason: fits the budget}  # 4.61 kB
    :cross_entropy: {action: checkpoint, size_bytes: 18874368, recompute_flops: 14155776, only: [keep, checkpoint], slice_rows: 5, reason: 'its rows are independent, so it is rebuilt a slice at a time'}  # 18.87 MB
    :output#2: {action: offload, size_bytes: 9437184, recompute_flops: 0, only: [keep, offload], reason: copying is its cheapest way off the device}  # 9.44 MB
  model.layers.{0-1}:
    input_layernorm:to_copy: {action: offload, size_bytes: 110592, recompute_flops: 27648, reason: copying is its cheapest way off the device}  # 110.6 kB
    input_layernorm:rsqrt: {action: offload, size_bytes: 2304, recompute_flops: 576, reason: copying is its cheapest way off the device}  # 2.30 kB
    input_layernorm:to_copy#2: {action: offload, size_bytes: 55296, recompute_flops: 27648, reason: copying is its cheapest way off the device}  # 55.30 kB
    input_layernorm:mul#2: {action: offload, size_bytes: 55296, recompute_flops: 27648, reason: copying is its cheapest way off the device}  # 55.30 kB
    self_attn.v_proj:mm: {action: offload, size_bytes: 27648, recompute_flops: 1327104, reason: copying is its cheapest way off the device}  # 27.65 kB
    self_attn:add: {action: offload, size_bytes: 55296, recompute_flops: 27648, reason: copying is its cheapest way off the device}  # 55.30 kB
    self_attn:add#2: {action: offload, size_bytes: 27648, recompute_flops: 13824, reason: copying is its cheapest way off the device}  # 27.65 kB
    self_attn:attention: {action: offload, size_bytes: 55296, recompute_flops: 10616832, reason: copying is its cheapest way off the device}  # 55.30 kB
    self_attn:attention.1: {action: offload, size_bytes: 9216, recompute_flops: 10616832, reason: copying is its cheapest way off the device}  # 9.22 kB
    post_attention_layernorm:rsqrt: {action: offload, size_bytes: 2304, recompute_flops: 576, reason: copying is its cheapest way off the device}  # 2.30 kB
    post_attention_layernorm:to_copy#2: {action: offload, size_bytes: 55296, recompute_flops: 27648, reason: copying is its cheapest way off the device}  # 55.30 kB
  model.layers.0:
    post_attention_layernorm:to_copy: {action: offload, size_bytes: 110592, recompute_flops: 27648, reason: copying is its cheapest way off the device}  # 110.6 kB
    post_attention_layernorm:mul#2: {action: offload, size_bytes: 55296, recompute_flops: 27648, reason: copying is its cheapest way off the device}  # 55.30 kB
    mlp.gate_proj:mm: {action: offload, size_bytes: 184320, recompute_flops: 8847360, reason: copying is its cheapest way off the device}  # 184.3 kB
    mlp.act_fn:silu: {action: offload, size_bytes: 184320, recompute_flops: 92160, reason: copying is its cheapest way off the device}  # 184.3 kB
    mlp.up_proj:mm: {action: offload, size_bytes: 184320, recompute_flops: 8847360, reason: copying is its cheapest way off the device}  # 184.3 kB
    mlp:mul: {action: checkpoint, size_bytes: 184320, recompute_flops: 92160, reason: cheap for its size}  # 184.3 kB
  model.layers.1:
    :add: {action: offload, size_bytes: 55296, recompute_flops: 27648, reason: copying is its cheapest way off the device}  # 55.30 kB
    post_attention_layernorm:to_copy: {action: checkpoint, size_bytes: 110592, recompute_flops: 27648, reason: cheap for its size}  # 110.6 kB
    post_attention_layernorm:mul#2: {action: checkpoint, size_bytes: 55296, recompute_flops: 27648, reason: cheap for its size}  # 55.30 kB
    mlp.gate_proj:mm: {action: checkpoint, size_bytes: 184320, recompute_flops: 8847360, grad_fn: MmBackward0 1/3, reason: cheap for its size}  # 184.3 kB
    mlp.act_fn:silu: {action: checkpoint, size_bytes: 184320, recompute_flops: 92160, grad_fn: SiluBackward0 1/1, reason: cheap for its size}  # 184.3 kB
    mlp.up_proj:mm: {action: checkpoint, size_bytes: 184320, recompute_flops: 8847360, grad_fn: MmBackward0 2/3, reason: cheap for its size}  # 184.3 kB
    mlp:mul: {action: checkpoint, size_bytes: 184320, recompute_flops: 92160, grad_fn: MulBackward0 1/1, reason: cheap for its size}  # 184.3 kB

# How the plan finds its way in the model. Not for editing.
layout:
  modules:
    .: {.: LlamaForCausalLM, model: LlamaModel, model.embed_tokens: Embedding 8192x48, model.layers: ModuleList, model.norm: LlamaRMSNorm 48, model.rotary_emb: LlamaRotaryEmbedding, lm_head: Linear 8192x48}
    model.layers.{0-1}: {.: LlamaDecoderLayer, self_attn: LlamaAttention, self_attn.q_proj: Linear 48x48, self_attn.k_proj: Linear 24x48, self_attn.v_proj: Linear 24x48, self_attn.o_proj: Linear 48x48, mlp: LlamaMLP, mlp.gate_proj: Linear 160x48, mlp.up_proj: Linear 160x48, mlp.down_proj: Linear 48x160, mlp.act_fn: SiLUActivation, input_layernorm: LlamaRMSNorm 48, post_attention_layernorm: LlamaRMSNorm 48}
  unneeded:
    .: [':constant_pad_nd', ':to_copy', 'model.embed_tokens:embedding', 'model.norm:add', 'model.norm:mean', 'model.norm:mul', 'model.norm:pow', 'model.rotary_emb:cat', 'model.rotary_emb:cos', 'model.rotary_emb:mul', 'model.rotary_emb:mul#2', 'model.rotary_emb:mul#3', 'model.rotary_emb:sin', 'model.rotary_emb:to_copy', 'model.rotary_emb:to_copy#2', 'model:add', 'model:arange', 'model:eq', 'model:sum', 'model:to_copy']
    model.layers.{0-1}: ['input_layernorm:add', 'input_layernorm:mean', 'input_layernorm:mul', 'input_layernorm:pow', 'mlp.down_proj:mm', 'post_attention_layernorm:add', 'post_attention_layernorm:mean', 'post_attention_layernorm:mul', 'post_attention_layernorm:pow', 'self_attn.k_proj:mm', 'self_attn.o_proj:mm', 'self_attn.q_proj:mm', 'self_attn:cat', 'self_attn:cat#2', 'self_attn:mul', 'self_attn:mul#2', 'self_attn:mul#3', 'self_attn:mul#4', 'self_attn:neg', 'self_attn:neg#2', ':add#2']
    model.layers.0: [':add']
  writers:
    .: [model]
  intercepted:
    .: [.]
  drop_on_return:
    model.layers.1: [mlp]
  sections:
    rows: {losses: {':cross_entropy': {width: 8192, starts: [':to_copy']}}}
  graph_size: [78, 32779012, 18874368, 0]
  transient_bytes: [0, 9928708]
end: of plan
