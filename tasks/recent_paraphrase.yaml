task: recent_paraphrase
tag: [recent]
class: !function lm_eval_kecal.harness.task.FactTask
dataset_path: recent
doc_to_text: paraphrase
metadata:
  version: 1.0
