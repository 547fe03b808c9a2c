# CaliNet on 100 and 1,000 triples, and continued pretraining on 100, on the paper's model.
#   git clone https://github.com/yanaiela/pararel
#   kecal study harness_configs/study_calinet.yaml -o results/calinet
tasks: [trex_cka]
model_args: {facts: pararel/data, mode: batch}
models: [google-t5/t5-base]
editors:
  - editor: calinet
    sweep: {edits: [100, 1000]}
  - {editor: ft, editor.weights: all, edits: 100}
