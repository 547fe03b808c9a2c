# ROME on the 64 embedded facts. Needs no data download.
model: edited-hf
model_args:
  editor: rome
  facts: demo
tasks: [counterfact]
output_path: results/demo
log_samples: true
