# What 1, 10 and 100 ROME edits in a row do to ARC-Easy, and how many of the edits hold.
#   kecal study harness_configs/study_drift.yaml -o results/drift
tasks: [arc_easy, counterfact_original]
models:
  - openai-community/gpt2
  - HuggingFaceTB/SmolLM2-135M
  - HuggingFaceTB/SmolLM2-135M-Instruct
editors:
  - editor: rome
    mode: sequential
    sweep: {edits: [1, 10, 100]}
