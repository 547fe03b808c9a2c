# CaliNet's EM against the decoder layer that holds the slots.
#   git clone https://github.com/yanaiela/pararel
#   kecal study harness_configs/study_calinet_layers.yaml -o results/calinet_layers
tasks: [trex_cka]
model_args: {facts: pararel/data, mode: batch, edits: 100}
models: [google-t5/t5-small]
editors:
  - editor: calinet
    # Fewer than the defaults, because the blocks above the slots run at every step.
    editor.steps: 600
    editor.examples: 64
    sweep: {editor.layer: [0, 1, 2, 3, 4, 5]}
