task: trex_cka
class: !function lm_eval_kecal.harness.cka_task.CkaFactTask
dataset_path: pararel
doc_to_text: paraphrase
metadata:
  version: 1.0
