task: zsre_portability
class: !function lm_eval_kecal.harness.probe_task.ProbeFactTask
dataset_path: zsre
doc_to_text: portability
metadata:
  version: 1.0
