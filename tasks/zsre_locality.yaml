task: zsre_locality
class: !function lm_eval_kecal.harness.probe_task.ProbeFactTask
dataset_path: zsre
doc_to_text: locality
metadata:
  version: 1.0
