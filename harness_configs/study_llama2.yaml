# Study 1 of Hasegawa et al. (2025), for one 80 GB GPU. NOT YET RUN by this project.
#   kecal study harness_configs/study_llama2.yaml -o results/llama2
# The paper edited with EasyEdit, so the settings are those of EasyEdit's files for Llama-2-7b.
# Both models are gated: accept their licence on the hub, and run `hf auth login`.
tasks: [counterfact]
models:
  - meta-llama/Llama-2-7b-hf
  - meta-llama/Llama-2-7b-chat-hf
model_args:
  dtype: float32
  bins: 10
editors:
  - none
  - editor: rome
    editor.variant: easyedit
    editor.layer: 5
    editor.steps: 25
    editor.lr: 0.5
    editor.decay: 0.001
    editor.clip: 4
    editor.kl_weight: 0.0625
    editor.context_lengths: [[5, 10], [10, 10]]
  - editor: mend
    editor.blocks: 3
    editor.rank: 1920
    editor.lr: 1.0e-6
    editor.rate: 1.0e-4
    editor.rate_lr: 1.0e-4
    editor.edit_weight: 0.1
    editor.examples: 10
    editor.steps: 10000
    editor.patience: 3000
  - editor: ike
    editor.demonstrations: 16
