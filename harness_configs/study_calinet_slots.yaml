# CaliNet's EM against the number of slots.
#   git clone https://github.com/yanaiela/pararel
#   kecal study harness_configs/study_calinet_slots.yaml -o results/calinet_slots
tasks: [trex_cka]
model_args: {facts: pararel/data, mode: batch, edits: 100}
models: [google-t5/t5-small]
editors:
  - editor: calinet
    sweep: {editor.slots: [4, 16, 64, 256]}
