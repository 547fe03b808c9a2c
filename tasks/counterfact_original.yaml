task: counterfact_original
tag: [counterfact]
class: !function lm_eval_kecal.harness.task.FactTask
dataset_path: counterfact
doc_to_text: prompt
metadata:
  version: 1.0
