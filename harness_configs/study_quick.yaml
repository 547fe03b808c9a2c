# ROME, MEND and IKE on a few embedded facts, for CI. Needs no data download.
#   kecal study harness_configs/study_quick.yaml -o results/quick
tasks: [counterfact]
limit: 8
model_args:
  facts: demo
models:
  - HuggingFaceTB/SmolLM2-135M
editors:
  - none
  - rome
  - {editor: mend, editor.steps: 20}
  - {editor: ike, editor.demonstrations: 4}
