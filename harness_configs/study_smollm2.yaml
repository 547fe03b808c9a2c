# Study 1 of Hasegawa et al. (2025) on a base and a chat model that two cores can run.
#   kecal study harness_configs/study_smollm2.yaml -o results/smollm2
tasks: [counterfact]
models:
  - HuggingFaceTB/SmolLM2-135M
  - HuggingFaceTB/SmolLM2-135M-Instruct
editors: [none, rome, mend, ike]
