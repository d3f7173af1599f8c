format: 5
budget_bytes: 29105786  # 29.11 MB

# Predictions for the plan as it was written. Any edit voids them; to price it
# again, run `python -m planner check model.py plan.yaml`.
predicted:
  peak_bytes: 29000912  # 29.00 MB
  baseline_peak_bytes: 48509644  # 48.51 MB
  host_bytes: 0
  overhead: 0.41941
  solver_gap: 0.0
  peak_breakdown:
    temporaries: 11010564  # 11.01 MB
    held output: 9437188  # 9.44 MB
    optimizer state: 3626964  # 3.63 MB
    activations: 3103492  # 3.10 MB
    parameters: 1813440  # 1.81 MB
    inputs: 9216  # 9.22 kB
    buffers: 48
  checkpointing_peak_bytes: 43763404  # 43.76 MB
  checkpointing_overhead: 0.11951
  priced_for: sha256-5c413130aee59437
assumptions:
  inputs:
  - input_ids int64[6x96]
  - attention_mask int64[6x96] (unpadded)
  - labels int64[6x96]
  optimizer: adamw
  grad_accumulation: false
  precision: float32 weights
  hardware: cpu
  device: cpu
notes:
- The forward reads the values of tensors in module model, so another batch may take another branch. Training stays exact, and you get a warning if that branch needs more memory.
- 'The held output takes 9.44 MB at the peak: a loop keeps it through backward and the next forward. If you need only the loss, plan and train a wrapper module that computes it and returns nothing else, and pass use_cache=False to a model with a cache.'

# Each action is one of: keep, offload, checkpoint. A layer may be in several groups
# such as {0-7}. To change it alone, copy the group and split its numbers.
decisions:
  .:
    model.embed_tokens:embedding: {action: keep, size_bytes: 110592, recompute_flops: 27648, reason: fits the budget}  # 110.6 kB
    model.rotary_emb:mul#2: {action: keep, size_bytes: 4608, recompute_flops: 1152, reason: fits the budget}  # 4.61 kB
    model.rotary_emb:mul#3: {action: keep, size_bytes: 4608, recompute_flops: 1152, reason: fits the budget}  # 4.61 kB
    model.norm:rsqrt: {action: keep, size_bytes: 2304, recompute_flops: 576, reason: fits the budget}  # 2.30 kB
    model.norm:mul: {action: keep, size_bytes: 110592, recompute_flops: 27648, reason: fits the budget}  # 110.6 kB
    model.norm:mul#2: {action: keep, size_bytes: 110592, recompute_flops: 27648, reason: fits the budget}  # 110.6 kB
    lm_head:mm: {action: keep, size_bytes: 9437184, recompute_flops: 226492416, only: [keep], reason: 'not recomputed, since the output, the loss or a Python object holds it anyway'}  # 9.44 MB
    :clone: {action: keep, size_bytes: 4608, recompute_flops: 576, reason: fits the budget}  # 4.61 kB
    :cross_entropy: {action: checkpoint, size_bytes: 9437184, recompute_flops: 4718592, only: [keep, checkpoint], slice_rows: 48, reason: 'its rows are independent, so it is rebuilt a slice at a time'}  # 9.44 MB
  model.layers.{0-1}:
    input_layernorm:rsqrt: {action: keep, size_bytes: 2304, recompute_flops: 576, reason: fits the budget}  # 2.30 kB
    input_layernorm:mul: {action: keep, size_bytes: 110592, recompute_flops: 27648, reason: fits the budget}  # 110.6 kB
    input_layernorm:mul#2: {action: keep, size_bytes: 110592, recompute_flops: 27648, reason: fits the budget}  # 110.6 kB
    self_attn.v_proj:mm: {action: keep, size_bytes: 55296, recompute_flops: 1327104, reason: fits the budget}  # 55.30 kB
    self_attn:add: {action: keep, size_bytes: 110592, recompute_flops: 27648, reason: fits the budget}  # 110.6 kB
    self_attn:add#2: {action: keep, size_bytes: 55296, recompute_flops: 13824, reason: fits the budget}  # 55.30 kB
    self_attn:attention: {action: keep, size_bytes: 110592, recompute_flops: 10616832, reason: fits the budget}  # 110.6 kB
    self_attn:attention.1: {action: keep, size_bytes: 9216, recompute_flops: 10616832, reason: fits the budget}  # 9.22 kB
    :add: {action: keep, size_bytes: 110592, recompute_flops: 27648, reason: fits the budget}  # 110.6 kB
    post_attention_layernorm:rsqrt: {action: keep, size_bytes: 2304, recompute_flops: 576, reason: fits the budget}  # 2.30 kB
    post_attention_layernorm:mul: {action: keep, size_bytes: 110592, recompute_flops: 27648, reason: fits the budget}  # 110.6 kB
    post_attention_layernorm:mul#2: {action: keep, size_bytes: 110592, recompute_flops: 27648, reason: fits the budget}  # 110.6 kB
    mlp.act_fn:silu: {action: checkpoint, size_bytes: 368640, recompute_flops: 92160, grad_fn: SiluBackward0 1/1, reason: cheap for its size}  # 368.6 kB
    mlp:mul: {action: checkpoint, size_bytes: 368640, recompute_flops: 92160, grad_fn: MulBackward0 9/9, reason: cheap for its size}  # 368.6 kB
    :add#2: {action: keep, size_bytes: 110592, recompute_flops: 27648, reason: fits the budget}  # 110.6 kB
  model.layers.0:
    mlp.gate_proj:mm: {action: checkpoint, size_bytes: 368640, recompute_flops: 8847360, grad_fn: MmBackward0 5/7, reason: cheap for its size}  # 368.6 kB
    mlp.up_proj:mm: {action: checkpoint, size_bytes: 368640, recompute_flops: 8847360, grad_fn: MmBackward0 6/7, reason: cheap for its size}  # 368.6 kB
  model.layers.1:
    mlp.gate_proj:mm: {action: keep, size_bytes: 368640, recompute_flops: 8847360, reason: fits the budget}  # 368.6 kB
    mlp.up_proj:mm: {action: keep, size_bytes: 368640, recompute_flops: 8847360, reason: fits the budget}  # 368.6 kB

# How the plan finds its way in the model. Not for editing.
layout:
  modules:
    .: {.: LlamaForCausalLM, model: LlamaModel, model.embed_tokens: Embedding 4096x48, model.layers: ModuleList, model.norm: LlamaRMSNorm 48, model.rotary_emb: LlamaRotaryEmbedding, lm_head: Linear 4096x48}
    model.layers.{0-1}: {.: LlamaDecoderLayer, self_attn: LlamaAttention, self_attn.q_proj: Linear 48x48, self_attn.k_proj: Linear 24x48, self_attn.v_proj: Linear 24x48, self_attn.o_proj: Linear 48x48, mlp: LlamaMLP, mlp.gate_proj: Linear 160x48, mlp.up_proj: Linear 160x48, mlp.down_proj: Linear 48x160, mlp.act_fn: SiLUActivation, input_layernorm: LlamaRMSNorm 48, post_attention_layernorm: LlamaRMSNorm 48}
  unneeded:
    .: [':constant_pad_nd', 'model.norm:add', 'model.norm:mean', 'model.norm:pow', 'model.rotary_emb:cat', 'model.rotary_emb:cos', 'model.rotary_emb:mul', 'model.rotary_emb:sin', 'model.rotary_emb:to_copy', 'model:add', 'model:arange', 'model:eq', 'model:sum', 'model:to_copy']
    model.layers.{0-1}: ['input_layernorm:add', 'input_layernorm:mean', 'input_layernorm:pow', 'mlp.down_proj:mm', 'post_attention_layernorm:add', 'post_attention_layernorm:mean', 'post_attention_layernorm:pow', 'self_attn.k_proj:mm', 'self_attn.o_proj:mm', 'self_attn.q_proj:mm', 'self_attn:cat', 'self_attn:cat#2', 'self_attn:mul', 'self_attn:mul#2', 'self_attn:mul#3', 'self_attn:mul#4', 'self_attn:neg', 'self_attn:neg#2']
  writers:
    .: [model]
  intercepted:
    .: [.]
  drop_on_return:
    .: [model.norm, model.rotary_emb]
    model.layers.{0-1}: [.]
  sections:
    rows: {losses: {':cross_entropy': {width: 4096, starts: [':log_softmax']}}}
  graph_size: [78, 26668804, 9437184, 0]
  transient_bytes: [0, 11010052]
end: of plan
