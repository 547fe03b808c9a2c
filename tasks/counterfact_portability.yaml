task: counterfact_portability
class: !function lm_eval_kecal.harness.probe_task.ProbeFactTask
dataset_path: counterfact
doc_to_text: portability
metadata:
  version: 1.0
