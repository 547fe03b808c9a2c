task: recent_portability
class: !function lm_eval_kecal.harness.probe_task.ProbeFactTask
dataset_path: recent
doc_to_text: portability
metadata:
  version: 1.0
