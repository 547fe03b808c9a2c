# ROME on all of WikiData_counterfact, original and paraphrased prompts.
model: edited-hf
model_args:
  pretrained: HuggingFaceTB/SmolLM2-135M
  editor: rome
tasks: [counterfact]
output_path: results/counterfact_rome
log_samples: true
