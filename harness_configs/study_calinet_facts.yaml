# CaliNet's EM against the number of facts. The slots grow with them.
#   git clone https://github.com/yanaiela/pararel
#   kecal study harness_configs/study_calinet_facts.yaml -o results/calinet_facts
tasks: [trex_cka]
model_args: {facts: pararel/data, mode: batch}
models: [google-t5/t5-small]
editors:
  - editor: calinet
    sweep: {edits: [10, 30, 100, 300, 1000]}
