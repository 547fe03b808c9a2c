task: zsre_paraphrase
tag: [zsre]
class: !function lm_eval_kecal.harness.task.FactTask
dataset_path: zsre
doc_to_text: paraphrase
metadata:
  version: 1.0
