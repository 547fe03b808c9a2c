task: counterfact_locality
class: !function lm_eval_kecal.harness.probe_task.ProbeFactTask
dataset_path: counterfact
doc_to_text: locality
metadata:
  version: 1.0
