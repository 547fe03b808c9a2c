task: zsre_original_gen
class: !function lm_eval_kecal.harness.gen_task.GenFactTask
dataset_path: zsre
doc_to_text: prompt
metadata:
  version: 1.0
